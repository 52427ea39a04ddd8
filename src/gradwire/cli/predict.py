"""`gradwire predict`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gradwire.comm.algorithms.steps import cut
from gradwire.errors import UsageError
from gradwire.options import flags, parsing
from gradwire.results.settings import Settings, settings_of
from gradwire.training.strategies.registry import OURS, PREDICTED, STRATEGIES
from gradwire.units import (
    DTYPE_BYTES,
    link_ports,
    parse_counts,
    parse_dtype,
    parse_latency,
    parse_parameters,
    parse_rate,
    parse_size,
)

if TYPE_CHECKING:
    from gradwire.results.schema import Result

_MOST_HOSTS = 10**6
# About as many tensors as a large transformer has.
_TENSORS = 256
_ALL_STRATEGIES = ",".join(PREDICTED)


class _Subject(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    dtype: str | None = None
    notes: tuple[str, ...] = ()


def _named(model: str) -> _Subject:
    from gradwire.models.resolve import load_shapes

    found = load_shapes(model)
    return _Subject(model, [*filter(all, found.tensors.values())], found.dtype, found.notes)


def _counted(parameters: int) -> _Subject:
    pieces = min(parameters, _TENSORS)
    spans = (cut(parameters, pieces, index) for index in range(pieces))
    return _Subject(f"{parameters:,} parameters", [(stop - start,) for start, stop in spans])


def _measured(results: "list[Result]") -> _Subject:
    """From its buckets. Its name might be code, and reading a result must run none."""
    for result in reversed(results):
        rows = [row for row in result.measurements if settings_of(row).model]
        sizes, count = result.workload.get("bucket_bytes"), result.workload.get("parameters")
        if rows and sizes and count and (width := sum(sizes) // count) in (2, 4, 8):
            shapes: list[tuple[int, ...]] = [(size // width,) for size in sizes if size >= width]
            guess = {2: "bfloat16", 4: "float32", 8: "float64"}[width]
            named = settings_of(rows[0]).dtype
            dtype = named if "float" in named and DTYPE_BYTES.get(named) == width else guess
            note = "A result knows its model's buckets but not its layers; --model is more exact."
            return _Subject(settings_of(rows[0]).model, shapes[::-1], dtype, (note,))
    raise UsageError("there is no model to predict for; give --model, or --params as in 7e9")


def _paths(texts: list[str]) -> list[Path]:
    """A file's own name may have a comma."""
    # Path.is_file would raise an error for a list that is longer than a file's name can be.
    lists = (
        [text] if os.path.isfile(text) else parsing.listed("--from", text)  # noqa: PTH113
        for text in texts
    )
    return [Path(name) for names in lists for name in names]


def predict(
    *,
    model: flags.Model = None,
    params: flags.Parameters = None,
    hosts: flags.HostCounts = "1,2,8,64",
    ranks_per_host: flags.RanksPerHost = None,
    link: flags.Link = None,
    latency: flags.Latency = None,
    compute_ms: flags.ComputeMs = None,
    measured: flags.From = None,
    dtype: flags.Dtype = None,
    accumulate: flags.Accumulate = 1,
    strategy: flags.Strategies = _ALL_STRATEGIES,
    bucket_bytes: flags.BucketBytes = None,
    wire_dtype: flags.WireDtype = None,
    device: flags.PredictedDevice = None,
    out: flags.Out = None,
) -> int:
    """Predict step times on hosts and links that you do not have."""
    from gradwire.options.outputs import checked_outputs
    from gradwire.predict.fitting import fit_to
    from gradwire.predict.forecast import Question, forecast
    from gradwire.predict.report import REPORT
    from gradwire.predict.simulator import Model
    from gradwire.render.findings import all_findings
    from gradwire.render.terminal import render, show
    from gradwire.results.loading import load_for_display
    from gradwire.system.files import save_json
    from gradwire.training.plan import Plan

    if model is not None and params is not None:
        raise UsageError("--model and --params both choose the model; give one of them")
    if compute_ms is not None and not 1e-3 <= compute_ms <= 1e9:
        raise UsageError(f"--compute-ms {compute_ms:g} is no time for a micro-batch; write 200")
    counts = parsing.parsed("--hosts", hosts, parse_counts)
    if max(counts) > _MOST_HOSTS:
        raise UsageError(f"--hosts goes up to {_MOST_HOSTS:,}; ask for fewer")
    given: dict[str, Any] = {
        "strategies": [
            STRATEGIES[name] for name in parsing.chosen("--strategy", strategy, PREDICTED)
        ],
        "link": parsing.optional("--link", link, parse_rate),
        "latency": parsing.optional("--latency", latency, parse_latency),
    }
    size = parsing.optional("--bucket-bytes", bucket_bytes, parse_size)
    wire = Plan(wire_dtype=None if wire_dtype == "none" else wire_dtype).wire_dtype
    if wire and not any("wire_dtype" in spec.options for spec in given["strategies"]):
        raise UsageError(f"--wire-dtype needs one of {', '.join(OURS)} in --strategy")
    if size is not None and model is None and params is None:
        raise UsageError("--bucket-bytes needs the model's tensors; give --model or --params")
    count = parsing.optional("--params", params, parse_parameters)
    paths = _paths(measured or [])
    (out,) = checked_outputs({"--out": out}, model, inputs=paths)
    results = [*map(load_for_display, paths)]
    subject = _counted(count) if count else _named(model) if model else _measured(results)
    dtype = parsing.parsed("--dtype", dtype or subject.dtype or "float32", parse_dtype)
    if "float" not in dtype:
        raise UsageError(f"gradients are not {dtype}; use --dtype float32 or bfloat16")
    fit = fit_to(results)
    shaped = Model(subject.shapes, DTYPE_BYTES[dtype], size, DTYPE_BYTES[wire] if wire else None)
    question = Question(
        model=shaped,
        settings=Settings(
            model=subject.name,
            dtype=dtype,
            accumulate=accumulate,
            bucket_bytes=size,
            wire_dtype=wire,
        ),
        hosts=counts,
        ranks_per_host=ranks_per_host or fit.ranks_per_host,
        ports=link_ports(link or ""),
        device=device.value if device else "cuda" if fit.on_gpus else "cpu",
        fit=fit,
        compute=compute_ms and compute_ms / 1e3,
        accumulate=accumulate,
        **given,
    )
    result = forecast(question, {"parameters": sum(shaped.counts), "notes": [*subject.notes]})
    if out:
        result.findings = all_findings(result, [REPORT])
        save_json(result, out)
    show(render(result, [REPORT]))
    return 0
