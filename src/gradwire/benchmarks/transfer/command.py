"""Defines the command `gradwire transfer` and its flags."""

from collections.abc import Sequence

from typer import Option

from gradwire.harness.launching import start_run
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags
from gradwire.units import parse_dtype, parse_sizes


def transfer(
    *,
    sizes: Sequence[int] = flags.list_option(
        "128MB", parser=parse_sizes, help="Fetch vectors of these sizes, or sweep 1KiB..256MiB."
    ),
    dtype: str = Option(
        "int32", metavar="TYPE", parser=parse_dtype, help=f"Use one of {flags.DTYPE_NAMES}."
    ),
    bench_flags: flags.FetchFlags,
    rank_flags: flags.RankFlags,
    iters_per_step: flags.OldCount = None,
) -> int:
    """Time how fast one rank fetches and adds another's vector."""
    with start_run(rank_flags, bench_flags, "SPREAD") as run:
        from gradwire.benchmarks.fetch.backends import select_fetch_backends
        from gradwire.benchmarks.transfer.cases import Transfer
        from gradwire.benchmarks.transfer.report import REPORT
        from gradwire.harness.workload import sizes_workload

        counts = [count for (count,) in sizes_workload([*sizes], dtype).operations]
        selection = select_fetch_backends(run)
        bench = Transfer(run.launch, selection, dtype, counts, iters_per_step)
        seconds = 5 * len(selection.choices) + 3 * len(counts) + 7
        return run.execute(bench, run.schedule(seconds), [REPORT])


SPEC = BenchmarkSpec("transfer", transfer, "gradwire.benchmarks.transfer.report:REPORT")
