"""What a collective returns."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradwire.errors import WaitTimeoutError


def _too_late(seconds: float | None) -> WaitTimeoutError:
    return WaitTimeoutError(f"the collective did not finish in {seconds:g} s; wait longer")


class Work(dist.Work):
    def __init__(self, outputs: list[Tensor], pending: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        self.error: Exception | None = None
        self._done = threading.Event() if pending else None
        self._lock = threading.Lock()
        self._source: Future[Any] | None = None
        self._future: Future[Any] | None = None

    def finish(self, elsewhere: Callable[[Callable[[], None]], object]) -> None:
        """A future's callbacks may wait for later collectives, so they run `elsewhere`."""
        with self._lock:
            if self._done:
                self._done.set()
            if self._source is not None:
                try:
                    elsewhere(self._settle)
                except RuntimeError:  # Python is exiting, and its executors take no more
                    threading.Thread(target=self._settle, daemon=True).start()

    def _settle(self) -> None:
        assert self._source is not None
        if self.error:
            self._source.set_exception(self.error)
        else:
            self._source.set_result(self.outputs)

    def get_future(self) -> Future[Any]:
        with self._lock:
            if self._future is None:
                self._source = self._future = Future()
                done = self.is_completed()
                if self.error or not done:
                    # To C++, set_exception is just a value. One raised in a callback is an error.
                    self._future = self._source.then(lambda source: source.value())
                if done:
                    self._settle()
            return self._future

    def wait(self, timeout: timedelta | None = None) -> bool:
        # With no timeout, the collective's own deadline ends the wait.
        seconds = timeout.total_seconds() if timeout else None
        if self._done and not self._done.wait(seconds):
            raise _too_late(seconds)
        if self.error:
            raise self.error
        return True

    def is_completed(self) -> bool:
        return self._done is None or self._done.is_set()

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> BaseException | None:
        return self.error

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs


class GlooWork(dist.Work):
    """Waits for Gloo's only once. Its reduce-scatter would write the output again each time."""

    def __init__(self, inner: dist.Work) -> None:
        super().__init__()
        self._inner, self._over, self._lock = inner, False, threading.Lock()
        try:
            self._future: Future[Any] | None = inner.get_future()
        except RuntimeError:  # not every kind has one
            self._future = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # With no timeout, Gloo's own deadline ends the wait of whoever holds the lock.
        seconds = timeout.total_seconds() if timeout else -1
        if not self._lock.acquire(timeout=seconds):
            raise _too_late(seconds)
        try:
            if not self._over:
                self._inner.wait(timeout or timedelta(0))
                self._over = True
        finally:
            self._lock.release()
        return True

    def wait_for_outputs(self) -> None:
        """Gloo's own wait lasts until the callbacks are over, and they may wait for our caller."""
        (self._future or self).wait()

    def is_completed(self) -> bool:
        return self._over or self._inner.is_completed()

    def has_outputs(self) -> bool:
        return self._future.done() if self._future else self.is_completed()

    def is_success(self) -> bool:
        return self._inner.is_success()

    def exception(self) -> Any:
        return self._inner.exception()

    def get_future(self) -> Future[Any]:
        return self._inner.get_future()

    def result(self) -> list[Tensor]:
        return self._inner.result()
