"""Ends the deadlock in which ranks wait for each other in two different groups.

Uneven batch counts cause it. One rank takes a step more, and waits in the optimizer's own
group. Another has left the loop, and waits in a collective of the user's process group, such as
the all-reduce of the epoch's loss. Neither group can tell that the other is stuck.

A rank that waits for long in the optimizer writes to the store how many calls it has started in
each group. A rank that waits elsewhere, in a call that the first has not started, reads that. Once
every rank is stuck in one of these two ways, all of them end their waits with the same error.
"""

import contextlib
import gc
import json
import secrets
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradwire.comm.backends.gloo import disconnect
from gradwire.errors import RankError
from gradwire.training.checks.call_order import out_of_sync_message
from gradwire.training.comm_context import CommContext

_POLL_SECONDS = 0.2
_COLLECTIVES = ("all_", "reduce", "barrier", "monitored_barrier", "broadcast", "gather", "scatter")
# The store's counter of stuck ranks grows by this much once the verdict (the error text) is set.
_VERDICT = 2**32

# This process's optimizers, by a name that is the same on all their ranks.
_optimizers: weakref.WeakValueDictionary[str, CommContext] = weakref.WeakValueDictionary()


class _Wait(NamedTuple):
    """Describes a call that the training thread is blocked in."""

    description: str
    # The name of one of torch's groups or of an optimizer, and the call's number there.
    group: str
    number: int


def _torch_groups() -> dict[str, Any]:
    return {name: group for group, name in [*distributed_c10d._world.pg_names.items()]}


def _calls_started() -> dict[str, int]:
    """Returns this rank's count for every optimizer, and for each torch group that keeps one."""
    counts = {name: context.started for name, context in [*_optimizers.items()]}
    for name, group in _torch_groups().items():
        with contextlib.suppress(RuntimeError):
            counts[name] = group._get_sequence_number_for_group()
    return counts


def _frame_of(thread: int) -> FrameType | None:
    """Returns the stack frame that another thread is running."""
    # Before Python 3.11.9, a garbage collection inside _current_frames can freeze the process.
    pause = sys.version_info < (3, 11, 9) and gc.isenabled()
    try:
        if pause:
            gc.disable()
        return sys._current_frames().get(thread)
    finally:
        if pause:
            gc.enable()


def _wait_of(thread: int) -> _Wait | None:
    """Returns the optimizer's call or the collective of torch's that `thread` is in, if any."""
    for name, context in [*_optimizers.items()]:
        if context.blocked and context.training_thread == thread:
            return _Wait(f"{context.calls.last} of another optimizer", name, context.started)
    frame = _frame_of(thread)
    while frame and frame.f_code.co_filename != distributed_c10d.__file__:
        frame = frame.f_back
    if frame is None or not frame.f_code.co_name.startswith(_COLLECTIVES):
        return None
    group: Any = frame.f_locals.get("group") or dist.group.WORLD
    name = distributed_c10d._world.pg_names.get(group, "")
    number = _calls_started().get(name)
    description = f"torch.distributed.{frame.f_code.co_name}()"
    return None if number is None else _Wait(description, name, number)


class DeadlockWatchdog:
    """Checks five times a second, from a thread, what the training thread is waiting for.

    All ranks must create it together.
    """

    def __init__(self, context: CommContext) -> None:
        self._context, self._store = context, context.group.store
        self._name = context.gather_json(secrets.token_hex(8))[0]
        _optimizers[self._name] = context
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="deadlock-watchdog", daemon=True)
        self._thread.start()

    def remove(self) -> None:
        """Ends the thread."""
        self._stopped.set()
        if self._thread is not threading.current_thread():  # garbage is collected on any thread
            self._thread.join(1)

    def _watch(self) -> None:
        """Looks into each wait that is seen twice in a row, and aborts it if it is a deadlock."""
        started, before = self._context.started, None
        # If the store or the group has gone, the training thread gets its own error.
        with contextlib.suppress(RuntimeError, ValueError, KeyError, AttributeError):
            while not self._stopped.wait(_POLL_SECONDS):
                progressed, started = started != self._context.started, self._context.started
                wait = None if progressed and not self._context.blocked else self._current_wait()
                if wait and wait == before and (verdict := self._await_verdict(wait)):
                    self._abort_wait(wait, verdict)
                    return
                before = wait

    def _current_wait(self) -> _Wait | None:
        return _wait_of(self._context.training_thread)

    def _await_verdict(self, wait: _Wait) -> str | None:
        """Counts this rank as stuck while `wait` lasts. Returns the verdict if all ranks are."""
        context, store, diagnosis = self._context, self._store, None
        if wait.group == self._name:
            calls = context.calls
            place = calls.describe(context.comm.rank, calls.last, calls.steps)
            store.set("waiting rank", json.dumps([place, _calls_started()]))
        elif not (diagnosis := self._diagnose(wait)):
            return None
        stuck = store.add("stuck ranks", 1)
        # Others may still be counted for a wait that is over, so the count has to be seen twice.
        while not self._stopped.wait(_POLL_SECONDS):
            if diagnosis and stuck == context.comm.size == store.add("stuck ranks", 0):
                if self._current_wait() != wait:
                    break
                store.compare_set("verdict", "", diagnosis)
                store.add("stuck ranks", _VERDICT)
            if (stuck := store.add("stuck ranks", 0)) >= _VERDICT:
                return store.get("verdict").decode()
            if self._current_wait() != wait:
                break
        if not self._stopped.is_set():
            store.add("stuck ranks", -1)
        return None

    def _diagnose(self, wait: _Wait) -> str | None:
        """Returns the error's text if a rank waits for this one, and has not started `wait`."""
        if not self._store.check(["waiting rank"]):
            return None
        theirs, counts = json.loads(self._store.get("waiting rank"))
        waits_for_us = counts[self._name] > self._context.started
        if not waits_for_us or counts.get(wait.group, wait.number) >= wait.number:
            return None
        group, steps = self._context.group, self._context.calls.steps
        ours = f"has finished step {steps} and waits in {wait.description}"
        return out_of_sync_message(f"rank {group.name_of(group.rank)} {ours}", theirs)

    def _abort_wait(self, wait: _Wait, verdict: str) -> None:
        """Makes the call that this rank is blocked in raise an error."""
        abort: Callable[[], None]
        if context := _optimizers.get(wait.group):
            context.deadlock, abort = verdict, context.abort
        elif hasattr(group := _torch_groups()[wait.group], "_fail"):
            abort = partial(group._fail, RankError(verdict))
        else:
            # Gloo will raise an error of its own, which does not give the reason.
            warnings.warn(verdict, RuntimeWarning, stacklevel=1)
            abort = partial(disconnect, group._get_backend(torch.device("cpu")))
        # The first rank to end its wait ends the others' too, so all need time to read the verdict.
        if not self._stopped.wait(1.5 * _POLL_SECONDS):
            abort()
