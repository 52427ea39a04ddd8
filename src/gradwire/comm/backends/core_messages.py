"""Starts the sends and receives that the C++ core carries out, in shared memory or over TCP."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradwire import _core
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.errors import UsageError

_REQUEST_CODES = {name: code for code, name in enumerate(_core.REQUEST_KINDS)}
# A receive then takes only a message of its own length.
_EXACT = _core.ReceiveOptions(False, False)
_FIRST_SWEEP = 8


@dataclass(frozen=True)
class Unusable:
    """Stands in for the core after `close` or in a forked child, and raises on any use."""

    forked: bool

    def __getattr__(self, name: str) -> Any:
        raise forked_child_error() if self.forked else UsageError("the group is closed")


@dataclass(frozen=True)
class Transfer:
    """Tracks a send or a receive that the core is carrying out."""

    owner: "CoreMessages"
    request: _core.Request

    def wait(self, timeout: float | None = None) -> None:
        owner = self.owner
        owner.core.wait(self.request, owner.timeout if timeout is None else timeout)
        self.release()

    def release(self) -> None:
        """Lets go of the tensor. Call it only once the core can no longer touch that."""
        self.owner._in_flight.pop(self.request, None)


def _close(core: _core.Group | _core.Mesh, in_flight: dict[_core.Request, Tensor]) -> None:
    core.close()
    in_flight.clear()


class CoreMessages:
    """Owns an object of the core for a `Comm`, and keeps the tensors of its messages alive."""

    timeout: float

    def _adopt(self, core: _core.Group | _core.Mesh) -> None:
        # Swapping in an `Unusable` saves every call a check of the group's state.
        self.core: Any = core
        # The core's thread reads and writes these, even if their handles are dropped.
        self._in_flight: dict[_core.Request, Tensor] = {}
        self._sweep_at = _FIRST_SWEEP
        self._finalizer = weakref.finalize(self, _close, core, self._in_flight)
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call."""
        self.core = Unusable(forked=True)

    def post(
        self,
        kind: str,
        tensor: Tensor,
        code: int,
        peer: int,
        tag: int,
        options: _core.ReceiveOptions = _EXACT,
    ) -> Transfer:
        """Starts a transfer of a contiguous CPU tensor, whose dtype the core knows as `code`."""
        where = tensor.data_ptr(), tensor.numel(), code
        request = self.core.post(_REQUEST_CODES[kind], *where, peer, tag, options)
        if not request.done:
            self._in_flight[request] = tensor
        if len(self._in_flight) >= self._sweep_at:  # some may never be waited for
            for each in filter(lambda each: each.done, [*self._in_flight]):
                self._in_flight.pop(each, None)
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._in_flight))
        return Transfer(self, request)

    def close(self) -> None:
        if not isinstance(self.core, Unusable):
            self._finalizer()
            # Dropping the core frees its memory, once any call on another thread has returned.
            self.core = Unusable(forked=False)
