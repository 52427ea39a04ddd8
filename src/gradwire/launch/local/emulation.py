"""Emulated hosts: network namespaces on one bridge, each behind a shaped link.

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
# Set aside for benchmarks, so it stands for no real host.
_SUBNET = ipaddress.ip_network("198.18.0.0/16")


def host_address(host: int) -> str:
    return str(_SUBNET[host + 1])


def namespace_path(folder: Path, host: int) -> Path:
    return folder / f"net{host}"


def find_tool(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if path is None:
        raise UnavailableError(f"--emulate-hosts needs Linux and its {name} tool; install iproute2")
    return path


def _batch(tool: str, lines: list[str]) -> None:
    command = [find_tool(tool), "-batch", "-"]
    done = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, timeout=60
    )
    if done.returncode:
        reason = " ".join(done.stderr.splitlines()[:1])
        raise OSError(f"{tool}: {reason}; the kernel needs veth, bridge and sch_tbf")


def _shape(device: str, rate: float | None) -> None:
    """Limits what leaves `device` to `rate` bytes a second."""
    if rate:
        # The burst must hold the largest packet, which segmentation offload makes 64 KiB.
        burst, queue = max(96 * 1024, int(rate / 1000)), max(2**19, int(rate / 20))
        shaper = f"tbf rate {rate * 8:.0f}bit burst {burst} limit {min(queue, 2**31)}"
        _batch("tc", [f"qdisc add dev {device} root {shaper}"])


def build_hosts(folder: Path, rates: Sequence[float | None]) -> None:
    """Leaves this process in the bridge's namespace, holding each host's open."""
    linux.enter_private_network(as_root=True)
    hub = os.open("/proc/self/ns/net", os.O_RDONLY)
    _batch("ip", ["link add name hub type bridge", "link set dev hub up"])
    for host, rate in enumerate(rates):
        port = f"port{host}"
        linux.enter_private_network()
        own = os.open("/proc/self/ns/net", os.O_RDONLY)
        namespace_path(folder, host).symlink_to(f"/proc/{os.getpid()}/fd/{own}")
        veth = f"type veth peer name {port} netns /proc/{os.getpid()}/fd/{hub}"
        address = f"{host_address(host)}/{_SUBNET.prefixlen}"
        _batch(
            "ip",
            [
                f"link add name {INTERFACE} {veth}",
                f"address add {address} dev {INTERFACE}",
                f"link set dev {INTERFACE} up",
            ],
        )
        _shape(INTERFACE, rate)
        linux.join_network(hub)
        _batch("ip", [f"link set dev {port} master hub up"])
        _shape(port, rate)


def enter_host(folder: Path, host: int) -> None:
    """Call before any thread starts, as only the calling one moves."""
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
