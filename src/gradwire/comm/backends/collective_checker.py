"""Makes across hosts the checks that the C++ core makes by itself inside one host."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.distributed import DistError

from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.forking import forked_child_error
from gradwire.comm.group import Group
from gradwire.errors import MismatchError, RankError, UsageError, WaitTimeoutError

T = TypeVar("T")

_KEY = "first failure"
_GRACE_SECONDS = 0.2
# The store may be on a host that has died without closing its sockets.
_STORE_SECONDS = 0.7


class CollectiveChecker:
    """Checks that all ranks make the same collective call, and tells all of them of a failure."""

    def __init__(self, group: Group, comm: HierarchicalComm) -> None:
        self._group, self._comm = group, comm
        self._failure: RankError | None = None
        self._mismatch: MismatchError | None = None
        self._busy = False

    @contextlib.contextmanager
    def around(
        self, call: str, follows: bool = False, checks_itself: bool = False
    ) -> Iterator[None]:
        """Runs the block only if all ranks make this `call`, and aborts the group if it fails.

        A call that always `follows` the one before reuses that one's check, and saves a round trip.
        So does a block that `checks_itself`.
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
                if not checks_itself:
                    self._comm.require_same_call(call)
            yield
        except MismatchError as error:
            self._mismatch = error
            raise
        except BaseException as error:
            self._failure = self._root_cause(call.partition("(")[0], error)
            self._comm.abort(self._failure)
            if not isinstance(error, RankError):
                raise
            raise self._failure from None
        finally:
            self._busy = False

    def _root_cause(self, operation: str, error: BaseException) -> RankError:
        """Returns the error to raise for `error`, which is the first that any rank has reported.

        A rank that aborts looks dead to other hosts, so it leaves the cause in the store for them.
        """
        if aborted := self._comm.failure:  # another thread ended the group, and knows why
            self._publish(aborted)
            return aborted
        own = f"rank {self._group.name_of(self._group.rank)}"
        text = str(error) if isinstance(error, RankError) else f"{own} gave up ({error!r})"
        text = text if text.startswith(operation) else f"{operation}: {text}"
        if isinstance(error, WaitTimeoutError):
            return self._publish(WaitTimeoutError(text))
        # A rank that times out loses its sockets before it can store the cause, so give it time.
        # A rank that finds the cause stored does not wait, or the delays would add up round a ring.
        if not self._ask_store(lambda: self._group.store.check([_KEY])):
            time.sleep(_GRACE_SECONDS)
        return self._publish(RankError(text))

    def _publish(self, error: RankError) -> RankError:
        """Leaves `error` in the store unless one is there already, and returns the first."""
        own = f"{isinstance(error, WaitTimeoutError):d}{error}"
        note = self._ask_store(lambda: self._group.store.compare_set(_KEY, "", own).decode()) or own
        return (WaitTimeoutError if note[0] == "1" else RankError)(note[1:])

    @staticmethod
    def _ask_store(call: Callable[[], T]) -> T | None:
        """Returns the result of a call to the store, or None if that fails or takes too long."""
        answers: list[T | None] = [None]

        def ask() -> None:
            with contextlib.suppress(DistError):  # the store may have died with its rank
                answers.append(call())

        thread = threading.Thread(target=ask, name="gradwire-store", daemon=True)
        thread.start()
        thread.join(_STORE_SECONDS)
        return answers[-1]
