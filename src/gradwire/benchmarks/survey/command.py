"""Defines the command `gradwire survey` and its flags."""

import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

from gradwire.comm.backends.registry import BACKENDS
from gradwire.harness.launching import start_run
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags
from gradwire.results.schema import has_failed
from gradwire.training.buckets import Packing
from gradwire.units import printable

_DEFAULT_BUDGET_SECONDS = 75
# The others take seconds to start, and seldom win.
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
    """Run every benchmark briefly on your model, and write a report.

    It checks the machine first. The result goes to --out, by default survey-DATE-TIME.json, and the
    report goes beside it as an HTML page.
    """
    named_out = rank_flags.out or Path(f"survey-{datetime.now():%Y%m%d-%H%M%S}.json")
    named_page = Path(os.path.splitext(named_out)[0] + ".html")  # noqa: PTH122
    rank_flags, files = replace(rank_flags, out=named_out), {"the report": named_page}
    bench_flags = flags.BenchFlags(backend=backend, budget=budget, launches=launches)
    with start_run(rank_flags, bench_flags, "SPREAD", trains=True, files=files, model=model) as run:
        from gradwire.benchmarks.doctor.findings import faults
        from gradwire.benchmarks.survey.report import REPORTS, render_survey
        from gradwire.benchmarks.survey.stages import Survey
        from gradwire.harness.workload import check_batch, model_workload
        from gradwire.render.document import write_report
        from gradwire.results.loading import load_for_display

        out, page = run.files.values()
        assert model and out and page  # noqa: PT018
        check_batch(model, batch_size)
        usual = [name for name in _DEFAULT_BACKENDS if run.launch.device in BACKENDS[name].devices]
        selection = run.backends([*BACKENDS] if backend else usual)
        workload = model_workload(model, None, Packing(), run.launch.ranks)
        run.result.workload = workload.facts
        schedule = replace(run.schedule(_DEFAULT_BUDGET_SECONDS), fewest_rounds=4)
        with run.recording(REPORTS, render_survey):
            Survey(run, selection, workload, batch_size or 1, schedule).measure()
        write_report({printable(out.name): load_for_display(out)}, REPORTS, page)
        print(f"\nThe result is in {named_out}, and its report in {named_page}")
        return int(has_failed(run.result) or bool(faults(run.result)))


SPEC = BenchmarkSpec("survey", survey)
