"""When a step was doing what, for `gradwire train`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

# `blocked` is communication that the step waits for, and `background` that which it does not.
Kind = Literal["data", "compute", "optimizer", "blocked", "background"]


class Span(NamedTuple):
    kind: Kind
    name: str
    start: float
    end: float


class StepRecorder:
    """It records nothing, and costs next to nothing, until it is started."""

    def __init__(self) -> None:
        self.spans: list[Span] | None = None
        self.synchronize: Callable[[], object] = lambda: None

    def start(self) -> None:
        self.spans = []

    def span(self, kind: Kind, name: str = "") -> AbstractContextManager[None]:
        return nullcontext() if self.spans is None else self._recording(self.spans, kind, name)

    @contextmanager
    def _recording(self, spans: list[Span], kind: Kind, name: str) -> Iterator[None]:
        self.synchronize()
        start = time.perf_counter()
        yield
        self.synchronize()
        if threading.current_thread().name.startswith("gradwire"):
            kind = "background"
        spans.append(Span(kind, name or kind, start, time.perf_counter()))

    def timed(self, kind: Kind, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self.span(kind, name):
                return function(*args, **kwargs)

        return run
