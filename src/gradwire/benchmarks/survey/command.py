"""Defines the command `gradwire survey` and its flags."""

import dataclasses
import os
from datetime import datetime
from pathlib import Path
from typing import Annotated

from gradwire.comm.backends.registry import BACKENDS
from gradwire.harness.request import Request
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, outputs
from gradwire.units import printable

_DEFAULT_BUDGET_SECONDS = 75
_DEFAULT_BACKENDS = ("gradwire", "gloo", "nccl", "mpi")


def survey(
    *,
    model: flags.Model = "resnet50",
    batch_size: flags.BatchSize = None,
    backend: Annotated[
        flags.Names, flags.backends_option(f"The default is {','.join(_DEFAULT_BACKENDS)}.")
    ] = None,
    budget: flags.Budget = None,
    launches: flags.Launches = 1,
    rank_flags: flags.RankFlags,
) -> int:
    """Start here: run every benchmark briefly, and write a report.

    It checks the machine first. The result goes to --out, by default survey-DATE-TIME.json, and the
    report goes beside it as an HTML page.
    """
    request = Request.of(
        rank_flags, flags.BenchFlags(backend=backend, budget=budget, launches=launches)
    )
    named_out = rank_flags.out or Path(f"survey-{datetime.now():%Y%m%d-%H%M%S}.json")
    with request.context("SPREAD", trains=True) as context:
        from gradwire.benchmarks.doctor.findings import faults
        from gradwire.benchmarks.survey import stages
        from gradwire.benchmarks.survey.report import REPORTS, render_survey
        from gradwire.harness.backends import select_backends
        from gradwire.harness.run import new_result, recording, schedule_of
        from gradwire.harness.workload import check_batch, model_workload
        from gradwire.render.document import write_report
        from gradwire.results.loading import load_for_display
        from gradwire.results.schema import has_failed
        from gradwire.training.buckets import Packing

        named_page = Path(os.path.splitext(named_out)[0] + ".html")  # noqa: PTH122
        out, page = outputs.checked_outputs({"--out": named_out, "the report": named_page}, model)
        assert model and out and page  # noqa: PT018
        check_batch(model, batch_size)
        launch = context.launch
        usual = [name for name in _DEFAULT_BACKENDS if launch.device in BACKENDS[name].devices]
        selection = select_backends(
            launch, context.home, request.backends, [], [*BACKENDS] if backend else usual
        )
        workload = model_workload(model, None, Packing(), launch.ranks)
        result = new_result(context, workload.facts)
        schedule = dataclasses.replace(
            schedule_of(request, _DEFAULT_BUDGET_SECONDS), fewest_rounds=4
        )
        with recording(result, out, REPORTS, render_survey) as (save, progress):
            stages.Survey(
                workload, launch, selection, batch_size or 1, result, schedule, save, progress
            ).run()
        write_report({printable(out.name): load_for_display(out)}, REPORTS, page)
        print(f"\nThe result is in {named_out}, and its report in {named_page}")
        return int(has_failed(result) or bool(faults(result)))


SPEC = BenchmarkSpec("survey", survey)
