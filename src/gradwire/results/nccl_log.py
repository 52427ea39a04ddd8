"""Defines what a result keeps of a log that NCCL wrote under NCCL_DEBUG=INFO."""

import msgspec

from gradwire.results.numbers import Count


class NcclHost(msgspec.Struct, kw_only=True):
    """Holds what NCCL said on one host. Whatever it did not say is empty."""

    name: str
    # The GPUs that were in use there.
    gpus: Count = 0
    nccl_version: str = ""
    driver_version: str = ""
    # The library for traffic between hosts, such as `IB` or `Socket`, and its devices.
    network: str = ""
    devices: list[str] = []
    # The transports of its connections, such as `P2P/IPC` and `NET/IB/GDRDMA`.
    transports: list[str] = []
    # The line that says why it does not use InfiniBand.
    no_rdma_reason: str = ""


class NcclWarning(msgspec.Struct, kw_only=True):
    """Holds one kind of `NCCL WARN` line, and where it first came."""

    host: str
    gpu: int
    rank: Count | None = None
    text: str
    count: Count = 1


class NcclLog(msgspec.Struct, kw_only=True):
    """Holds all that is kept of the log. The warnings are in the order in which they came."""

    # The size of the largest communicator, or 0 if none was set up.
    ranks: Count = 0
    hosts: list[NcclHost] = []
    warnings: list[NcclWarning] = []

    @property
    def spans_hosts(self) -> bool:
        """Returns whether the job had several hosts. The log may be of only one of them."""
        return len(self.hosts) > 1 or any(0 < host.gpus < self.ranks for host in self.hosts)
