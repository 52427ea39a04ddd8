"""Gathering a value from every rank through the store, before any backend exists."""

import secrets
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
from torch.distributed import DistError

from gradwire.comm.group import Group
from gradwire.errors import RankError, WaitTimeoutError
from gradwire.units import ranks_text

T = TypeVar("T")


def _waited_for(group: Group, absent: list[int]) -> str:
    return (
        f"setting up the group waited {group.timeout:g} s for "
        f"{ranks_text([*map(group.name_of, absent)])}; "
        "after this timeout, check that every rank was started and makes the same groups in the "
        "same order"
    )


def _gone_store(error: DistError) -> RankError:
    lost = str(error).splitlines()[0]
    return RankError(f"setting up the group: the rendezvous has gone ({lost})")


def _pause(start: float) -> None:
    time.sleep(min(0.02, 0.001 + (time.monotonic() - start) / 10))


def with_fresh_keys(group: Group) -> Group:
    """The same ranks, with keys that no earlier group has used. A collective call.

    torch gives a group that is made again, or restarted, the keys of the one before. So rank 0
    calls out a new name, and a rank believes only a roster that has its own new mark in it.
    """
    store, mark, start = group.store, secrets.token_hex(8), time.monotonic()

    def read(key: str) -> list[str]:
        return store.get(key).decode().split() if store.check([key]) else []

    def until_none(absent: Callable[[], list[int]]) -> None:
        while missing := absent():
            if time.monotonic() - start > group.timeout:
                raise WaitTimeoutError(_waited_for(group, missing))
            _pause(start)

    marks = {0: mark}

    def unanswered() -> list[int]:
        for rank in set(range(group.size)) - set(marks):
            if (answer := read(f"answer/{rank}"))[:1] == [mark]:
                marks[rank] = answer[1]
        return sorted(set(range(group.size)) - set(marks))

    def unlisted() -> list[int]:
        if mark in read("roster"):
            return []
        call = read("call")
        if call and read(f"answer/{group.rank}") != [*call, mark]:
            store.set(f"answer/{group.rank}", f"{call[0]} {mark}")
        if time.monotonic() - start <= group.timeout or not call or call == read("roster")[:1]:
            return [0]
        return [r for r in range(1, group.size) if read(f"answer/{r}")[:1] != call] or [0]

    try:
        if group.rank == 0:
            store.set("call", mark)
            until_none(unanswered)
            store.set("roster", " ".join(marks.values()))
        else:
            until_none(unlisted)
        return group.with_prefix(read("roster")[0])
    except DistError as error:
        raise _gone_store(error) from None


class StoreAllGather:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._round = 0
        self.name_of = group.name_of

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
                _pause(start)
            return [msgspec.msgpack.decode(data, type=kind) for data in store.multi_get(keys)]
        except DistError as error:
            raise _gone_store(error) from None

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
            late, text = (
                False,
                f"setting up the group: {ranks_text([*map(self.name_of, gone)])} died",
            )
        elif overdue and (absent := [r for r, key in enumerate(keys) if not store.check([key])]):
            late, text = True, _waited_for(self._group, absent)
        else:
            return
        # Left for the others, who would otherwise blame this rank for leaving.
        store.set("failure", msgspec.msgpack.encode((late, text)))  # type: ignore[arg-type]
        raise WaitTimeoutError(text) if late else RankError(text)
