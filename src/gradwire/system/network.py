"""This host's interfaces, and TCP connections that only a run's own ranks can make."""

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
from gradwire.system.cgroup import read

LOOPBACK = "127.0.0.1"

_NUMBER = struct.Struct("!Q")
_GREETING_SECONDS = 2.0


def named_interfaces() -> tuple[str, ...]:
    """Those that the user chose for Gloo."""
    return tuple(filter(None, os.getenv("GLOO_SOCKET_IFNAME", "").split(",")))


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # a result may hold any text
        return False


def addresses() -> dict[str, str]:
    """The interface of each of this host's addresses, IPv4 first. None is link-local."""
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and "%" not in entry.address
    }


def address_of(interface: str) -> str:
    own = addresses()
    for address, name in own.items():
        if name == interface:
            return address
    raise UnavailableError(
        f"GLOO_SOCKET_IFNAME names {interface}, which has no address on {socket.gethostname()}; "
        f"use one of {', '.join(dict.fromkeys(own.values()))}, or unset it"
    )


def resolve(name: str) -> list[str]:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def address_toward(remote: str) -> str:
    """The address that this host would use to reach `remote`. No packet is sent."""
    with socket.socket(_family(remote), socket.SOCK_DGRAM) as probe:
        probe.connect((remote, 9))
        return str(probe.getsockname()[0])


def bytes_sent(interface: str) -> int:
    return int(psutil.net_io_counters(pernic=True, nowrap=False)[interface].bytes_sent)


def active_rdma_ports(system: Path = Path("/sys/class/infiniband")) -> list[str]:
    states = sorted(system.glob("*/ports/*/state"))
    return [f"{s.parents[2].name}:{s.parent.name}" for s in states if "ACTIVE" in read(s)]


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=4096)


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # So that an idle wait ends within about two minutes of the other host's vanishing.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 9)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def dial(address: str, port: int, token: bytes, number: int, timeout: float) -> socket.socket:
    """Connects to a `next_caller`, and tells it who is calling."""
    connection = _tuned(socket.create_connection((address, port), timeout))
    connection.sendall(token + _NUMBER.pack(number))
    return connection


def next_caller(
    listener: socket.socket, token: bytes, deadline: float
) -> tuple[int, socket.socket]:
    """The next connection that brings the token, and its number. Others are dropped."""
    length = len(token) + _NUMBER.size
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        connection, _ = listener.accept()
        connection.settimeout(_GREETING_SECONDS)
        greeting = b""
        with contextlib.suppress(OSError):
            while len(greeting) < length and (part := connection.recv(length - len(greeting))):
                greeting += part
        if len(greeting) == length and secrets.compare_digest(greeting[: len(token)], token):
            return _NUMBER.unpack(greeting[len(token) :])[0], _tuned(connection)
        connection.close()
    raise TimeoutError("timed out")
