"""Asks the ranks of a pool which hosts, cores and GPUs they are running on."""

import os
import socket
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import torch

from gradwire.comm.backends.nccl import nccl_version
from gradwire.comm.group import host_of
from gradwire.errors import UnavailableError
from gradwire.launch.pool import Pool
from gradwire.launch.rank import Rank
from gradwire.results.environment import RankFacts, cores_of
from gradwire.system import network
from gradwire.system.cgroup import cpu_quota, free_memory
from gradwire.system.cores import usable_cores
from gradwire.system.machine import versions


def describe_rank(rank: Rank) -> RankFacts:
    """Returns this rank's host, network, cores, memory and versions. It is a collective call."""
    group, emulated = rank.group, rank.emulated_host is not None
    name = socket.gethostname()
    multi_host = len(rank.hosts) > 1 and not emulated
    facts = RankFacts(
        rank=group.rank,
        host=host_of(rank.hosts, group.rank),
        host_name=f"host{rank.emulated_host}" if emulated else name,
        interface=",".join(group.interfaces) or network.addresses().get(group.address, "unknown"),
        address=group.address,
        interface_named=bool(group.interfaces),
        name_resolves_to=next(iter(network.resolve(name)), None) if multi_host else None,
        pid=os.getpid(),
        affinity=usable_cores(),
        machine_cores=os.cpu_count() or 0,
        threads=torch.get_num_threads(),
        cpu_quota=cpu_quota(),
        free_memory=free_memory(),
        rdma_ports=[] if emulated else network.active_rdma_ports(),
        versions=versions(),
        engine_problem=rank.engine_problem,
    )
    if group.device.type == "cuda":
        facts.gpu = torch.cuda.get_device_name(group.device)
        facts.gpu_id = str(torch.cuda.get_device_properties(group.device).uuid)
        facts.gpu_free_memory = torch.cuda.mem_get_info(group.device)[0]
        facts.versions["nccl"] = nccl_version()
    return facts


@dataclass(frozen=True)
class Topology:
    """Holds the facts of every rank in a pool, and groups them by host."""

    ranks: list[RankFacts]

    @classmethod
    def of(cls, pool: Pool) -> "Topology":
        """Collects the facts from a pool's ranks. Raises an error if two share a GPU."""
        ranks = pool.call(describe_rank)
        owners: dict[str, int] = {}
        for facts in ranks:
            owner = owners.setdefault(facts.gpu_id, facts.rank) if facts.gpu_id else facts.rank
            if owner != facts.rank:
                raise UnavailableError(
                    f"rank {owner} and rank {facts.rank} have the same GPU; start fewer ranks on "
                    f"{facts.host_name}, or use --device cpu"
                )
        return cls(ranks)

    @cached_property
    def hosts(self) -> list[list[RankFacts]]:
        count = 1 + max(facts.host for facts in self.ranks)
        return [[facts for facts in self.ranks if facts.host == host] for host in range(count)]

    @property
    def crowded(self) -> bool:
        """Returns whether the first host has more ranks than cores."""
        return len(self.hosts[0]) > cores_of(self.hosts[0])

    @property
    def host_names(self) -> list[str]:
        """Returns a distinct name for each host, adding its index to a name that repeats.

        Containers often have the same name, but count as separate hosts if they cannot share
        memory.
        """
        names = [host[0].host_name for host in self.hosts]
        uses = Counter(names)
        return [f"{name}#{i}" if uses[name] > 1 else name for i, name in enumerate(names)]

    def for_result(self) -> dict[str, Any]:
        """Returns the hosts and ranks as plain data, for the environment of a result file."""
        return {"hosts": self.host_names, "ranks": msgspec.to_builtins(self.ranks)}
