"""Describes a set of ranks, from which any backend can be connected."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch.distributed import PrefixStore, Store

from gradwire.system.network import LOOPBACK


class Actor(Protocol):
    """Describes what the `ray` backend needs of the Ray actor that a rank runs in."""

    # The rank's communicators. A peer asks the actor for a message by an index into this list.
    outboxes: list[Any]


@dataclass(frozen=True)
class Group:
    """Holds what a backend needs in order to connect. No other group uses its store's keys."""

    rank: int
    size: int
    store: Store
    timeout: float
    device: torch.device
    # Where this rank can be reached, and the interfaces if the user named them. With neither,
    # Gloo chooses as it does for torch.
    address: str = LOOPBACK
    interfaces: tuple[str, ...] = ()
    # The global rank of each member, if the group is not all that the launcher started.
    members: tuple[int, ...] | None = None
    # The Ray actor that this rank lives in, if it does.
    actor: Actor | None = None

    def name_of(self, rank: int) -> int:
        """Returns the global rank of the group's rank `rank`, which is what messages show."""
        return self.members[rank] if self.members else rank

    def with_prefix(self, name: str) -> "Group":
        """Returns a group of the same ranks, whose keys in the store start with `name`."""
        return replace(self, store=PrefixStore(name, self.store))

    def subset(self, ranks: list[int]) -> "Group":
        """Returns a group of `ranks`, renumbered from 0 and with keys of its own.

        This rank must be among them.
        """
        members = tuple(map(self.name_of, ranks))
        # The prefix must depend on every member, but a list of thousands is too long for a key.
        digest = hashlib.sha256(",".join(map(str, ranks)).encode()).hexdigest()
        own = self.with_prefix(f"subset {digest[:32]}")
        return replace(own, rank=ranks.index(self.rank), size=len(ranks), members=members)


def host_of(hosts: list[list[int]], rank: int) -> int:
    """Returns the index of the host that holds `rank`. Each of `hosts` is a list of ranks."""
    return next(index for index, host in enumerate(hosts) if rank in host)
