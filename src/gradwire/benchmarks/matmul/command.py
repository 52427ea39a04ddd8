"""`gradwire matmul`."""

from gradwire.harness.request import Request
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.units import parse_counts


def matmul(
    *,
    batch_size: flags.BatchSizes = "1,16,128,1024",
    num_features: flags.Features = "1024",
    num_hidden: flags.Hidden = "1024",
    bench_flags: flags.BenchFlags,
    rank_flags: flags.RankFlags,
) -> int:
    """Time a multiplication with local weights, and with weights fetched on every call."""
    request = Request.of(rank_flags, bench_flags)
    texts = {"--batch-size": batch_size, "--num-features": num_features, "--num-hidden": num_hidden}
    dimensions = parsing.combinations(
        {flag: parsing.parsed(flag, text, parse_counts) for flag, text in texts.items()}
    )
    with request.context("SPREAD") as context:
        from gradwire.benchmarks.fetch.backends import select_fetch_backends
        from gradwire.benchmarks.matmul.cases import Matmul, Shape
        from gradwire.benchmarks.matmul.report import REPORT
        from gradwire.harness.run import Run, schedule_of
        from gradwire.options.outputs import checked_outputs

        (out,) = checked_outputs({"--out": rank_flags.out}, logdir=request.logdir)
        shapes = [Shape(*each) for each in dimensions]
        selection = select_fetch_backends(
            context.launch, context.home, request.backends, request.mpiexecs
        )
        bench = Matmul(context.launch, selection, shapes)
        schedule = schedule_of(request, 5 * len(selection.choices) + 3 * len(shapes) + 7)
        return Run.checked(request, context, [REPORT], out).show(
            bench.selection.sources, bench.plan, schedule
        )


SPEC = BenchmarkSpec("matmul", matmul, "gradwire.benchmarks.matmul.report:REPORT")
