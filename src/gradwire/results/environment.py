"""Gives types to a result's `environment` and `workload`, which the file stores untyped.

A file may lack any of these fields, or have more.
"""

from collections.abc import Sequence
from typing import TypedDict

import msgspec

from gradwire.results.nccl_log import NcclLog
from gradwire.results.numbers import Amount, Count, Positive, Rate
from gradwire.results.schema import Result
from gradwire.units import counted, format_rate


class RankFacts(msgspec.Struct, kw_only=True):
    """Holds what one rank found out about its host, its cores, its network and its software."""

    rank: Count = 0
    # Ranks with the same number have proved that they can share memory.
    host: Count = 0
    host_name: str = ""
    interface: str = "unknown"
    address: str = ""
    # Whether the user chose the interface, and where Gloo's own default would have led.
    interface_named: bool = False
    name_resolves_to: str | None = None
    pid: Count = 0
    affinity: list[Count] = []
    # All cores of its machine, which are more than its affinity if a launcher bound it.
    machine_cores: Count = 0
    threads: Count = 1
    cpu_quota: Amount | None = None
    free_memory: Count = 0
    rdma_ports: list[str] = []
    versions: dict[str, str] = {}
    engine_problem: str | None = None
    gpu: str | None = None
    gpu_id: str | None = None
    gpu_free_memory: Count | None = None
    nccl_transport: str = ""


def cores_of(ranks: Sequence[RankFacts]) -> float:
    """Returns how many cores the ranks of one host may use together, given any CPU quota."""
    usable = len({core for facts in ranks for core in facts.affinity})
    return min(usable, ranks[0].cpu_quota or usable)


class Emulation(msgspec.Struct):
    """Holds each emulated host's number of ranks, and its link's rate if the links were shaped."""

    ranks: list[Count] = []
    link_bytes_per_second: list[Rate] = []


class LoggedJob(msgspec.Struct):
    """Holds the hosts and the transport of one run in an imported log."""

    hosts: list[str] = []
    nccl_transport: str = ""


class Environment(msgspec.Struct, kw_only=True):
    """Holds the machine, launcher, ranks and links that a result was measured on."""

    started: str = ""
    launcher: str = "local"
    system: str = ""
    processor: str = ""
    cores: Count = 0
    numa_nodes: Count = 0
    cpu_quota: Amount | None = None
    memory_bytes: Count = 0
    versions: dict[str, str] = {}
    hosts: list[str] = []
    ranks: list[RankFacts] = []
    link_bytes_per_second: Rate | None = None
    link_ports: Positive = 1
    emulated: Emulation | None = None
    profiled: bool = False
    jobs: list[LoggedJob] = []
    nccl: NcclLog | None = None
    # What `watch --plan` changed in the job, in words.
    plan_changes: list[str] = []
    # That of a watched command, once it has ended. A negative one is the signal that killed it.
    exit_status: int | None = None

    def name_of_host(self, host: int) -> str:
        return self.hosts[host] if host < len(self.hosts) else f"host {host}"

    @property
    def link(self) -> float | None:
        """Returns the nominal rate of the slowest link, if it is known."""
        shaped = self.emulated.link_bytes_per_second if self.emulated else []
        return min(shaped, default=self.link_bytes_per_second)


class WorkloadFacts(TypedDict, total=False):
    """Lists the keys of `Result.workload` that reports read."""

    parameters: Count
    tensors: Count
    bucket_bytes: list[Count]
    batch_size: Count
    notes: list[str]
    failures: list[str]


def environment_of(result: Result) -> Environment:
    """Returns a typed view of the result's environment."""
    return msgspec.convert(result.environment, Environment)


def link_of(result: Result) -> tuple[float | None, int]:
    """Returns the rate and the ports that `--link` gave.

    Unlike `environment_of`, this takes no longer for a log of many runs, so each run can ask.
    """
    return result.environment.get("link_bytes_per_second"), result.environment.get("link_ports", 1)


def ranks_and_hosts(ranks: int, hosts: int, machine: Environment) -> str:
    """Says where a user's job ran, as in `4 ranks on 2 hosts`. `hosts` is 0 if it is not known."""
    place = f" on {counted(hosts, 'emulated host' if machine.emulated else 'host')}" * bool(hosts)
    link = f" with links of {format_rate(machine.link)}" if machine.link else ""
    return f"{counted(ranks, 'rank')}{place}{link}"
