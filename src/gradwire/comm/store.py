"""Exchanges values between ranks through the store, before any backend is connected."""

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


def _timeout_message(group: Group, absent: list[int]) -> str:
    return (
        f"setting up the group waited {group.timeout:g} s for "
        f"{ranks_text([*map(group.name_of, absent)])}; "
        "after this timeout, check that every rank was started and makes the same groups in the "
        "same order"
    )


def _store_lost_error(error: DistError) -> RankError:
    lost = str(error).splitlines()[0]
    return RankError(f"setting up the group: the rendezvous has gone ({lost})")


def _pause(start: float) -> None:
    """Sleeps between two polls of the store, for longer as the wait since `start` grows."""
    time.sleep(min(0.02, 0.001 + (time.monotonic() - start) / 10))


def with_fresh_keys(group: Group) -> Group:
    """Returns the group with store keys that no earlier group has used. All ranks must call it.

    torch gives a group that is made again, or restarted, the keys of the one before. So each rank
    draws a random nonce. Rank 0 writes its own under "call", the others answer with theirs, and
    rank 0 lists all of them under "roster". A rank trusts only a roster that holds its own nonce,
    and rank 0's nonce becomes the prefix of the new keys.
    """
    store, nonce, start = group.store, secrets.token_hex(8), time.monotonic()

    def read(key: str) -> list[str]:
        return store.get(key).decode().split() if store.check([key]) else []

    def wait_for(absent: Callable[[], list[int]]) -> None:
        while missing := absent():
            if time.monotonic() - start > group.timeout:
                raise WaitTimeoutError(_timeout_message(group, missing))
            _pause(start)

    nonces = {0: nonce}

    def unanswered() -> list[int]:
        """Collects the answers on rank 0, and returns the ranks that have not answered yet."""
        for rank in set(range(group.size)) - set(nonces):
            if (answer := read(f"answer/{rank}"))[:1] == [nonce]:
                nonces[rank] = answer[1]
        return sorted(set(range(group.size)) - set(nonces))

    def unlisted() -> list[int]:
        """Answers rank 0, and returns the ranks that this one waits for, until it is listed."""
        if nonce in read("roster"):
            return []
        call = read("call")
        if call and read(f"answer/{group.rank}") != [*call, nonce]:
            store.set(f"answer/{group.rank}", f"{call[0]} {nonce}")
        if time.monotonic() - start <= group.timeout or not call or call == read("roster")[:1]:
            return [0]
        return [r for r in range(1, group.size) if read(f"answer/{r}")[:1] != call] or [0]

    try:
        if group.rank == 0:
            store.set("call", nonce)
            wait_for(unanswered)
            store.set("roster", " ".join(nonces.values()))
        else:
            wait_for(unlisted)
        return group.with_prefix(read("roster")[0])
    except DistError as error:
        raise _store_lost_error(error) from None


class StoreAllGather:
    """Gathers a value from every rank through the store. All ranks make the same calls on it."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._round = 0
        self.name_of = group.name_of

    def exchange(self, value: T, kind: type[T]) -> list[T]:
        """Returns every rank's value, in rank order. Its errors name the ranks that are missing."""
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
                    self._check_missing_ranks(keys, overdue=now - start > group.timeout)
                _pause(start)
            return [msgspec.msgpack.decode(data, type=kind) for data in store.multi_get(keys)]
        except DistError as error:
            raise _store_lost_error(error) from None

    def _dead_ranks(self) -> list[int]:
        """Returns the ranks that are known to have exited. Only a subclass can know of any."""
        return []

    def _check_missing_ranks(self, keys: list[str], overdue: bool) -> None:
        """Raises if a rank has died, has reported a failure, or is missing past the timeout."""
        store = self._group.store
        dead = self._dead_ranks()
        # A rank that has finished leaves too, but only once all have answered.
        if store.check(keys):
            return
        if store.check(["failure"]):
            late, text = msgspec.msgpack.decode(store.get("failure"))
        elif dead:
            late = False
            text = f"setting up the group: {ranks_text([*map(self.name_of, dead)])} died"
        elif overdue and (absent := [r for r, key in enumerate(keys) if not store.check([key])]):
            late, text = True, _timeout_message(self._group, absent)
        else:
            return
        # The cause is stored for the other ranks, which would otherwise blame this one for leaving.
        store.set("failure", msgspec.msgpack.encode((late, text)))  # type: ignore[arg-type]
        raise WaitTimeoutError(text) if late else RankError(text)
