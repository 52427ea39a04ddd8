"""Builds a `Group` from the parts of a torch.distributed process group."""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch.distributed import Store

from gradwire.comm.group import Group
from gradwire.comm.store import with_fresh_keys
from gradwire.system.network import named_interfaces


def group_from_torch(
    store: Store, rank: int, size: int, timeout: timedelta, members: Sequence[int]
) -> Group:
    """Returns a `Group` with unused keys in `store`. All ranks must call it.

    The group reaches other hosts by the interface that torch's own Gloo would use.
    """
    interfaces = named_interfaces()
    cpu, seconds = torch.device("cpu"), timeout.total_seconds()
    group = Group(rank, size, store, seconds, cpu, "", interfaces, tuple(members) or None)
    return with_fresh_keys(group)
