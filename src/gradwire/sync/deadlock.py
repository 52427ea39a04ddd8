"""Ends the deadlock in which ranks wait for each other in two different groups.

It is what uneven batches lead to. One rank takes a step more, and waits in the optimizer's own
group. Another has left the loop, and waits in a collective of the user's process group, such as
the all-reduce of the epoch's loss. Neither group can tell that the other is stuck.

A rank that waits for long in the optimizer writes to the store how many collectives it has
started in each of torch's groups. A rank that is blocked in a later one knows that it cannot end.
It then answers the optimizer's header with where it is, so that every rank raises.
"""

import contextlib
import json
import sys
import threading
import warnings
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradwire.comm.gloo import disconnect
from gradwire.errors import RankError
from gradwire.sync.calls import STUCK_IN, OutOfSyncError
from gradwire.sync.links import Links

_POLL_SECONDS = 0.2
_KEY = "waiting rank"
# No rank can leave these before all have entered.
_SYMMETRIC = ("all_", "reduce_scatter", "barrier", "monitored_barrier")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


def _groups_by_name() -> dict[str, Any]:
    return {name: group for group, name in [*distributed_c10d._world.pg_names.items()]}


def _collectives_started() -> dict[str, int]:
    """Returns this rank's count for each of torch's groups that keeps one, by the group's name."""
    counts = {}
    for name, group in _groups_by_name().items():
        with contextlib.suppress(RuntimeError):
            counts[name] = group._get_sequence_number_for_group()
    return counts


def _blocking_collective(frame: FrameType | None) -> tuple[str, Any] | None:
    """Returns the function of torch.distributed that a thread is in, and its group."""
    while frame and frame.f_code.co_filename != distributed_c10d.__file__:
        frame = frame.f_back
    if frame is None or not (name := frame.f_code.co_name).startswith(_SYMMETRIC + _ROOTED):
        return None
    group: Any = frame.f_locals.get("group") or dist.group.WORLD
    # Gloo also counts sends and receives, so its counts may differ between ranks that are in
    # step. A rank that has already left a rooted collective could then seem not to have entered.
    certain = name.startswith(_SYMMETRIC) or group.size() == 2 or hasattr(group, "_fail")
    return (name, group) if certain else None


def _interrupt(group: Any, error: OutOfSyncError) -> None:
    """Makes the collective that this rank is blocked in raise."""
    if hasattr(group, "_fail"):
        group._fail(RankError(str(error)))
        return
    # Gloo raises an error of its own, which does not give the reason.
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)
    disconnect(group._get_backend(torch.device("cpu")))


class DeadlockWatchdog:
    """A thread that looks five times a second at what the training thread is waiting for."""

    def __init__(self, links: Links) -> None:
        self._links, self._store = links, links.group.store
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="deadlock-watchdog", daemon=True)
        self._thread.start()

    def remove(self) -> None:
        """Ends the thread."""
        self._stopped.set()
        if self._thread is not threading.current_thread():  # garbage is collected on any thread
            self._thread.join(1)

    def _watch(self) -> None:
        waiting_before = published = blocked_before = None
        # If the store or the group has gone, the training thread gets its own error.
        with contextlib.suppress(RuntimeError, ValueError, KeyError, AttributeError):
            while not self._stopped.wait(_POLL_SECONDS):
                calls = self._links.calls
                waiting = calls.exchanged if self._links.blocked and calls.exchanging else None
                if waiting is not None and waiting == waiting_before != published:
                    self._store.set(_KEY, json.dumps([waiting, _collectives_started()]))
                    published = waiting
                blocked = self._blocked_in()
                if blocked and blocked == blocked_before:
                    self._end_if_deadlocked(*blocked)
                waiting_before, blocked_before = waiting, blocked

    def _blocked_in(self) -> tuple[str, str, int] | None:
        """Returns the training thread's collective, its group's name and its number there."""
        found = _blocking_collective(sys._current_frames().get(self._links.training_thread))
        if found is None:
            return None
        function, group = found
        name = distributed_c10d._world.pg_names.get(group, "")
        count = _collectives_started().get(name)
        return None if count is None else (function, name, count)

    def _end_if_deadlocked(self, function: str, group_name: str, count: int) -> None:
        if not self._store.check([_KEY]):
            return
        header, their_counts = json.loads(self._store.get(_KEY))
        calls = self._links.calls
        waits_for_us = header == calls.exchanged and not calls.exchanging
        if not waits_for_us or their_counts.get(group_name, count) >= count:
            return
        try:
            self._links.compare(f"{STUCK_IN}torch.distributed.{function}()")
        except OutOfSyncError as error:
            _interrupt(_groups_by_name()[group_name], error)
