"""Defines `LaunchConfig`, which says how many ranks to start and where. It does not load torch."""

from typing import Any

import msgspec

# Importing torch from a cold network disk can take this long, whatever the timeout.
START_SECONDS = 120.0


class LaunchConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the user's settings for starting a pool of ranks."""

    ranks: int
    timeout: float
    device: str = "cpu"
    threads: int | None = None
    verbose: bool = False
    launcher: str = "local"
    # The number of ranks on each emulated host, and each host's rate limit in bytes a second.
    # `links` is empty if the rates are not limited.
    emulated: tuple[int, ...] = ()
    links: tuple[float, ...] = ()
    # The real link that results are compared with: a host's total rate in bytes a second, and
    # the number of ports that make it up.
    link: float | None = None
    link_ports: int = 1
    # Whether ranks that mpirun or srun started should start MPI.
    with_mpi: bool = False
    # A Ray cluster to run on, in place of an embedded Ray.
    ray_address: str | None = None
    # Ray's placement strategy. STRICT_SPREAD puts one rank on every node, whatever `ranks` says.
    placement: str = "PACK"
    # The address of a fork server, which starts local ranks without importing torch for each.
    fork_server: str | None = None

    def emulation(self) -> dict[str, Any]:
        """Returns the settings that mark a result as emulated, or none for real hosts."""
        if not self.emulated:
            return {}
        return {"emulated": {"ranks": self.emulated, "link_bytes_per_second": self.links}}

    def emulated_host(self, rank: int) -> int | None:
        """Returns the index of the emulated host that `rank` runs on, or None without emulation."""
        hosts = [host for host, ranks in enumerate(self.emulated) for _ in range(ranks)]
        return hosts[rank] if hosts else None

    @property
    def heartbeat_timeout(self) -> float:
        """Returns how many seconds a rank may go without sending a reply or a heartbeat.

        It is longer than `timeout`, so that the more precise errors of its peers come first.
        """
        return 1.5 * self.timeout + 5
