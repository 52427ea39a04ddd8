"""Finds a trace's collectives: when each was called and ran, what it carried, and who called it."""

import math
import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from gradwire.importers.profiler.device import Device
from gradwire.importers.profiler.events import Details, Mark, TraceEvents
from gradwire.importers.torch_names import operation_in

# `watch` puts an annotation around each call, with what its recorder knows of the call.
_WATCHED = re.compile(r"gradwire\|([^|]*)\|([^|]*)\|(\w+)\|(\w+)\|(\d{1,18})\|(\d{1,2})")
_MODEL_GROUP = re.compile(r"(?i)tensor|model|pipeline|context|_[tpce]p$")
_MOST_NESTING = 64


@dataclass
class Call:
    """Holds one collective of a trace. Its `site` and `role` are as in `CollectiveSummary`."""

    details: Details
    # The host's call, and the thread that made it.
    called: float
    returned: float
    thread: float
    # When the communication ran. None if the trace has only the call.
    ran: tuple[float, float] | None
    site: str = ""
    role: str = "other"

    @property
    def works_in_call(self) -> bool:
        """Returns whether the backend communicates on the calling thread."""
        return self.ran == (self.called, self.returned)


class _Enclosing:
    """Finds the innermost of some marks that was open on a thread at a given time."""

    def __init__(self, marks: list[Mark]) -> None:
        by_thread: defaultdict[float, list[Mark]] = defaultdict(list)
        for mark in sorted(marks, key=lambda mark: (mark.start, -mark.end)):
            by_thread[mark.thread].append(mark)
        self._threads = {
            thread: (own, [m.start for m in own], [*accumulate((m.end for m in own), max)])
            for thread, own in by_thread.items()
        }

    def at(self, thread: float, start: float, end: float | None = None) -> Mark | None:
        """Returns the mark that began last of those open at `start`, or at any time up to `end`."""
        marks, starts, reach = self._threads.get(thread, ([], [], []))
        count = bisect_right(starts, start if end is None else end)
        for index in range(count - 1, max(count - _MOST_NESTING, 0) - 1, -1):
            if reach[index] < start:
                break
            if marks[index].end >= start:
                return marks[index]
        return None


def _combined(*marks: Mark | None) -> Details:
    """Returns what these events say about one collective. An earlier one is trusted more."""
    given = [mark for mark in marks if mark]
    names = [each.details.op for each in given] + [each.name for each in given]
    # A kernel's name is the worst evidence, since many collectives run as SendRecv.
    ops = [*filter(None, map(operation_in, sorted(names, key=lambda name: "Kernel" in name)))]
    sized = next((m.details for m in given if m.details.bytes is not None), Details())
    grouped = next((m.details for m in given if m.details.group or m.details.group_size), sized)
    op = "barrier" if "barrier" in ops else next(iter(ops), "collective")
    nbytes = 0 if op == "barrier" else sized.bytes
    return grouped._replace(op=op, bytes=nbytes, element_bytes=sized.element_bytes)


def _nccl_calls(events: TraceEvents, device: Device) -> Iterator[Call]:
    """Yields NCCL's collectives from their kernels, or from their launches if it has no kernels."""
    details, named, calls = (_Enclosing(events.marks[k]) for k in ("details", "nccl", "call"))
    if not device.is_present:
        for launch in events.marks["nccl"]:
            found = _combined(details.at(launch.thread, launch.start), launch)
            yield Call(found, launch.start, launch.end, launch.thread, None)
        return
    by_mark: dict[Mark, Call] = {}
    work = device.communication
    launches = zip(work.launched.tolist(), work.threads.tolist(), strict=True)
    for kernel, (time, thread) in zip(events.marks["communication"], launches, strict=True):
        if math.isnan(time):
            continue
        mark = named.at(thread, time)
        if mark and (same := by_mark.get(mark)) and same.ran:  # it took several kernels
            same.ran = min(same.ran[0], kernel.start), max(same.ran[1], kernel.end)
            continue
        found = _combined(kernel, details.at(thread, time), mark, calls.at(thread, time))
        by_mark[mark or kernel] = Call(found, time, time, thread, (kernel.start, kernel.end))
    yield from by_mark.values()


def _host_calls(events: TraceEvents) -> Iterator[Call]:
    """Yields the collectives of Gloo, which runs them on other threads, and of other CPU backends.

    Nothing ties Gloo's event to the call that queued it, but it takes calls in their order.
    """
    nccl = _Enclosing(events.marks["nccl"])
    calls = [m for m in events.marks["call"] if not nccl.at(m.thread, m.start, m.end)]
    queued: defaultdict[str, deque[Call]] = defaultdict(deque)
    latest: Call | None = None
    for mark in sorted([*calls, *events.marks["gloo"]], key=lambda mark: mark.start):
        found, span = _combined(mark), (mark.start, mark.end)
        if mark.name.startswith("c10d"):
            if found.op != "collective":
                yield (call := Call(found, *span, mark.thread, span))
                queued[found.op.replace("reduce_scatter", "allreduce")].append(call)
        elif waiting := queued[found.op.replace("reduce_scatter", "allreduce")]:
            latest = waiting.popleft()
            latest.details = found._replace(op=latest.details.op)
            # Waking Gloo's thread is part of the call's time.
            latest.ran = min(latest.returned, mark.start), mark.end
        elif (
            latest
            and latest.ran
            and (latest.details.op, found.op) == ("reduce_scatter", "allreduce")
        ):
            # Gloo does that as one all-reduce for each tensor of a list.
            latest.ran = latest.ran[0], max(latest.ran[1], mark.end)
            sizes = latest.details.bytes, found.bytes
            latest.details = latest.details._replace(bytes=sizes[0] and sizes[0] + (sizes[1] or 0))
        else:
            yield Call(found, mark.start, mark.start, mark.thread, span)


def _name_callers(calls: list[Call], events: TraceEvents) -> None:
    """Gives each call its site, which is the annotation around it, and its role."""
    annotations = _Enclosing(events.marks["annotation"] + events.marks["optimizer"])
    gradient, batch_norm = events.times("gradient"), events.times("batch_norm")
    backward = events.times("backward") | gradient | batch_norm
    has_fsdp = any(m.name.startswith(("FSDP", "FullySharded")) for m in events.marks["annotation"])
    for call in calls:
        mark, op = annotations.at(call.thread, call.called, call.returned), call.details.op
        if mark and (known := _WATCHED.fullmatch(mark.name)):
            call.site, group, op, call.role = known.groups()[:4]
            call.details = Details(op, int(known[5]), int(known[6]), group)
            continue
        in_backward = backward.holds(call.called)
        # FSDP adds the layer's name in brackets.
        call.site = "backward()" if in_backward else mark.name.partition(" (")[0] if mark else ""
        if op in ("send", "recv", "alltoall") or _MODEL_GROUP.search(
            call.details.group_description
        ):
            call.role = "model"
        elif has_fsdp and (op in ("allgather", "reduce_scatter") or in_backward):
            call.role = "fsdp"
        elif gradient.holds(call.called) or (op == "broadcast" and call.site.startswith("Distrib")):
            call.role = "ddp"
        elif in_backward and not batch_norm.holds(call.called):
            call.role = "model"


def find_calls(events: TraceEvents, device: Device) -> list[Call]:
    """Returns the trace's collectives, in the order in which they were called."""
    calls = [*_nccl_calls(events, device), *_host_calls(events)]
    if device.is_present or events.marks["nccl"]:
        # NCCL does nothing for a group of one rank, or defers a call that is being coalesced.
        calls = [call for call in calls if not call.works_in_call]
    _name_callers(calls, events)
    return sorted(calls, key=lambda call: call.called)
