"""Defines the command `gradwire allreduce` and its flags."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from gradwire.errors import UsageError
from gradwire.harness.launching import start_run
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.results.sections import OTHER_OPS
from gradwire.system.files import save_json
from gradwire.training.buckets import Packing
from gradwire.units import parse_dtype, parse_size, parse_sizes

_DEFAULT_SIZES = "1KiB,64KiB,1MiB,16MiB,128MiB"
_OldNumber = Annotated[int, Option(min=0, max=10**5, hidden=True)]
_OPS = ("allreduce", *OTHER_OPS)


def _parse_op(text: str) -> str:
    """Parses a collective's name, also as torch spells it, such as `all_gather`."""
    for name in _OPS:
        if name.replace("_", "") == text.replace("_", "").replace("-", "").lower():
            return name
    raise UsageError(f"there is no collective {text!r}; use {', '.join(_OPS)}")


def _refuse_with_other_ops(ops: Sequence[str], values: dict[str, object]) -> None:
    """Refuses the flags that only an all-reduce has, if `ops` names another collective."""
    others, given = [op for op in ops if op != "allreduce"], [f for f in values if values[f]]
    if others and given:
        raise UsageError(
            f"{given[0]} is only for all-reduce; leave it out, or take {others[0]} out of --op"
        )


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
    op: Sequence[str] = flags.list_option(
        "allreduce",
        parser=parsing.list_of(_parse_op),
        help=f"Time these collectives: any of {', '.join(_OPS)}.",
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
    """Time the all-reduce of a model's gradients, or any collective."""
    if model is not None and sizes is not None:
        raise UsageError("--model and --sizes both choose the tensors; give one of them")
    merging = agg_small_grads_max_bytes, agg_small_grads_max_group
    packings = _packings(model, bucket_bytes, gradient_repacking, *merging)
    wires = list(wire_dtype or [None])
    if graph_file and len(packings) > 1:
        raise UsageError("--graph-file describes one set of buckets; give one --bucket-bytes")
    files = {"--trace-file": trace_file, "--graph-file": graph_file}
    only_all_reduce = {
        "--model": model,
        "--algorithm": [*algorithm] != ["native"],
        "--wire-dtype": any(wires),
    }
    _refuse_with_other_ops(op, {**only_all_reduce, **files})
    with start_run(rank_flags, bench_flags, files=files, model=model) as run:
        from gradwire.benchmarks.allreduce.cases import AllReduce
        from gradwire.benchmarks.allreduce.graph import describe_graph
        from gradwire.benchmarks.allreduce.report import OTHER_OPS_REPORT, REPORT, print_steps
        from gradwire.harness.workload import model_workload, sizes_workload

        launch = run.launch
        specs, selection = parsing.specs(algorithm, launch.ranks), run.backends()
        if model is None:
            workloads = [sizes_workload(list(sizes or parse_sizes(_DEFAULT_SIZES)), dtype)]
        else:
            workloads = [model_workload(model, dtype, each, launch.ranks) for each in packings]
        run.result.workload, traced = workloads[0].facts, run.traced_cases
        bench = AllReduce(launch, selection, workloads, specs, wires, iters_per_step, traced, op)
        if graph_file := run.files["--graph-file"]:
            save_json(describe_graph(workloads[0], specs, launch.ranks), graph_file)
        seconds = 17 + 3 * len(bench.operations) * len(specs) * len(wires) * len(op)
        sampled = partial(print_steps, display_every) if display_every else None
        schedule = run.schedule(seconds, num_warmup_batches)
        return run.execute(bench, schedule, [REPORT, OTHER_OPS_REPORT], sampled)


SPEC = BenchmarkSpec("allreduce", allreduce, "gradwire.benchmarks.allreduce.report:REPORT")
