"""`gradwire transfer`."""

from gradwire.harness.request import Request
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.units import parse_dtype, parse_sizes


def transfer(
    *,
    sizes: flags.Sizes = "128MB",
    dtype: flags.Dtype = "int32",
    bench_flags: flags.BenchFlags,
    rank_flags: flags.RankFlags,
    iters_per_step: flags.OldCount = None,
) -> int:
    """Time how fast one rank fetches another's vector and adds it to its own."""
    request = Request.of(rank_flags, bench_flags)
    size_list = parsing.parsed("--sizes", sizes or "", parse_sizes)
    dtype = parsing.parsed("--dtype", dtype or "", parse_dtype)
    with request.context("SPREAD") as context:
        from gradwire.benchmarks.fetch.backends import select_fetch_backends
        from gradwire.benchmarks.transfer.cases import Transfer
        from gradwire.benchmarks.transfer.report import REPORT
        from gradwire.harness.run import Run, schedule_of
        from gradwire.harness.workload import sizes_workload
        from gradwire.options.outputs import checked_outputs

        (out,) = checked_outputs({"--out": rank_flags.out}, logdir=request.logdir)
        counts = [count for (count,) in sizes_workload(size_list, dtype).operations]
        selection = select_fetch_backends(
            context.launch, context.home, request.backends, request.mpiexecs
        )
        bench = Transfer(context.launch, selection, dtype, counts, iters_per_step)
        schedule = schedule_of(request, 5 * len(selection.choices) + 3 * len(counts) + 7)
        return Run.checked(request, context, [REPORT], out).show(
            bench.selection.sources, bench.plan, schedule
        )


SPEC = BenchmarkSpec("transfer", transfer, "gradwire.benchmarks.transfer.report:REPORT")
