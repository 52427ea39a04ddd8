"""Defines the `Work` objects that collectives return."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradwire.backend.untraced import untraced
from gradwire.comm.forking import forked_child_error
from gradwire.comm.timeouts import ADVICE
from gradwire.errors import RankError, WaitTimeoutError


def _wait_timeout_error(seconds: float) -> WaitTimeoutError:
    return WaitTimeoutError(
        f"the collective did not finish within the timeout of {seconds:g} s that its caller gave; "
        f"it is still under way, so wait again, or find the late rank, {ADVICE}"
    )


class _NativeWorkFactory(dist.ProcessGroup):
    """Makes native `Work` objects that keep a Python one alive.

    torch makes one for whatever a Python process group returns to C++, and in no other way. So
    this group's `send` only hands back the work whose number it is given as a tag.
    """

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._works: dict[int, dist.Work] = {}
        self._numbers = itertools.count()

    def send(self, tensors: Any, peer: int, tag: int) -> dist.Work:
        return self._works.pop(tag)

    def wrap(self, work: dist.Work) -> dist.Work:
        """Returns a native `Work` that forwards to `work` and keeps it alive."""
        number = next(self._numbers) % 2**31
        self._works[number] = work
        return dist.ProcessGroup.send(self, [], 0, number)


_native_works = _NativeWorkFactory()


class PythonWork(dist.Work):
    """Serves as the base of each `Work` whose methods are written in Python.

    C++ keeps only the native half of such an object. Once Python has dropped the other half, a
    `wait` from C++ never returns. So C++ must always be given `native()` instead.
    """

    @untraced
    def native(self) -> dist.Work:
        """Returns a native `Work` that keeps this one alive, and has its `wait` and future."""
        return _native_works.wrap(self)

    @untraced
    def boxed(self) -> Any:
        return self.native().boxed()


class Work(PythonWork):
    """Tracks a collective that has finished, or is `pending` on the group's background thread.

    It takes no lock that `finish` needs, since a signal handler may interrupt any of its methods
    and then wait for a later collective.
    """

    def __init__(self, outputs: list[Tensor], pending: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        self.error: Exception | None = None
        self._pending = pending
        # The futures that callers were given while the work was pending.
        self._returned_futures: tuple[Future[Any], ...] = ()
        if pending:
            self._pid = os.getpid()
            # One lock for each thread that waits, and the futures that have no value yet.
            self._waiters: deque[threading.Lock] = deque()
            self._futures: deque[Future[Any]] = deque()

    def finish(self, submit: Callable[[Callable[[], None]], object]) -> None:
        """Marks the work as done, and has `submit` complete its futures on other threads.

        Their callbacks may wait for later collectives, which the calling thread has to run.
        """
        self._pending = False
        while waiter := _pop_first(self._waiters):
            waiter.release()
        while future := _pop_first(self._futures):
            complete = partial(self._complete, future)
            try:
                submit(complete)
            except RuntimeError:  # Python is exiting, and its executors take no more
                threading.Thread(target=complete, daemon=True).start()

    def _complete(self, future: Future[Any]) -> None:
        if self.error:
            future.set_exception(self.error)
        else:
            future.set_result(self.outputs)

    def _require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise forked_child_error()

    @untraced
    def get_future(self) -> Future[Any]:
        """Returns a new future. After `wait` it has its value at once, which DDP relies on."""
        future: Future[Any] = Future()
        pending = self._pending
        # C++ takes an error given to `set_exception` for an ordinary value. It sees a failure only
        # if a callback raises, which `Future.value` does.
        result = future.then(Future.value) if pending or self.error else future
        if not pending:
            self._complete(future)
            return result
        self._require_own_process()
        self._futures.append(future)
        while not self._pending and (missed := _pop_first(self._futures)):
            self._complete(missed)  # `finish` ran in the meantime
        self._returned_futures += (result,)
        return result

    def wait_at_most(self, seconds: float | None) -> None:
        """Waits until the collective has ended, without raising its error.

        Raises WaitTimeoutError after `seconds`. With None, only the collective's timeout applies.
        """
        if not self._pending:
            return
        self._require_own_process()
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.append(waiter)
        if self._pending and not waiter.acquire(timeout=-1 if seconds is None else seconds):
            raise _wait_timeout_error(seconds or 0)

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        self.wait_at_most(timeout.total_seconds() if timeout else None)  # to torch, 0 means none
        # As on Gloo, the futures have their values once `wait` has returned. This does not wait for
        # their callbacks.
        for future in self._returned_futures:
            if not future.done():
                self._require_own_process()
                with contextlib.suppress(RuntimeError):
                    future.wait()
        self._returned_futures = ()
        if self.error:
            raise self.error
        return True

    @untraced
    def is_completed(self) -> bool:
        return not self._pending

    @untraced
    def is_success(self) -> bool:
        return self.error is None

    @untraced
    def exception(self) -> BaseException | None:
        return self.error

    @untraced
    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs


def _pop_first(items: deque[Any]) -> Any:
    """Removes and returns the first item, or None. Two threads never get the same one."""
    try:
        return items.popleft()
    except IndexError:
        return None


class GlooWork(PythonWork):
    """Wraps the work of a collective that runs on the inner Gloo group.

    It waits for Gloo's own work only once: a reduce-scatter would write its output again each time.
    `failure` returns the reason for which the group was aborted, if it was.
    """

    def __init__(self, inner: dist.Work, failure: Callable[[], RankError | None]) -> None:
        super().__init__()
        self._inner, self._failure = inner, failure
        self._pid = os.getpid()
        # The lock is re-entrant, since a signal handler may wait for the work that its thread is
        # already waiting for.
        self._waited, self._lock = False, threading.RLock()
        try:
            self._future: Future[Any] | None = inner.get_future()
        except RuntimeError:  # not every kind has one
            self._future = None

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._waited and os.getpid() != self._pid:
            raise forked_child_error()
        # With no timeout, Gloo's own deadline ends the wait of whoever holds the lock.
        seconds = timeout.total_seconds() if timeout else -1
        if not self._lock.acquire(timeout=seconds):
            raise _wait_timeout_error(seconds)
        try:
            if not self._waited:
                self._inner.wait(timeout or timedelta(0))
                self._waited = True
        except RuntimeError as error:
            raise self._translate_error(error) from None
        finally:
            self._lock.release()
        return True

    def _translate_error(self, error: RuntimeError) -> Exception:
        """Returns the error to raise for Gloo's: the group's failure, or a timeout with advice."""
        if failure := self._failure():
            return failure
        if "timed out" in str(error).lower():
            return WaitTimeoutError(f"{error}; after this timeout, find the late rank, {ADVICE}")
        return error

    def wait_for_outputs(self) -> None:
        """Waits as `wait` does, but not for the callbacks, which may be waiting for our caller."""
        try:
            (self._future or self).wait()
        except RuntimeError as error:
            raise self._failure() or error from None

    def has_outputs(self) -> bool:
        """Returns whether the outputs are written, even if callbacks are still running."""
        return self._future.done() if self._future else self.is_completed()

    @untraced
    def is_completed(self) -> bool:
        return self._waited or self._inner.is_completed()

    @untraced
    def is_success(self) -> bool:
        return self._inner.is_success()

    @untraced
    def exception(self) -> Any:
        return self._inner.exception()

    @untraced
    def get_future(self) -> Future[Any]:
        return self._inner.get_future()

    @untraced
    def result(self) -> list[Tensor]:
        return self._inner.result()
