"""Looks up this host's interfaces, and opens TCP connections that only a run's ranks can make."""

import contextlib
import ipaddress
import os
import secrets
import socket
import struct
import time
from pathlib import Path

import psutil

from gradwire.errors import UnavailableError
from gradwire.system.files import read_or_empty

LOOPBACK = "127.0.0.1"

_NUMBER = struct.Struct("!Q")
_HANDSHAKE_SECONDS = 2.0


def named_interfaces() -> tuple[str, ...]:
    """Returns the interfaces that the user chose in GLOO_SOCKET_IFNAME."""
    return tuple(filter(None, os.getenv("GLOO_SOCKET_IFNAME", "").split(",")))


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # a result may hold any text
        return False


def addresses() -> dict[str, str]:
    """Maps each of this host's addresses to its interface, IPv4 first.

    IPv6 link-local addresses are left out.
    """
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and "%" not in entry.address
    }


def address_of(interface: str) -> str:
    """Returns the first address of an interface that GLOO_SOCKET_IFNAME names."""
    own = addresses()
    for address, name in own.items():
        if name == interface:
            return address
    raise UnavailableError(
        f"GLOO_SOCKET_IFNAME names {interface}, which has no address on {socket.gethostname()}; "
        f"use one of {', '.join(dict.fromkeys(own.values()))}, or unset it"
    )


def address_for_nccl() -> str | None:
    """Returns the address of an interface whose name starts as NCCL_SOCKET_IFNAME says, if any."""
    prefixes = tuple(filter(None, os.getenv("NCCL_SOCKET_IFNAME", "").lstrip("=").split(",")))
    if prefixes and prefixes[0].startswith("^"):  # that only rules some out
        return None
    return next((each for each, name in addresses().items() if name.startswith(prefixes)), None)


def resolve(name: str) -> list[str]:
    """Returns the addresses of a host name, IPv4 first, or none if it does not resolve."""
    try:
        entries = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(entries, key=lambda entry: entry[0])]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def endpoint(address: str, port: int) -> str:
    """Returns `address:port`, with an IPv6 address in brackets."""
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def address_toward(remote: str) -> str:
    """Returns the address that this host would use to reach `remote`. No packet is sent."""
    with socket.socket(_family(remote), socket.SOCK_DGRAM) as probe:
        probe.connect((remote, 9))
        return str(probe.getsockname()[0])


def bytes_sent(interface: str) -> int:
    return int(psutil.net_io_counters(pernic=True, nowrap=False)[interface].bytes_sent)


def active_rdma_ports(system: Path = Path("/sys/class/infiniband")) -> list[str]:
    """Returns the RDMA ports that are active, each as `device:port`."""
    states = sorted(system.glob("*/ports/*/state"))
    return [f"{s.parents[2].name}:{s.parent.name}" for s in states if "ACTIVE" in read_or_empty(s)]


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=4096)


def _set_tcp_options(connection: socket.socket) -> socket.socket:
    """Turns Nagle's algorithm off and keepalive on, and returns the connection."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # So that an idle wait ends within about two minutes of the other host's vanishing.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 9)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def dial(address: str, port: int, token: bytes, number: int, timeout: float) -> socket.socket:
    """Connects to a `next_caller`, and sends it the token and the caller's `number`."""
    connection = _set_tcp_options(socket.create_connection((address, port), timeout))
    connection.sendall(token + _NUMBER.pack(number))
    return connection


def next_caller(
    listener: socket.socket, token: bytes, deadline: float
) -> tuple[int, socket.socket]:
    """Accepts the next connection that sends the token, and returns its number and socket.

    Other connections are dropped. Raises TimeoutError at `deadline` on the monotonic clock.
    """
    length = len(token) + _NUMBER.size
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        connection, _ = listener.accept()
        connection.settimeout(_HANDSHAKE_SECONDS)
        handshake = b""
        with contextlib.suppress(OSError):
            while len(handshake) < length and (part := connection.recv(length - len(handshake))):
                handshake += part
        if len(handshake) == length and secrets.compare_digest(handshake[: len(token)], token):
            return _NUMBER.unpack(handshake[len(token) :])[0], _set_tcp_options(connection)
        connection.close()
    raise TimeoutError("timed out")
