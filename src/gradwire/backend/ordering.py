"""A group's collectives, one at a time and in order, on whichever thread is best.

With every core computing, the caller's own thread is the fastest place for a collective. But an
asynchronous one must not block for long: the peer may be waiting for what the caller does next.
So it runs in place if all ranks turn up soon, and otherwise on a thread in the background.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire.backend.work import GlooWork, PythonWork, Work
from gradwire.comm.backends.engine import TYPES, Engine
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.errors import GradwireError, UsageError

Job = Callable[[], object]

# Long enough for ranks that are merely out of step, and short enough for those that are not.
_PATIENT_SECONDS, _BRIEF_SECONDS = 0.25, 2e-4
# Each callback that waits for a later collective holds a thread. They are made as needed.
_MOST_CALLBACKS = 1024
# At exit, a collective that no peer joins would otherwise hold the process for its whole timeout.
_EXIT_SECONDS = 5.0


def _after(earlier: list[GlooWork], job: Job) -> None:
    for work in earlier:
        work.wait_for_outputs()
    job()


class _Background:
    """The thread, apart from its owner so that the owner can be collected."""

    def __init__(self, comm: Engine | HierarchicalComm, turn: threading.RLock) -> None:
        self._comm, self._turn = comm, turn
        self.jobs: queue.SimpleQueue[tuple[Job, Work] | None] = queue.SimpleQueue()
        self._callbacks = ThreadPoolExecutor(_MOST_CALLBACKS, "gradwire-callback")
        self.thread = threading.Thread(target=self._serve, name="gradwire", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while item := self.jobs.get():
            self._run(*item)
            del item  # or its tensors would live until the next
        self._callbacks.shutdown(wait=False)

    def _run(self, job: Job, work: Work) -> None:
        try:
            # Only that mode may write to every kind of tensor that a caller can have.
            with self._turn, torch.inference_mode():
                self._comm.set_beside_compute(True)
                try:
                    job()
                finally:
                    self._comm.set_beside_compute(False)
        except Exception as error:
            work.error = error
        work.finish(self._callbacks.submit)

    def stop(self, seconds: float) -> None:
        self.jobs.put(None)
        self.thread.join(seconds)
        self._comm.close()
        self.thread.join(1)


class Ordering:
    """Runs one group's collectives in the order of their calls, and counts them."""

    def __init__(self, comm: Engine | HierarchicalComm) -> None:
        self._comm = comm
        self._engine = comm if isinstance(comm, Engine) else None
        self.calls = 0
        # Held by whoever is running a collective, and by whoever is deciding where one runs. They
        # are RLocks because those know their owner: see `_count_call`.
        self._turn: Any = threading.RLock()
        self._queueing: Any = threading.RLock()
        # Keeps a job from being queued behind the end of the queue.
        self._closing = threading.RLock()
        self._background: _Background | None = None
        self._last: Work | None = None
        # Gloo's collectives that may still be running.
        self._gloos: list[GlooWork] = []
        # How many more asynchronous calls wait only briefly. It grows if patience does not pay.
        self._impatient = self._penalty = 0
        self._closed = False
        # True only while nothing is queued or running on Gloo: the turn is then all that it takes.
        self._idle = True

    def _count_call(self) -> None:
        """Counts a new collective, or refuses it if it would have to wait for its own thread."""
        if self._turn._is_owned() or self._queueing._is_owned():
            raise UsageError(
                "a collective was called, as from a signal handler, while this thread was inside "
                "another on the same group; have the handler set a flag and make the call later, "
                "or give it a group of its own"
            )
        self.calls += 1

    def _queue_is_empty(self) -> bool:
        if self._last is not None and self._last.is_completed():
            self._last = None
        return self._last is None

    def _running_on_gloo(self) -> list[GlooWork]:
        return [work for work in self._gloos if not work.has_outputs()]

    def _all_turn_up(self) -> bool:
        if self._engine is None:
            return False  # a wait for the network is worth overlapping
        if self._impatient:
            self._impatient -= 1
            return self._engine.wait_for_peers(_BRIEF_SECONDS)
        if self._engine.wait_for_peers(_PATIENT_SECONDS):
            self._penalty -= self._penalty > 0
            return True
        self._impatient = self._penalty = 4 * self._penalty + 4
        return False

    def run(self, job: Job, outputs: list[Tensor], asynchronous: bool, on_queued: Job) -> Work:
        """Starts a collective of the engine. Calls `on_queued` if earlier ones hold it up."""
        self._count_call()
        with self._queueing:
            earlier, self._gloos = self._running_on_gloo(), []
            in_place = not earlier and self._queue_is_empty() and self._turn.acquire(False)
            self._idle = in_place
            if not in_place:
                on_queued()
                work = self._enqueue(partial(_after, earlier, job), outputs)
            elif asynchronous and not self._turn_up_or_release():
                in_place, work = False, self._enqueue(job, outputs)
        if not in_place:
            if not asynchronous:
                work.wait()
            return work
        work = Work(outputs)
        try:
            job()
        except GradwireError as error:
            if not asynchronous:
                raise
            work.error = error
        finally:
            self._turn.release()
        return work

    def _turn_up_or_release(self) -> bool:
        keep = False
        try:
            keep = self._all_turn_up()
        except GradwireError:
            keep = True  # the job meets the same error, and reports it properly
        finally:
            if not keep:
                self._turn.release()
        return keep

    def sum_at_once(self, tensor: Tensor) -> bool:
        """Sums an ordinary CPU tensor with the fewest calls. Returns False if that cannot be."""
        code, turn, engine = TYPES.get(tensor.dtype), self._turn, self._engine
        if not (self._idle and engine and code is not None and tensor.is_contiguous()):
            return False
        if turn._is_owned() or not turn.acquire(False):
            return False
        try:
            self.calls += 1
            engine.sum_unchecked(tensor, code)
        finally:
            turn.release()
        return True

    def run_on_gloo(
        self, start: Callable[[], GlooWork], outputs: list[Tensor], on_cpu: bool, on_queued: Job
    ) -> PythonWork:
        """Has `start` begin a collective of Gloo's, once the engine's earlier ones are over."""
        self._count_call()
        with self._queueing:
            self._idle = False
            if not on_cpu and self._last:  # it must start from the caller's own stream
                self._last.wait()
            if self._queue_is_empty():
                self.follow(work := start())
                return work
            on_queued()
            return self._enqueue(lambda: start().wait(), outputs)

    def follow(self, work: GlooWork) -> None:
        """Makes the engine's later collectives wait for one that Gloo has started."""
        with self._queueing:
            self._idle = False
            self._gloos = [*self._running_on_gloo(), work]

    def drain(self, seconds: float) -> None:
        """Counts a collective that the caller runs itself, and waits for all that is queued."""
        self._count_call()
        if last := self._last:
            last.wait_at_most(seconds)

    def _enqueue(self, job: Job, outputs: list[Tensor]) -> Work:
        with self._closing:
            if self._closed:
                raise UsageError("the group is closed")
            if self._background is None:
                self._background = _Background(self._comm, self._turn)
                self._at_exit = weakref.finalize(self, self._background.stop, _EXIT_SECONDS)
            work = self._last = Work(outputs, pending=True)
            self._idle = False
            self._background.jobs.put((job, work))
        return work

    def close(self, patience: float) -> None:
        """Gives what is queued `patience` seconds to finish."""
        with self._closing:
            self._closed = True
        if self._background and self._at_exit.detach():
            self._background.stop(patience)
        self._comm.close()
