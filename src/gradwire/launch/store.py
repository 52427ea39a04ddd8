"""Hosts a TCPStore and connects to one, for ranks that may be on several hosts."""

import socket
import time
from datetime import timedelta

from torch.distributed import Store, TCPStore

from gradwire.errors import WaitTimeoutError
from gradwire.system import network


def serve_store(listener: socket.socket, timeout: float) -> Store:
    """Starts the server of a TCPStore on `listener`, and takes that socket over.

    A TCPStore that opens its own socket listens on every interface.
    """
    address, port = listener.getsockname()[:2]
    host = {"0.0.0.0": network.LOOPBACK, "::": "::1"}.get(address, address)
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(names: list[str], port: int, timeout: float) -> tuple[Store, str]:
    """Connects to a TCPStore, trying each address of the host `names` until the timeout.

    Returns the store, and the first address that answered.
    """
    deadline, problem = time.monotonic() + timeout, "the name does not resolve"
    while time.monotonic() < deadline:
        for address in (address for name in names for address in network.resolve(name)):
            try:
                socket.create_connection((address, port), min(timeout, 3)).close()
            except OSError as error:
                problem = error.strerror or str(error)
            else:
                return TCPStore(address, port, timeout=timedelta(seconds=timeout)), address
        time.sleep(0.2)
    raise WaitTimeoutError(
        f"waited {timeout:g} s for rank 0 at {names[0]}:{port} ({problem}); "
        "after this timeout, check that it was started, or set MASTER_ADDR and MASTER_PORT to "
        "where it can be reached"
    )
