"""Runs all calls to the ranks of one DistributedSGD on a thread of their own.

Python raises KeyboardInterrupt, and whatever else a signal handler raises, only in the main
thread. Here it can therefore end a caller's wait, but never cut a message or a checkpoint short.
Tasks run one at a time, so threads cannot get each other's answers.

A signal handler may call in while the main thread is anywhere in this module. That is why it
uses SimpleQueue, which is reentrant, and no lock, Event or Future, which would deadlock.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from gradwire.errors import RankError, UsageError
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.pool import Pool
from gradwire.launch.ray.pool import RayPool

T = TypeVar("T")

# Python runs a handler only when the main thread wakes, and a signal may reach another thread.
_POLL_SECONDS = 0.1
# How long `close` lets a running task go on, and then how long it waits for the ranks to end.
_GRACE_SECONDS = 3.0
_CLOSE_SECONDS = 60.0
_ENDED = "the ranks have ended; start new ones"


@dataclass
class _Task:
    """Holds a function that waits to be run, and whether its caller has stopped waiting for it."""

    function: Callable[[Pool], Any]
    # Receives the function's value and its exception, one of which is None.
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = field(default_factory=SimpleQueue)
    abandoned: bool = False


class PoolThread:
    """Enters `pool` in the calling thread, and leaves it in its own once `close` is called."""

    def __init__(self, pool: contextlib.AbstractContextManager[LocalPool | RayPool]) -> None:
        self._owner = os.getpid()
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        # Receives one item when the last task is over.
        self._idle: SimpleQueue[None] = SimpleQueue()
        self._closing = False
        # Whether the thread still runs. Thread.is_alive() is not safe for this: before Python 3.13,
        # an exception from a signal handler inside it marks a running thread as ended for good.
        self._serving = True
        # The error that ended the ranks. Its own caller may have been interrupted, and not seen it.
        self._failure: str | None = None
        with contextlib.ExitStack() as exits:
            self._pool = exits.enter_context(pool)
            self._exits = contextlib.ExitStack()
            self._thread = threading.Thread(target=self._serve, name="gradwire-sgd", daemon=True)
            self._thread.start()
            self._exits.push(exits.pop_all())
        # Registered after Ray's own handler, so that it runs before Ray shuts down.
        atexit.register(self.close)

    def run(self, function: Callable[[Pool], T]) -> T:
        """Returns `function(pool)`, which runs after the tasks that were given earlier.

        If the wait is interrupted, a task that has begun runs to its end, and any other is dropped.
        Each call to the ranks has its own deadline, which bounds this wait too.
        """
        self._check_owner()
        if self._closing:
            raise self._ended()
        task = _Task(function)
        try:
            self._tasks.put(task)
            value: T
            value, error = self._wait_for(task)
        finally:
            task.abandoned = True
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # a cycle through its traceback would keep the caller's workers alive

    def _check_owner(self) -> None:
        """Raises a UsageError in a forked child."""
        if os.getpid() != self._owner:
            raise UsageError(
                "a DistributedSGD cannot be used in a forked child; call it from the process "
                "that made it, or make a new one here"
            )

    def _ended(self) -> RankError:
        return RankError(f"{_ENDED}. The cause was: {self._failure}" if self._failure else _ENDED)

    def _wait_for(self, task: _Task) -> tuple[Any, BaseException | None]:
        """Returns the task's value and exception, waking regularly so that signal handlers run."""
        while True:
            serving = self._serving
            with contextlib.suppress(Empty):
                return task.outcome.get(timeout=_POLL_SECONDS)
            self._check_owner()  # a signal handler may have forked
            if not serving:
                raise self._ended()

    def _serve(self) -> None:
        """Runs the tasks until `close` is called, and then leaves the pool."""
        try:
            with self._exits:
                while task := self._tasks.get():
                    if not task.abandoned:
                        task.outcome.put(self._perform(task.function))
                    del task  # it may hold a large value
                self._idle.put(None)
        finally:
            self._serving = False

    def _perform(self, function: Callable[[Pool], Any]) -> tuple[Any, BaseException | None]:
        """Returns the function's value and its exception, one of which is None."""
        if self._closing or self._pool.ended:
            return None, self._ended()
        try:
            return function(self._pool), None
        except BaseException as error:
            if self._pool.ended and self._closing:
                return None, RankError("the DistributedSGD was closed during this call")
            if self._pool.ended:
                self._failure = str(error)
            return None, error

    def close(self) -> None:
        """Ends the ranks, even if they are busy. In a forked child it leaves them alone.

        If this wait is interrupted, the thread still goes on to end them.
        """
        if os.getpid() != self._owner or self._closing:
            return
        idle = False
        try:
            self._closing = True
            self._tasks.put(None)
            if threading.current_thread() is self._thread:  # through the garbage collector
                return
            with contextlib.suppress(Empty):
                self._idle.get(timeout=_GRACE_SECONDS)
                idle = True
        finally:
            if not idle:
                self._pool.abort()
        self._thread.join(_CLOSE_SECONDS)
        atexit.unregister(self.close)
