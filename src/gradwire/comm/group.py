"""Some ranks that are about to connect."""

import hashlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch.distributed import PrefixStore, Store

from gradwire.system.network import LOOPBACK

if TYPE_CHECKING:
    from gradwire.comm.backends.ray import RayHost


@dataclass(frozen=True)
class Group:
    """What a backend needs in order to connect. The store's keys are for this group alone."""

    rank: int
    size: int
    store: Store
    timeout: float
    device: torch.device
    # Where this rank can be reached, and the interfaces if the user named them. With neither,
    # Gloo chooses as it does for torch.
    address: str = LOOPBACK
    interfaces: tuple[str, ...] = ()
    # Each rank's number among all that the launcher started, if this is not all of them.
    members: tuple[int, ...] | None = None
    # The Ray actor that this rank lives in, if it does.
    actor: "RayHost | None" = None

    def name_of(self, rank: int) -> int:
        """The number by which the user knows a rank."""
        return self.members[rank] if self.members else rank

    def with_prefix(self, name: str) -> "Group":
        """The same ranks, with keys of their own."""
        return replace(self, store=PrefixStore(name, self.store))

    def subset(self, ranks: list[int]) -> "Group":
        """Some of the ranks, this one among them, numbered from 0 and with keys of their own."""
        members = tuple(map(self.name_of, ranks))
        # Every member counts, but a list of thousands would be too long for a store's key.
        digest = hashlib.sha256(",".join(map(str, ranks)).encode()).hexdigest()
        own = self.with_prefix(f"subset {digest[:32]}")
        return replace(own, rank=ranks.index(self.rank), size=len(ranks), members=members)


def host_of(hosts: list[list[int]], rank: int) -> int:
    """Which of `hosts`, each a list of ranks, holds `rank`."""
    return next(index for index, host in enumerate(hosts) if rank in host)
