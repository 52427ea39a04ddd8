"""`gradwire survey`."""

import dataclasses
import os
from datetime import datetime
from pathlib import Path

from gradwire.comm.backends.registry import BACKENDS
from gradwire.harness.request import Request
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags
from gradwire.units import printable

_SECONDS = 75


def survey(
    *,
    model: flags.Model = "resnet50",
    batch_size: flags.BatchSize = None,
    backend: flags.Backends = None,
    budget: flags.Budget = None,
    launches: flags.Launches = 1,
    rank_flags: flags.RankFlags,
) -> int:
    """Start here: check the machine, run every benchmark briefly, and write a report."""
    request = Request.of(
        rank_flags, flags.BenchFlags(backend=backend, budget=budget, launches=launches)
    )
    given = rank_flags.out or Path(f"survey-{datetime.now():%Y%m%d-%H%M%S}.json")
    with request.context("SPREAD", trains=True) as context:
        from gradwire.benchmarks.doctor.findings import faults
        from gradwire.benchmarks.survey import stages
        from gradwire.benchmarks.survey.report import REPORTS, render_survey
        from gradwire.harness.backends import select_backends
        from gradwire.harness.run import new_result, recording, schedule_of
        from gradwire.harness.workload import check_batch, model_workload
        from gradwire.options.outputs import checked_outputs
        from gradwire.render.document import write_report
        from gradwire.results.loading import load_for_display
        from gradwire.results.schema import has_failed
        from gradwire.training.buckets import Packing

        beside = Path(os.path.splitext(given)[0] + ".html")  # noqa: PTH122
        out, page = checked_outputs({"--out": given, "the report": beside}, model)
        assert model and out and page  # noqa: PT018
        check_batch(model, batch_size)
        launch = context.launch
        usual = [name for name in stages.BACKENDS if launch.device in BACKENDS[name].devices]
        selection = select_backends(
            launch, context.home, request.backends, [], [*BACKENDS] if backend else usual
        )
        workload = model_workload(model, None, Packing(), launch.ranks)
        result = new_result(context, workload.facts)
        schedule = dataclasses.replace(schedule_of(request, _SECONDS), fewest_rounds=4)
        with recording(result, out, REPORTS, render_survey) as (save, progress):
            stages.Survey(
                workload, launch, selection, batch_size or 1, result, schedule, save, progress
            ).run()
        write_report({printable(out.name): load_for_display(out)}, REPORTS, page)
        print(f"\nThe result is in {given}, and its report in {beside}")
        return int(has_failed(result) or bool(faults(result)))


SPEC = BenchmarkSpec("survey", survey)
