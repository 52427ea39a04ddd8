"""Defines the command `gradwire matmul` and its flags."""

from collections.abc import Sequence

from gradwire.harness.launching import start_run
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.units import parse_counts


def matmul(
    *,
    batch_size: Sequence[int] = flags.list_option(
        "1,16,128,1024", parser=parse_counts, help="The input has this many rows."
    ),
    num_features: Sequence[int] = flags.list_option(
        "1024", parser=parse_counts, help="The weights have this many rows."
    ),
    num_hidden: Sequence[int] = flags.list_option(
        "1024", parser=parse_counts, help="The weights have this many columns."
    ),
    bench_flags: flags.FetchFlags,
    rank_flags: flags.RankFlags,
) -> int:
    """Time a matrix product with local weights and with fetched ones.

    The fetched weights come from another rank on every call, as from a parameter server. Every
    combination of the three lists is run. A range such as 1..4096 doubles from one end to the
    other.
    """
    dimensions = parsing.combinations(
        {"--batch-size": batch_size, "--num-features": num_features, "--num-hidden": num_hidden}
    )
    with start_run(rank_flags, bench_flags, "SPREAD") as run:
        from gradwire.benchmarks.fetch.backends import select_fetch_backends
        from gradwire.benchmarks.matmul.cases import Matmul, Shape
        from gradwire.benchmarks.matmul.report import REPORT

        selection = select_fetch_backends(run)
        bench = Matmul(run.launch, selection, [Shape(*each) for each in dimensions])
        seconds = 5 * len(selection.choices) + 3 * len(dimensions) + 7
        return run.execute(bench, run.schedule(seconds), [REPORT])


SPEC = BenchmarkSpec("matmul", matmul, "gradwire.benchmarks.matmul.report:REPORT")
