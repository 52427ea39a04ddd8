"""Runs `gradwire tune -- COMMAND`, which tunes the user's own job."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gradwire.benchmarks.train.advice import plan_of
from gradwire.benchmarks.tune.job_report import REPORT, winner_of
from gradwire.benchmarks.tune.job_runs import JobRunner
from gradwire.benchmarks.tune.job_search import JobTuning
from gradwire.errors import GradwireError, UsageError
from gradwire.launch.external.detect import detect
from gradwire.options import outputs, parsing
from gradwire.options.flags import BenchFlags, RankFlags
from gradwire.render.findings import all_findings
from gradwire.render.terminal import render, show
from gradwire.results.schema import Result
from gradwire.system.files import save_json
from gradwire.system.messages import print_message
from gradwire.units import parse_duration

_DEFAULT_BUDGET_SECONDS = 150
_WARNING = (
    "tune starts your job many times, and ends it after a few steps. Each run does whatever the "
    "job does by then, so it can overwrite the job's checkpoints and logs."
)


def _ask_first(yes: bool) -> None:
    """Says what starting the job can do, and raises unless the user agrees."""
    print_message(_WARNING)
    if yes:
        return
    if sys.stdin and sys.stdin.isatty():
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise UsageError("nothing was started; point the job at a spare folder, and add --yes")


def _watch_flags(command: list[str], flags: RankFlags, backends: Sequence[str]) -> list[str]:
    """Checks the arguments, and returns the flags that `watch` takes over."""
    parsing.check_command(command, "tune")
    if world := detect(os.environ):
        raise UsageError(f"tune starts the job itself; put {world.launcher} after the --")
    if unknown := {*backends} - {"gradwire", "gloo", "nccl"}:
        raise UsageError(f"a job cannot be given the backend {min(unknown)}; use gradwire or gloo")
    parsing.hosts_and_links(flags.ranks, flags.emulate_hosts, flags.link)
    parsing.parsed("--timeout", flags.timeout, parse_duration)
    given = {"--ranks": flags.ranks, "--emulate-hosts": flags.emulate_hosts, "--link": flags.link}
    given["--hang-after"] = flags.timeout
    return [word for flag, value in given.items() if value for word in (flag, str(value))]


def tune_job(
    command: list[str],
    rank_flags: RankFlags,
    bench_flags: BenchFlags,
    launches: int | None,
    buckets: Sequence[int],
    wires: Sequence[str],
    plan_out: Path | None,
    yes: bool,
) -> int:
    """Tunes the job, prints the outcome, and writes the files that were asked for."""
    watch_flags = _watch_flags(command, rank_flags, bench_flags.backend or ())
    out, plan_out = outputs.checked_outputs({"--out": rank_flags.out, "--plan-out": plan_out})
    _ask_first(yes)
    result = Result(complete=False, measurements=[])

    def save() -> None:
        if out and result.measurements:
            result.findings = all_findings(result, [REPORT])
            save_json(result, out)

    def save_so_far() -> None:
        with suppress(GradwireError):  # the last save reports it
            save()

    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        tuning = JobTuning(
            runner=JobRunner(command, watch_flags, Path(folder), rank_flags.verbose),
            result=result,
            budget=bench_flags.budget or _DEFAULT_BUDGET_SECONDS,
            launches=launches,
            backends=[name for name in bench_flags.backend or () if name != "nccl"],
            buckets=buckets,
            wires=wires,
            progress=print_message,
            save=save_so_far,
        )
        try:
            tuning.measure()
        finally:
            if result.measurements:
                show(render(result, [REPORT]))
    if plan_out:
        # With no gain, the plan is that of the job as written, which changes nothing.
        plan_of(winner_of(result) or result.measurements[0]).save(plan_out)
        print_message(f"the plan is in {plan_out}")
    save()
    return 0
