"""Runs a group's collectives one at a time and in order, on whichever thread is best.

With every core computing, the caller's own thread is the fastest place for a collective. But an
asynchronous one must not block for long: the peer may be waiting for what the caller does next. So
it runs inline if all ranks arrive soon, and otherwise on a background thread.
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

# How long an asynchronous call waits for the other ranks before it moves to the background. The
# long wait covers ranks that are merely out of step. The short one is used for a while after the
# long one has expired.
_LONG_WAIT_SECONDS, _SHORT_WAIT_SECONDS = 0.25, 2e-4
# Each callback that waits for a later collective holds a thread. Threads are made only as needed.
_MAX_CALLBACK_THREADS = 1024
# At exit, a collective that no peer joins would otherwise hold the process for its whole timeout.
_EXIT_SECONDS = 5.0


def _run_after(earlier: list[GlooWork], job: Job) -> None:
    """Runs `job` once the `earlier` collectives of Gloo's have written their outputs."""
    for work in earlier:
        work.wait_for_outputs()
    job()


class _BackgroundThread:
    """Runs queued collectives on a thread.

    It holds no reference to its `Ordering`, so that the garbage collector can free that.
    """

    def __init__(self, comm: Engine | HierarchicalComm, run_lock: threading.RLock) -> None:
        self._comm, self._run_lock = comm, run_lock
        self.jobs: queue.SimpleQueue[tuple[Job, Work] | None] = queue.SimpleQueue()
        self._callbacks = ThreadPoolExecutor(_MAX_CALLBACK_THREADS, "gradwire-callback")
        self.thread = threading.Thread(target=self._serve, name="gradwire", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while item := self.jobs.get():
            self._run(*item)
            del item  # otherwise its tensors would stay alive until the next job arrives
        self._callbacks.shutdown(wait=False)

    def _run(self, job: Job, work: Work) -> None:
        try:
            # Only inference mode may write to every kind of tensor that a caller can have.
            with self._run_lock, torch.inference_mode():
                self._comm.set_in_background(True)
                try:
                    job()
                finally:
                    self._comm.set_in_background(False)
        except Exception as error:
            work.error = error
        work.finish(self._callbacks.submit)

    def stop(self, seconds: float) -> None:
        """Gives the queued jobs `seconds` to finish, then closes the communicator to end them."""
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
        # The first is held while a collective runs, and the second while a thread decides where one
        # runs. They are RLocks because those know their owner: see `_count_call`.
        self._run_lock: Any = threading.RLock()
        self._queue_lock: Any = threading.RLock()
        # Keeps a job from being queued after the marker that stops the background thread.
        self._close_lock = threading.RLock()
        self._background: _BackgroundThread | None = None
        self._last_queued: Work | None = None
        # Gloo's collectives that may still be running.
        self._gloo_works: list[GlooWork] = []
        # How many more asynchronous calls use the short wait, and how many did after the last long
        # wait that expired. The second grows each time that happens.
        self._short_waits_left = self._backoff = 0
        self._closed = False
        # True only while nothing is queued or running on Gloo. A collective then needs nothing but
        # `_run_lock` in order to run.
        self._idle = True

    def _count_call(self) -> None:
        """Counts a new collective, or refuses it if it would have to wait for its own thread."""
        if self._run_lock._is_owned() or self._queue_lock._is_owned():
            raise UsageError(
                "a collective was called, as from a signal handler, while this thread was inside "
                "another on the same group; have the handler set a flag and make the call later, "
                "or give it a group of its own"
            )
        self.calls += 1

    def _queue_is_empty(self) -> bool:
        if self._last_queued is not None and self._last_queued.is_completed():
            self._last_queued = None
        return self._last_queued is None

    def _running_on_gloo(self) -> list[GlooWork]:
        return [work for work in self._gloo_works if not work.has_outputs()]

    def _peers_arrive_soon(self) -> bool:
        """Waits a little for the other ranks, and returns whether all have reached this call."""
        if self._engine is None:
            return False  # a wait for the network is worth overlapping
        if self._short_waits_left:
            self._short_waits_left -= 1
            return self._engine.wait_for_peers(_SHORT_WAIT_SECONDS)
        if self._engine.wait_for_peers(_LONG_WAIT_SECONDS):
            self._backoff = max(0, self._backoff - 1)
            return True
        self._short_waits_left = self._backoff = 4 * self._backoff + 4
        return False

    def run(self, job: Job, outputs: list[Tensor], asynchronous: bool, on_queued: Job) -> Work:
        """Starts a collective of the engine. Calls `on_queued` if earlier ones hold it up."""
        self._count_call()
        with self._queue_lock:
            earlier, self._gloo_works = self._running_on_gloo(), []
            inline = not earlier and self._queue_is_empty() and self._run_lock.acquire(False)
            self._idle = inline
            if not inline:
                on_queued()
                work = self._enqueue(partial(_run_after, earlier, job), outputs)
            elif asynchronous and not self._claim_inline_run():
                inline, work = False, self._enqueue(job, outputs)
        if not inline:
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
            self._run_lock.release()
        return work

    def _claim_inline_run(self) -> bool:
        """Returns whether an asynchronous call should run inline. If not, releases `_run_lock`."""
        inline = False
        try:
            inline = self._peers_arrive_soon()
        except GradwireError:
            inline = True  # the job will meet the same error, and report it through its work
        finally:
            if not inline:
                self._run_lock.release()
        return inline

    def try_fast_sum(self, tensor: Tensor) -> bool:
        """Sums a plain CPU tensor with the fewest Python calls, or returns False if it cannot."""
        code, run_lock, engine = TYPES.get(tensor.dtype), self._run_lock, self._engine
        if not (self._idle and engine and code is not None and tensor.is_contiguous()):
            return False
        if run_lock._is_owned() or not run_lock.acquire(False):
            return False
        try:
            self.calls += 1
            engine.sum_unchecked(tensor, code)
        finally:
            run_lock.release()
        return True

    def run_on_gloo(
        self, start: Callable[[], GlooWork], outputs: list[Tensor], on_cpu: bool, on_queued: Job
    ) -> PythonWork:
        """Calls `start` to begin a collective on Gloo, once the engine's earlier ones are over."""
        self._count_call()
        with self._queue_lock:
            self._idle = False
            if not on_cpu and self._last_queued:  # it must start from the caller's own stream
                self._last_queued.wait()
            if self._queue_is_empty():
                self.track_gloo_work(work := start())
                return work
            on_queued()
            return self._enqueue(lambda: start().wait(), outputs)

    def track_gloo_work(self, work: GlooWork) -> None:
        """Makes the engine's later collectives wait for one that Gloo has started."""
        with self._queue_lock:
            self._idle = False
            self._gloo_works = [*self._running_on_gloo(), work]

    def drain(self, seconds: float) -> None:
        """Counts a collective that the caller runs itself, and waits for all that is queued."""
        self._count_call()
        if last := self._last_queued:
            last.wait_at_most(seconds)

    def _enqueue(self, job: Job, outputs: list[Tensor]) -> Work:
        """Queues `job` for the background thread, which is started on first use."""
        with self._close_lock:
            if self._closed:
                raise UsageError("the group is closed")
            if self._background is None:
                self._background = _BackgroundThread(self._comm, self._run_lock)
                self._at_exit = weakref.finalize(self, self._background.stop, _EXIT_SECONDS)
            work = self._last_queued = Work(outputs, pending=True)
            self._idle = False
            self._background.jobs.put((job, work))
        return work

    def close(self, timeout: float) -> None:
        """Closes the communicator, after giving queued collectives `timeout` seconds to finish."""
        with self._close_lock:
            self._closed = True
        if self._background and self._at_exit.detach():
            self._background.stop(timeout)
        self._comm.close()
