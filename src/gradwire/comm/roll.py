"""Gathering a value from every rank through the store, before any backend exists."""

import time
from typing import TypeVar

import msgspec
from torch.distributed import DistError

from gradwire.comm.base import Group
from gradwire.errors import RankError, WaitTimeoutError
from gradwire.units import ranks_text

T = TypeVar("T")


class Roll:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._round = 0

    def exchange(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, in rank order. Ranks that do not answer are named."""
        group, store = self._group, self._group.store
        keys = [f"{self._round}/{rank}" for rank in range(group.size)]
        self._round += 1
        try:
            store.set(keys[group.rank], msgspec.msgpack.encode(value))  # type: ignore[arg-type]
            start = checked = time.monotonic()
            while not store.check(keys):
                now = time.monotonic()
                if now - checked > 0.25:
                    checked = now
                    self._check_absent(keys, overdue=now - start > group.timeout)
                time.sleep(min(0.02, 0.001 + (now - start) / 10))
            return [msgspec.msgpack.decode(data, type=kind) for data in store.multi_get(keys)]
        except DistError as error:
            lost = str(error).splitlines()[0]
            raise RankError(f"setting up the group: the rendezvous has gone ({lost})") from None

    def _gone(self) -> list[int]:
        """Ranks that are known to have left."""
        return []

    def _check_absent(self, keys: list[str], overdue: bool) -> None:
        store = self._group.store
        gone = self._gone()
        # A rank that has finished leaves too, but only once all have answered.
        if store.check(keys):
            return
        if store.check(["failure"]):
            late, text = msgspec.msgpack.decode(store.get("failure"))
        elif gone:
            late, text = False, f"setting up the group: {ranks_text(gone)} died"
        elif overdue and (absent := [r for r, key in enumerate(keys) if not store.check([key])]):
            late = True
            text = (
                f"setting up the group waited {self._group.timeout:g} s for {ranks_text(absent)}; "
                "check that every rank was started, or raise the timeout"
            )
        else:
            return
        # Left for the others, who would otherwise blame this rank for leaving.
        store.set("failure", msgspec.msgpack.encode((late, text)))  # type: ignore[arg-type]
        raise WaitTimeoutError(text) if late else RankError(text)
