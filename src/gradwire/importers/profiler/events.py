"""Sorts a trace's events by what they mean, and keeps of each only what the analysis needs."""

import math
import re
from array import array
from collections import defaultdict
from typing import NamedTuple

import msgspec
import numpy as np

from gradwire.errors import UsageError
from gradwire.importers.profiler.intervals import Intervals, Times
from gradwire.importers.profiler.json_stream import Args, Event
from gradwire.importers.torch_names import element_bytes
from gradwire.results.numbers import Count

# A trace of a gigabyte has about 3 million events, of which a few thousand are marks.
_MOST_EVENTS, _MOST_MARKS = 50_000_000, 3_000_000
# torch 1.12 wrote the names that have capitals.
_CATEGORIES = {
    **dict.fromkeys(("kernel", "Kernel", "gpu_memset", "Memset"), "compute"),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), "copy"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), "launch"),
    **dict.fromkeys(("cpu_op", "Operator"), "operator"),
    "user_annotation": "annotation",
}
_BACKWARD = "autograd::engine::evaluate_function: "
# The kind of a host's event, by the first of these that its name starts with.
_HOST_KINDS = {
    "ProfilerStep#": "step",
    "enumerate(DataLoader)": "data",
    "Optimizer.step#": "optimizer",
    "c10d::": "call",
    "_c10d_functional::wait_tensor": "wait",
    "record_param_comms": "details",
    "nccl:": "nccl",
    "gloo:": "gloo",
    f"{_BACKWARD}torch::autograd::AccumulateGrad": "gradient",
    f"{_BACKWARD}SyncBatchNorm": "batch_norm",
    _BACKWARD: "backward",
    "DistributedDataParallel.forward": "annotation",
}
_HOST_KIND = re.compile("|".join(map(re.escape, _HOST_KINDS)))
_WITH_SIZES = ("details", "nccl", "gloo", "communication")


class Details(NamedTuple):
    """Holds what an event says about its collective. Whatever it does not say is empty or 0."""

    op: str = ""
    bytes: int | None = None
    element_bytes: int = 0
    group: str = ""
    group_size: int = 0
    group_description: str = ""


class Mark(NamedTuple):
    """Holds an event that is rare enough to be kept with its name."""

    start: float
    end: float
    thread: float
    name: str
    details: Details = Details()
    correlation: int = -1


def _whole(value: object) -> int | None:
    """Returns a count, also if a tool has written it back as text or with a decimal point."""
    try:
        return msgspec.convert(value, Count, strict=False)
    except msgspec.ValidationError:
        return None


def _element_count(dims: object) -> int:
    """Returns the elements of a shape, or of a list of shapes."""
    if not isinstance(dims, list):
        return 0
    if any(isinstance(each, list) for each in dims):
        return sum(map(_element_count, dims))
    return math.prod(_whole(each) or 0 for each in dims[:64])


def _details(args: Args | None) -> Details:
    if args is None:
        return Details()
    count, width = _whole(args.elements), element_bytes(args.dtype)
    group_size = _whole(args.group_size) or 0
    if count and args.collective == "scatter":
        # torch records the root's whole input, but the size of a scatter is one rank's share.
        count //= group_size or 1
    if count is None:
        dims, types = msgspec.json.decode(args.dims), msgspec.json.decode(args.types)
        pairs = zip(dims, types, strict=False) if type(dims) is type(types) is list else ()
        tensors = [(_element_count(shape), element_bytes(name)) for shape, name in pairs]
        width = max((each for _, each in tensors), default=0)
        count = sum(elements * each for elements, each in tensors) // max(width, 1)
    return Details(
        op=str(args.collective or ""),
        bytes=count * width if width and 0 <= count < 2**56 else None,
        element_bytes=width,
        group=str(args.group or ""),
        group_size=group_size,
        group_description=str(args.group_description or ""),
    )


def _kind_of(category: str | None, name: str) -> str:
    """Returns what an event means, or "" if it is of no use."""
    kind = _CATEGORIES.get(category or "", "")
    if kind == "compute" and re.search("(?i)[nr]ccl", name):
        return "communication"
    if kind in ("operator", "annotation") and (known := _HOST_KIND.match(name)):
        return _HOST_KINDS[known[0]]
    return kind


class TraceEvents:
    """Holds one trace's events. Times are seconds from its first event."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._origin: float | None = None
        self._kinds: dict[tuple[str | None, str], str] = {}
        self._threads: defaultdict[object, float] = defaultdict(lambda: len(self._threads))
        # Three numbers for each event: its start, its end, and its correlation or its thread.
        # A launch has its start, its thread and its correlation.
        kinds = ("operator", "backward", "gradient", "compute", "copy", "launch")
        self._numbers = {kind: array("d") for kind in kinds}
        # The stream of each event of the kind "compute", numbered as the threads are.
        self.streams = array("d")
        self.marks: defaultdict[str, list[Mark]] = defaultdict(list)

    def add(self, events: list[Event]) -> None:
        """Takes a batch of events. This loop is most of the time that an import takes."""
        kinds, numbers, threads, origin = self._kinds, self._numbers, self._threads, self._origin
        for event in events:
            start, length = event.ts, event.dur
            if length is None or start is None or event.cat == "python_function":
                continue
            name = event.name or ""
            if (kind := kinds.get((event.cat, name))) is None:
                kind = kinds[event.cat, name] = _kind_of(event.cat, name)
            # The profiler gives an event that it saw no end of a negative length.
            if not kind or not (0 <= length < 1e13 and -1e19 < start < 1e19):
                continue
            if origin is None:
                origin = self._origin = start
            start = (start - origin) / 1e6
            end = start + length / 1e6
            if kind in ("operator", "backward", "gradient"):
                numbers[kind].extend((start, end, threads[event.tid]))
                continue
            correlation = (event.args and event.args.correlation) or -1
            correlation = correlation if 0 < correlation < 2**53 else -1
            if kind == "launch":
                numbers[kind].extend((start, threads[event.tid], correlation))
            elif kind in numbers:
                numbers[kind].extend((start, end, correlation))
                if kind == "compute":
                    self.streams.append(threads[event.tid])
            else:
                details = _details(event.args) if kind in _WITH_SIZES else Details()
                mark = Mark(start, end, threads[event.tid], name[:200], details, correlation)
                self.marks[kind].append(mark)
        if len(kinds) > 100_000:
            kinds.clear()
        self._check_limits()

    def _check_limits(self) -> None:
        for count, most, what in (
            (sum(map(len, self._numbers.values())) // 3, _MOST_EVENTS, "events"),
            (sum(map(len, self.marks.values())), _MOST_MARKS, "annotations and collectives"),
        ):
            if count > most:
                raise UsageError(f"{self._name} has more than {most:,} {what}; profile fewer steps")

    def table(self, kind: str) -> Times:
        """Returns the events of a kind as the rows of a table. See `_numbers` for the columns."""
        if kind in self._numbers:
            return np.frombuffer(self._numbers[kind], dtype=float).reshape(-1, 3)
        on_device = kind == "communication"
        rows = [
            (m.start, m.end, m.correlation if on_device else m.thread) for m in self.marks[kind]
        ]
        return np.array(rows, dtype=float).reshape(-1, 3)

    def times(self, *kinds: str, thread: float | None = None) -> Intervals:
        """Returns when any host event of these kinds was under way, on one thread or on any."""
        rows = np.concatenate([self.table(kind) for kind in kinds])
        rows = rows if thread is None else rows[rows[:, 2] == thread]
        return Intervals.of(rows[:, 0], rows[:, 1])
