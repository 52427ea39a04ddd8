"""Across hosts, the checks that the core makes by itself inside one."""

import contextlib
import threading
import time
from collections.abc import Iterator

import torch
from torch.distributed import DistError

from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.forking import forked_child_error
from gradwire.comm.group import Group
from gradwire.errors import MismatchError, RankError, UsageError, WaitTimeoutError

_CALL_BYTES = 128
_BENEFIT_OF_DOUBT_SECONDS = 0.2
# The store may be on a host that has died without closing its sockets.
_STORE_SECONDS = 1.0


class CollectiveChecker:
    def __init__(self, group: Group, comm: HierarchicalComm) -> None:
        self._group, self._comm = group, comm
        self._failure: RankError | None = None
        self._mismatch: MismatchError | None = None
        self._busy = False

    @contextlib.contextmanager
    def around(self, call: str, follows: bool = False) -> Iterator[None]:
        """The body runs only if all ranks make this `call`. A failure reaches all of them.

        One that always `follows` the last shares its verdict, and saves the round trip.
        """
        if self._comm.forked:
            raise forked_child_error()
        if self._busy:
            raise UsageError(
                "two collectives at once on one group, as from a signal handler or a second "
                "thread; make the call after the first has returned"
            )
        if follows and self._mismatch:
            raise self._mismatch
        if self._failure:
            raise type(self._failure)(f"the group failed earlier ({self._failure}); make a new one")
        try:
            self._busy = True
            if not follows:
                self._mismatch = None
                self._agree(call)
            yield
        except MismatchError as error:
            self._mismatch = error
            raise
        except BaseException as error:
            self._failure = self._first(call.partition("(")[0], error)
            self._comm.abort(self._failure)
            if not isinstance(error, RankError):
                raise
            raise self._failure from None
        finally:
            self._busy = False

    def _agree(self, call: str) -> None:
        """Gloo would end the process over a message that is too long, and accept a short one."""
        group = self._group
        own = torch.frombuffer(bytearray(call.encode().ljust(_CALL_BYTES)), dtype=torch.uint8)
        calls = torch.empty(group.size, _CALL_BYTES, dtype=torch.uint8)
        self._comm.all_gather(calls, own)
        for rank, row in enumerate(calls.numpy()):
            if (theirs := row.tobytes().decode().rstrip()) != call:
                raise MismatchError(
                    f"the ranks disagree: rank {group.name_of(group.rank)} called {call} but rank "
                    f"{group.name_of(rank)} called {theirs}; every rank must make the same calls "
                    "in the same order"
                )

    def _first(self, operation: str, error: BaseException) -> RankError:
        """A rank that gives up looks dead to other hosts, so the first cause is left for them."""
        if given_up := self._comm.failure:  # another thread ended the group, and knows why
            self._share(given_up)
            return given_up
        own = f"rank {self._group.name_of(self._group.rank)}"
        text = str(error) if isinstance(error, RankError) else f"{own} gave up ({error!r})"
        text = text if text.startswith(operation) else f"{operation}: {text}"
        if isinstance(error, WaitTimeoutError):
            return self._share(WaitTimeoutError(text))
        # A rank that times out loses its sockets before it can say why.
        time.sleep(_BENEFIT_OF_DOUBT_SECONDS)
        return self._share(RankError(text))

    def _share(self, error: RankError) -> RankError:
        """Leaves `error` in the store unless one is there already, and returns the first."""
        notes = [f"{isinstance(error, WaitTimeoutError):d}{error}"]

        def ask() -> None:
            with contextlib.suppress(DistError):  # the store may have died with its rank
                notes.append(self._group.store.compare_set("first failure", "", notes[0]).decode())

        asking = threading.Thread(target=ask, name="gradwire-store", daemon=True)
        asking.start()
        asking.join(_STORE_SECONDS)
        note = notes[-1]
        return (WaitTimeoutError if note[0] == "1" else RankError)(note[1:])
