"""Defines the command `gradwire predict` and its flags."""

import math
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from gradwire.comm.algorithms.steps import cut
from gradwire.comm.wire import parse_wire_type
from gradwire.errors import UsageError
from gradwire.options import flags, outputs, parsing
from gradwire.results.schema import Result
from gradwire.results.settings import Settings, settings_of
from gradwire.training.plan import Plan
from gradwire.training.strategies.registry import PREDICTED, STRATEGIES, lossless
from gradwire.units import (
    DTYPE_BYTES,
    format_seconds,
    parse_counts,
    parse_dtype,
    parse_flops,
    parse_latency,
    parse_parameters,
    parse_share,
    parse_size,
)

_MOST_HOSTS = 10**6
# --params stands for this many equal tensors, about as many as a large transformer has.
_TENSORS = 256


class _ModelShapes(NamedTuple):
    """Describes the model to predict for. `notes` are shown under the table."""

    name: str
    shapes: list[tuple[int, ...]]
    dtype: str | None = None
    notes: tuple[str, ...] = ()


def _from_name(model: str) -> _ModelShapes:
    """Returns the model that `--model` names, without its empty tensors."""
    from gradwire.models.resolve import load_shapes

    found = load_shapes(model)
    return _ModelShapes(model, [*filter(all, found.tensors.values())], found.dtype, found.notes)


def _from_count(parameters: int) -> _ModelShapes:
    """Returns a model of equal tensors that has this many parameters."""
    pieces = min(parameters, _TENSORS)
    spans = (cut(parameters, pieces, index) for index in range(pieces))
    return _ModelShapes(f"{parameters:,} parameters", [(stop - start,) for start, stop in spans])


def _from_results(results: list[Result]) -> _ModelShapes:
    """Returns the model of the last result that has one, with a tensor for each of its buckets.

    It is not loaded by its name, which might be code: reading a result must run none.
    """
    for result in reversed(results):
        named = [each for each in map(settings_of, result.measurements) if each.model]
        sizes, count = result.workload.get("bucket_bytes"), result.workload.get("parameters")
        if named and sizes and count and (width := sum(sizes) // count) in (2, 4, 8):
            shapes: list[tuple[int, ...]] = [(size // width,) for size in sizes if size >= width]
            dtype = named[0].dtype
            if "float" not in dtype or DTYPE_BYTES.get(dtype) != width:
                dtype = {2: "bfloat16", 4: "float32", 8: "float64"}[width]
            note = "A result knows its model's buckets but not its layers; --model is more exact."
            return _ModelShapes(named[0].model, shapes[::-1], dtype, (note,))
    raise UsageError("there is no model to predict for; give --model, or --params as in 7e9")


def _compute_from_tokens(
    model: _ModelShapes, tokens: int, peak_flops: float, utilization: float
) -> tuple[float, str]:
    """Returns the seconds of a step's forward and backward passes, and a note that explains it."""
    seconds = 6 * sum(map(math.prod, model.shapes)) * tokens / (peak_flops * utilization)
    return seconds, (
        f"Each rank's {tokens:,} tokens take {format_seconds(seconds)} a step, at 6 FLOPs for each "
        f"parameter and token, and {utilization:.0%} of {peak_flops / 1e12:g} TFLOP/s. To "
        "accumulate more micro-batches of the same size, raise --tokens-per-step in proportion to "
        "--accumulate."
    )


def _parse_paths(text: str) -> list[Path]:
    """Parses a list of files, unless the whole text names one file with a comma in its name."""
    # Path.is_file would raise an error for a list that is longer than a file's name can be.
    return [*map(Path, [text] if os.path.isfile(text) else parsing.names(text))]  # noqa: PTH113


def predict(
    *,
    model: flags.Model = None,
    params: int | None = Option(
        None, metavar="N", parser=parse_parameters, help="Use N parameters, as in 7e9 or 125M."
    ),
    hosts: Sequence[int] | None = flags.list_option(
        None,
        parser=parse_counts,
        help="Predict for this many hosts, or sweep 1..4096; by default 1,2,8,64, or a job's own.",
    ),
    ranks_per_host: int | None = flags.count_option(
        None, max=4096, help="Each host has N ranks; by default as in --from, or 1."
    ),
    link: Annotated[
        parsing.Link | None,
        Option(
            metavar="RATE",
            parser=parsing.link,
            help="Each host's link has this rate in one direction, such as 10gbit or 8x400gbit; "
            "by default as in --from.",
        ),
    ] = None,
    latency: float | None = Option(
        None,
        metavar="TIME",
        parser=parse_latency,
        help="The link has this one-way latency; by default as in --from, or 50us.",
    ),
    compute_ms: float | None = Option(
        None, metavar="MS", min=1e-3, max=10**9, help="Forward plus backward takes this long."
    ),
    tokens_per_step: int | None = Option(
        None,
        metavar="N",
        parser=lambda text: parse_parameters(text, "tokens"),
        help="One rank trains on N tokens in a step. With --peak-flops, this gives the compute.",
    ),
    peak_flops: float | None = Option(
        None, metavar="RATE", parser=parse_flops, help="One device's peak FLOP/s, as in 989e12."
    ),
    utilization: float | None = Option(
        None, metavar="SHARE", parser=parse_share, help="The share of that peak; by default 40%."
    ),
    memory: int | None = Option(
        None,
        metavar="SIZE",
        parser=parse_size,
        help="Each device has this much memory, as in 80GiB. Plans that need more are marked.",
    ),
    from_files: Annotated[
        list[Any] | None,  # a list of paths for each time that the flag is given
        Option(
            "--from",
            metavar="FILES",
            parser=_parse_paths,
            help="Replay this watched or imported job. Or take the model, compute and link from "
            "these benchmarks' results, as in a.json,b.json.",
        ),
    ] = None,
    without_straggler: Annotated[
        bool,
        Option("--without-straggler", help="Replay the job as if its late ranks were on time."),
    ] = False,
    dtype: str | None = Option(
        None,
        metavar="TYPE",
        parser=parse_dtype,
        help="The gradients have this type; by default the model's, or float32.",
    ),
    accumulate: int | None = flags.count_option(
        None, max=10**6, help="A step has N micro-batches; by default 1, or a job's own."
    ),
    strategy: Sequence[str] | None = flags.list_option(
        None,
        parser=parsing.strategies_among(PREDICTED),
        help=f"Show only these, of {', '.join(PREDICTED)}. diloco and powersgd are lossy.",
    ),
    bucket_bytes: int | None = Option(
        None,
        metavar="SIZE",
        parser=parse_size,
        help="Buckets have this size; by default as in DDP. With 0, each tensor is sent alone.",
    ),
    wire_dtype: str | None = Option(
        None,
        metavar="TYPE",
        parser=lambda text: None if text == "none" else parse_wire_type(text),
        help="Send gradients as float16, bfloat16, int8 or int4, which is lossy. Stock DDP keeps "
        "a row too.",
    ),
    sync_every: flags.SyncEvery = None,
    device: Annotated[
        flags.DeviceKind | None,
        Option(help="With cuda, every strategy uses NCCL. The default is as in --from, or cpu."),
    ] = None,
    out: flags.Out = None,
) -> int:
    """Predict step times on other hosts and links, or with another plan.

    With --from and a watched or imported job, it replays that job's real steps with your changes.

    Otherwise choose the model with --model, --params or --from. Step times also need the compute,
    from --compute-ms, --tokens-per-step or --from; without it, only communication is predicted.
    """
    from gradwire.cli.reports import save_and_show
    from gradwire.predict.fitting import fit_to
    from gradwire.predict.forecast import Scenario, forecast
    from gradwire.predict.replay import Change
    from gradwire.predict.simulator import Model
    from gradwire.predict.what_if import what_if
    from gradwire.results.loading import load_for_display

    if model and params:
        raise UsageError("--model and --params both choose the model; give one of them")
    if max(hosts or [1]) > _MOST_HOSTS:
        raise UsageError(f"--hosts goes up to {_MOST_HOSTS:,}; ask for fewer")
    paths = [*chain.from_iterable(from_files or [])]
    (out,) = outputs.checked_outputs({"--out": out}, model, inputs=paths)
    results = [*map(load_for_display, paths)]
    rate, ports = link or parsing.Link()
    if any(result.job for result in results):
        for_models = {
            "--model": model, "--params": params, "--compute-ms": compute_ms, "--memory": memory,
            "--tokens-per-step": tokens_per_step, "--peak-flops": peak_flops, "--dtype": dtype,
            "--utilization": utilization, "--strategy": strategy, "--device": device,
            "a second file in --from": results[1:],
        }  # fmt: skip
        if unused := next((name for name, value in for_models.items() if value), None):
            raise UsageError(f"a job is replayed from its own steps alone; leave out {unused}")
        change = Change(
            ranks_per_host=ranks_per_host,
            link=rate,
            ports=ports,
            latency=latency,
            bucket_bytes=bucket_bytes,
            wire_dtype=wire_dtype,
            accumulate=accumulate,
            sync_every=sync_every,
        )
        save_and_show(what_if(results[0], change, hosts, without_straggler), out)
        return 0
    if without_straggler:
        raise UsageError("--without-straggler needs a job; give --from a result of watch or import")
    if wire_dtype and strategy:
        parsing.require_strategy_with("wire_dtype", strategy)
    if sync_every and strategy:
        parsing.require_strategy_with("sync_every", strategy)
    if bucket_bytes is not None and not (model or params):
        raise UsageError("--bucket-bytes needs the model's tensors; give --model or --params")
    found = (
        _from_count(params) if params else _from_name(model) if model else _from_results(results)
    )
    dtype = dtype or parsing.parsed("--dtype", found.dtype or "float32", parse_dtype)
    if "float" not in dtype:
        raise UsageError(f"gradients are not {dtype}; use --dtype float32 or bfloat16")
    fit = fit_to(results)
    ranks_per_host, accumulate = ranks_per_host or fit.ranks_per_host, accumulate or 1
    # With one rank on each host, hybrid sharding is the same as DDP.
    usual = [name for name in lossless(PREDICTED) if name != "hsdp" or ranks_per_host > 1]
    strategy = strategy or usual + ["diloco"] * bool(sync_every)
    compute, notes = compute_ms and compute_ms / 1e3, found.notes
    if tokens_per_step or peak_flops or utilization:
        if compute or not (tokens_per_step and peak_flops):
            raise UsageError("give either --compute-ms, or both --tokens-per-step and --peak-flops")
        seconds, note = _compute_from_tokens(found, tokens_per_step, peak_flops, utilization or 0.4)
        compute, notes = seconds / accumulate, (*notes, note)
    scenario = Scenario(
        model=Model(
            found.shapes,
            DTYPE_BYTES[dtype],
            bucket_bytes,
            wire_dtype,
            sync_every or Plan.sync_every,
        ),
        settings=Settings(
            model=found.name,
            dtype=dtype,
            device=device.value if device else "cuda" if fit.on_gpus else "cpu",
            accumulate=accumulate,
            bucket_bytes=bucket_bytes,
            wire_dtype=wire_dtype,
        ),
        strategies=[STRATEGIES[name] for name in strategy],
        hosts=hosts or (1, 2, 8, 64),
        ranks_per_host=ranks_per_host,
        fit=fit,
        link=rate,
        ports=ports,
        latency=latency,
        compute=compute,
        memory=memory,
    )
    save_and_show(forecast(scenario, notes), out)
    return 0
