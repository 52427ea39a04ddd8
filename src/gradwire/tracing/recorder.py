"""Records a StepTrace while a step runs."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from gradwire.tracing.trace import Collective, Phase, PhaseKind, StepTrace


class StepRecorder:
    """Times a step's phases and collectives. Until it is started it costs next to nothing."""

    def __init__(self) -> None:
        self.trace: StepTrace | None = None
        # Waits for the device, so that queued work is counted in the span that queued it.
        self.synchronize: Callable[[], object] = lambda: None
        self._origin = 0.0
        self._calls: Counter[str] = Counter()

    def start(self, trace: StepTrace) -> None:
        """Records into `trace` from here on."""
        self.trace, self._origin = trace, time.perf_counter()
        self._calls.clear()

    def now(self) -> float:
        """Returns the seconds since `start`."""
        return time.perf_counter() - self._origin

    def phase(self, kind: PhaseKind) -> AbstractContextManager[None]:
        """Returns a context that is recorded as the rank's own work."""
        if (trace := self.trace) is None:
            return nullcontext()
        return self._timed(lambda start, end: trace.phases.append(Phase(kind, start, end)))

    def collective(self, op: str, group: str = "") -> AbstractContextManager[None]:
        """Returns a context that is recorded as communication, of all ranks or of a named group."""
        if (trace := self.trace) is None:
            return nullcontext()
        blocking = not threading.current_thread().name.startswith("gradwire")
        call = partial(Collective, op, blocking=blocking, group=group)
        if blocking:  # the number pairs it with the same call on the group's other ranks
            call = partial(call, sequence=self._calls[group])
            self._calls[group] += 1
        return self._timed(lambda start, end: trace.collectives.append(call(start, end)))

    def wrap(self, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function`, with each of its calls recorded as communication."""

        def recorded(*args: Any, **kwargs: Any) -> Any:
            with self.collective(op):
                return function(*args, **kwargs)

        return recorded

    @contextmanager
    def _timed(self, record: Callable[[float, float], None]) -> Iterator[None]:
        self.synchronize()
        start = self.now()
        yield
        self.synchronize()
        record(start, self.now())
