"""Defines the command `gradwire allreduce` and its flags."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from gradwire.errors import UsageError
from gradwire.harness.request import Request
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, outputs, parsing
from gradwire.training.buckets import Packing
from gradwire.units import parse_dtype, parse_size, parse_sizes

_DEFAULT_SIZES = "1KiB,64KiB,1MiB,16MiB,128MiB"
_OldNumber = Annotated[int, Option(min=0, max=10**5, hidden=True)]


def _packings(
    model: str | None,
    bucket_sizes: Sequence[int | None] | None,
    packs: int,
    small_bytes: int | None,
    small_group: int | None,
) -> list[Packing]:
    """Returns each way to group the model's tensors that the flags ask for."""
    # As in the old script, 0 switches the last two off.
    values = {
        "--bucket-bytes": bucket_sizes,
        "--gradient-repacking": packs,
        "--agg-small-grads-max-bytes": small_bytes,
    }
    given = [flag for flag, value in values.items() if value]
    if given and model is None:
        raise UsageError(f"{given[0]} groups a model's tensors; give --model too")
    if len(given) > 1:
        raise UsageError(f"{given[0]} and {given[1]} both choose the buckets; give one of them")
    if small_group and small_bytes is None:
        raise UsageError("--agg-small-grads-max-group needs --agg-small-grads-max-bytes; add it")
    rest = packs or None, small_bytes or None, small_group or Packing.small_group
    return [Packing(size, *rest) for size in bucket_sizes or [None]]


def allreduce(
    *,
    model: flags.Model = None,
    sizes: Sequence[int] | None = flags.list_option(
        None,
        parser=parse_sizes,
        help="Use plain tensors of these sizes. A range such as 1KiB..256MiB doubles from one "
        f"end to the other. With no --model, the default is {_DEFAULT_SIZES}.",
    ),
    dtype: str | None = Option(
        None,
        metavar="TYPE",
        parser=parse_dtype,
        help=f"Sum one of {flags.DTYPE_NAMES}; by default the model's type, or float32.",
    ),
    bucket_bytes: flags.BucketSizes = None,
    algorithm: Sequence[str] = flags.list_option(
        "native", help=f"Compare these algorithms: any of {flags.ALGORITHM_NAMES}."
    ),
    wire_dtype: flags.WireDtypes = None,
    bench_flags: flags.BenchFlags,
    rank_flags: flags.RankFlags,
    trace_file: flags.TraceFile = None,
    graph_file: Annotated[
        Path | None, flags.file_option(help="Write the buckets, their tensors and algorithms.")
    ] = None,
    iters_per_step: flags.OldCount = None,
    num_warmup_batches: _OldNumber = 0,
    display_every: flags.OldCount = None,
    gradient_repacking: _OldNumber = 0,
    agg_small_grads_max_bytes: Annotated[int | None, Option(parser=parse_size, hidden=True)] = None,
    agg_small_grads_max_group: flags.OldCount = None,
) -> int:
    """Time the all-reduce of a model's gradients, or of plain sizes."""
    request = Request.of(rank_flags, bench_flags)
    if model is not None and sizes is not None:
        raise UsageError("--model and --sizes both choose the tensors; give one of them")
    packings = _packings(
        model,
        bucket_bytes,
        gradient_repacking,
        agg_small_grads_max_bytes,
        agg_small_grads_max_group,
    )
    wires = list(wire_dtype or [None])
    if graph_file and len(packings) > 1:
        raise UsageError("--graph-file describes one set of buckets; give one --bucket-bytes")
    with request.context() as context:
        from gradwire.benchmarks.allreduce.cases import AllReduce
        from gradwire.benchmarks.allreduce.graph import describe_graph
        from gradwire.benchmarks.allreduce.report import REPORT
        from gradwire.harness.backends import select_backends
        from gradwire.harness.run import Run, print_steps, schedule_of
        from gradwire.harness.workload import model_workload, sizes_workload
        from gradwire.system.files import save_json
        from gradwire.tracing.chrome_trace import TracedCase, chrome_trace

        launch = context.launch
        out, trace_file, graph_file = outputs.checked_outputs(
            {"--out": rank_flags.out, "--trace-file": trace_file, "--graph-file": graph_file},
            model,
            request.logdir,
        )
        specs = parsing.specs(algorithm, launch.ranks)
        selection = select_backends(launch, context.home, request.backends, request.mpiexecs)
        if model is None:
            workloads = [sizes_workload(list(sizes or parse_sizes(_DEFAULT_SIZES)), dtype)]
        else:
            workloads = [model_workload(model, dtype, each, launch.ranks) for each in packings]
        workload = workloads[0]
        traced_cases: list[TracedCase] | None = [] if trace_file else None
        bench = AllReduce(workloads, launch, selection, specs, wires, iters_per_step, traced_cases)
        run = Run.checked(
            request, context, [REPORT], out, workload.facts, partial(print_steps, display_every)
        )
        if graph_file:
            save_json(describe_graph(workload, specs, launch.ranks), graph_file)

        groups = len(bench.operations) * len(specs) * len(wires)
        schedule = schedule_of(request, 17 + 3 * groups, num_warmup_batches)
        status = run.show(bench.selection.sources, bench.plan, schedule)
        if trace_file and traced_cases:
            save_json(chrome_trace(traced_cases), trace_file)
        return status


SPEC = BenchmarkSpec("allreduce", allreduce, "gradwire.benchmarks.allreduce.report:REPORT")
