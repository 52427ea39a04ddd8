"""Emulates hosts as network namespaces on one bridge, each behind a rate-limited link.

The supervisor builds them inside a namespace of its own, so the machine's network is untouched, and
they vanish with their last process. There is no route out.
"""

import ipaddress
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gradwire.errors import UnavailableError
from gradwire.system import linux

INTERFACE = "eth0"
# This range is reserved for benchmarks, so no real host has an address in it.
_SUBNET = ipaddress.ip_network("198.18.0.0/16")


def host_address(host: int) -> str:
    return str(_SUBNET[host + 1])


def namespace_path(folder: Path, host: int) -> Path:
    """Returns the link in the supervisor's `folder` that leads to a host's network namespace."""
    return folder / f"net{host}"


def find_tool(name: str) -> str:
    """Returns the path of an iproute2 program, which may be outside an ordinary user's PATH."""
    path = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if path is None:
        raise UnavailableError(f"--emulate-hosts needs Linux and its {name} tool; install iproute2")
    return path


def _run_batch(tool: str, lines: list[str]) -> None:
    """Runs `lines` as commands of `ip` or `tc`, in one process."""
    command = [find_tool(tool), "-batch", "-"]
    process = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, timeout=60
    )
    if process.returncode:
        reason = " ".join(process.stderr.splitlines()[:1])
        raise OSError(f"{tool}: {reason}; the kernel needs veth, bridge and sch_tbf")


def _limit_rate(device: str, rate: float | None) -> None:
    """Limits what leaves `device` to `rate` bytes a second."""
    if rate:
        # The burst must hold the largest packet, which segmentation offload makes 64 KiB.
        burst, queue = max(96 * 1024, int(rate / 1000)), max(2**19, int(rate / 20))
        shaper = f"tbf rate {rate * 8:.0f}bit burst {burst} limit {min(queue, 2**31)}"
        _run_batch("tc", [f"qdisc add dev {device} root {shaper}"])


def build_hosts(folder: Path, rates: Sequence[float | None]) -> None:
    """Creates one host for each rate, in bytes a second, and connects them all to a bridge.

    This process stays in the bridge's namespace, and holds each host's namespace open.
    """
    linux.enter_private_network(as_root=True)
    bridge_namespace = os.open("/proc/self/ns/net", os.O_RDONLY)
    _run_batch("ip", ["link add name hub type bridge", "link set dev hub up"])
    for host, rate in enumerate(rates):
        port = f"port{host}"
        linux.enter_private_network()
        host_namespace = os.open("/proc/self/ns/net", os.O_RDONLY)
        namespace_path(folder, host).symlink_to(f"/proc/{os.getpid()}/fd/{host_namespace}")
        veth = f"type veth peer name {port} netns /proc/{os.getpid()}/fd/{bridge_namespace}"
        address = f"{host_address(host)}/{_SUBNET.prefixlen}"
        create = [f"link add name {INTERFACE} {veth}", f"address add {address} dev {INTERFACE}"]
        _run_batch("ip", [*create, f"link set dev {INTERFACE} up"])
        _limit_rate(INTERFACE, rate)
        linux.join_network(bridge_namespace)
        _run_batch("ip", [f"link set dev {port} master hub up"])
        _limit_rate(port, rate)


def enter_host(folder: Path, host: int) -> None:
    """Moves this process onto an emulated host, and makes Gloo, NCCL and MPI use its link.

    Call it before any thread starts, since only the calling thread moves.
    """
    with namespace_path(folder, host).open("rb") as namespace:
        linux.join_network(namespace.fileno())
    os.environ |= {
        "GLOO_SOCKET_IFNAME": INTERFACE,
        # NCCL and MPI would otherwise go round the link, through shared memory or RDMA.
        "NCCL_SOCKET_IFNAME": INTERFACE,
        "NCCL_HOSTID": f"emulated-{host}",
        "NCCL_NET": "Socket",
        "NCCL_MNNVL_ENABLE": "0",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": INTERFACE,
    }
