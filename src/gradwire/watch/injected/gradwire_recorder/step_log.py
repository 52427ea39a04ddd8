"""Divides one rank's time into steps, and each step into phases and collectives.

A step is recorded as a dictionary with the fields of `gradwire.tracing.trace.StepTrace`. Times come
from the host's clock alone, and no device is ever synchronised.
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from .guard import guarded

# What ends a step, from the weakest evidence to the strongest. The strongest that the job has is
# used: an optimizer's step, else a backward pass, else the return of the same collective.
BOUNDARIES = ("collective", "backward", "optimizer")
# These bound the memory. Whatever a step has beyond them counts as its "other" time.
_MOST_EVENTS, _MOST_UNSENT_STEPS = 5000, 2000
_SHORTEST_GC_PAUSE, _LEAST_WORK_SECONDS = 1e-3, 5e-3

# A collective's group, its sequence number there, its line, its role, its backward pass, and the
# bytes of one of its elements.
CallId = tuple[str, int, str, str, int, int]


class StepLog:
    """Holds the step that is under way, and the finished ones that have not been sent yet."""

    def __init__(self, on_step: Callable[[], None], on_idle: Callable[[], None]) -> None:
        """`on_step` is called after each step, and `on_idle` whenever a forward pass may follow."""
        self._on_step, self._on_idle = on_step, on_idle
        self.finished: deque[dict[str, Any]] = deque(maxlen=_MOST_UNSENT_STEPS)
        # The thread of the training loop. Other threads' time does not hold up the step.
        self.thread = threading.get_ident()
        self.boundary, self.steps = BOUNDARIES[0], 0
        # Counts batches, backward passes and collectives. It stands still when the rank hangs.
        self.progress = 0
        # Whether the loop is inside a collective, or a wait for one.
        self.blocked = False
        self.backward_site = ""
        # The phases that are open, outermost first. Lightning's optimizer calls the backward pass.
        self._open: list[str] = []
        self._since = perf_counter()
        self._forward_start: float | None = None
        # A signal's handler would run inside a callback that is written in Python, where the
        # collector drops its exception. So this one is built from C functions. It stamps the time
        # once for each of its two arguments, at a collection's start and again at its end.
        self._gc_stamps: deque[float] = deque(maxlen=8 * _MOST_EVENTS)
        stamping = map(bool, map(self._gc_stamps.append, iter(perf_counter, None)))
        self.gc_callback: Any = partial(max, key=partial(next, stamping))
        # Whether a step has done more than call collectives, which setting up a job does too.
        self.has_worked = False
        self._optimizer = self._other_optimizer = self._stepping = 0
        self._first_site: str | None = None
        self._begin_step(self._since)

    def _begin_step(self, now: float) -> None:
        self._start, self._backward_passes, self.batch_elements = now, 0, 0
        self._phases: list[tuple[str, float, float]] = []
        self._calls: list[list[Any]] = []
        self._unwaited: list[CallId] = []
        # The user's line at each moment that the reporter looked.
        self.sampled_sites: deque[str] = deque(maxlen=64)

    def _end_step(self) -> None:
        now = self._close_phase(ends_forward=self.boundary == "collective")
        sites = [*self.sampled_sites]
        step = {
            "source": "watch",
            "rank": 0,  # `watch` fills this in
            "step": self.steps,
            "start": self._start,
            "seconds": now - self._start,
            "phases": self._phases,
            "collectives": self._calls,
            "gc_pauses": self._take_gc_pauses(),
            "backward_passes": self._backward_passes,
            "batch_elements": self.batch_elements,
            "site": max(sites, key=sites.count, default=""),
            "boundary": self.boundary,
        }
        if self.steps and not self.has_worked:
            blocked = sum(end - start for _, start, end, *_ in self._calls)
            self.has_worked = now - self._start - blocked > _LEAST_WORK_SECONDS
        self.finished.append(step)
        self.steps += 1
        self._begin_step(now)
        self._on_step()

    @guarded
    def use_boundary(self, boundary: str) -> None:
        """Counts the steps afresh, if `boundary` is better evidence of a step than that so far."""
        if BOUNDARIES.index(boundary) > BOUNDARIES.index(self.boundary):
            self.boundary, self.steps = boundary, 0

    def _close_phase(self, ends_forward: bool = False) -> float:
        """Records the time since the last change of phase, and returns the present time.

        With `ends_forward`, that time was a forward pass from its first module's call on, or from
        its beginning if that call could not be seen.
        """
        now = split = perf_counter()
        if ends_forward:
            split = self._forward_start or self._since
        spans = [(self._open[-1], self._since, split)] if self._open else []
        for kind, start, end in [*spans, ("compute", split, now)]:
            if end > start and len(self._phases) < _MOST_EVENTS:
                self._phases.append((kind, start - self._start, end - self._start))
        self._since, self._forward_start = now, None
        return now

    @guarded
    def forward_begins(self) -> bool:
        """Notes a module's call. Returns whether it was on the training loop's thread."""
        if self.thread != threading.get_ident():
            return False
        self._forward_start = self._forward_start or perf_counter()
        return True

    @guarded
    def enter(self, kind: str) -> bool:
        """Opens a phase, and returns True, unless it is nested in its like or on another thread."""
        if kind in self._open or (kind == "data" and self.thread != threading.get_ident()):
            return False
        self.thread = threading.get_ident()
        self.progress += 1
        # A job that does not train has forward passes that no backward pass follows.
        only_forward = self.boundary == "collective" and self._forward_start is not None
        self._close_phase(ends_forward=kind == "compute" or only_forward)
        self._open.append(kind)
        self._backward_passes += kind == "compute"
        return True

    @guarded
    def leave(self) -> None:
        """Closes the phase that `enter` opened last."""
        now, kind = self._close_phase(), self._open.pop()
        self._on_idle()
        if kind != "compute":
            return
        # DDP waits in C++, once the last gradient is ready, for all that it has started.
        last = self._unwaited[-1] if self._unwaited else None
        if last and last[3:5] == ("ddp", self._backward_passes):
            self._add("wait", self._start + self._calls[-1][2], now, True, None, last)
            self._unwaited = [call for call in self._unwaited if call[3] != "ddp"]
        self.use_boundary("backward")
        if self.boundary == "backward":
            self._end_step()

    @guarded
    def optimizer_begins(self, optimizer: int) -> None:
        """Opens the phase of the optimizer with this id. Those that it wraps are part of it."""
        if self.enter("optimizer"):
            self._stepping = optimizer
        elif optimizer == self._stepping:  # its last step raised, or it calls its base class's
            self._close_phase()

    @guarded
    def optimizer_ends(self, optimizer: int) -> None:
        """Closes the optimizer's phase. Of several optimizers, the most frequent ends the step."""
        if optimizer != self._stepping or self._open[-1:] != ["optimizer"]:
            return
        self.leave()
        self.use_boundary("optimizer")
        if not self._optimizer or optimizer in (self._optimizer, self._other_optimizer):
            self._optimizer, self._other_optimizer = optimizer, 0
            self._end_step()
        else:
            self._other_optimizer = self._other_optimizer or optimizer

    def identify(
        self, op: str, group: str, sequence: int, site: str, role: str, width: int
    ) -> CallId:
        """Returns the identity of a collective that is about to start, which may begin a step."""
        self.progress += 1
        # Broadcasts and barriers are also part of setting a job up.
        if self.boundary == "collective" and op not in ("broadcast", "barrier", "send", "recv"):
            if site == self._first_site:
                self._end_step()
            elif self._first_site is None or any(site == c[7] and c[4] for c in self._calls):
                self._first_site = site
        return group, sequence, site or self.backward_site, role, self._backward_passes, width

    def block(self) -> float | None:
        """Returns the time at which the loop blocks, or None if it has already, or is elsewhere."""
        if self.blocked or self.thread != threading.get_ident():
            return None
        self.blocked = True
        return perf_counter()

    @guarded
    def launched(self, op: str, nbytes: int | None, call: CallId, start: float | None) -> None:
        """Records a collective's call, which has held up the loop since `start` unless None."""
        now = perf_counter()
        self._add(op, start or now, now, start is not None, nbytes, call)
        if len(self._unwaited) < _MOST_EVENTS:
            self._unwaited.append(call)
        if start is not None:
            self.blocked = False

    @guarded
    def waited(self, start: float) -> None:
        """Records a wait, for the latest collective that has had none yet.

        Knowing the real one would mean holding on to its tensors. All ranks make the same guess,
        so their waits still match.
        """
        self.blocked = False
        if self._unwaited:
            self._add("wait", start, perf_counter(), True, None, self._unwaited.pop())

    def _add(
        self, op: str, start: float, end: float, blocking: bool, nbytes: int | None, call: CallId
    ) -> None:
        if len(self._calls) < _MOST_EVENTS:
            start, end = max(start - self._start, 0), end - self._start
            self._calls.append([op, start, end, blocking, nbytes, *call])

    def _take_gc_pauses(self) -> list[tuple[float, float]]:
        """Returns the collector's long pauses in this step. They stop every Python thread."""
        stamps = [self._gc_stamps.popleft() for _ in range(len(self._gc_stamps) // 4 * 4)]
        spans = zip(stamps[1::4], stamps[2::4], strict=True)
        return [(a - self._start, b - self._start) for a, b in spans if b - a > _SHORTEST_GC_PAUSE]
