"""Connects this process to a Ray cluster, or to an embedded Ray that it starts.

Run as a program, it is the head of that embedded Ray, or a wrapper around `ray start`.
"""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from gradwire.errors import UnavailableError, UsageError
from gradwire.launch.config import START_SECONDS, LaunchConfig
from gradwire.launch.local.supervisor import Job, module_command
from gradwire.launch.local.supervisor_client import SupervisorClient
from gradwire.launch.ray.settings import ray_settings
from gradwire.system.cgroup import free_memory
from gradwire.system.imports import describe_load_failure, missing

_SMALLEST_STORE = 100 * 2**20
# The settings of a Ray that Gradwire starts. By default Ray frees objects in batches of a hundred,
# so each message would pay for fresh pages until the first batch had been freed.
OWN_RAY_SETTINGS = {"RAY_AUTH_MODE": "token", "RAY_free_objects_batch_size": "1"}


def room_for_objects() -> int:
    """Returns how many bytes of objects a Ray that Gradwire starts can hold in memory.

    Objects that do not fit in /dev/shm would go through the disk.
    """
    shared = shutil.disk_usage("/dev/shm").free if sys.platform == "linux" else 2 * 10**9
    return int(min(0.3 * free_memory(), 0.9 * shared))


def object_store_bytes(nodes: int = 1) -> int:
    """Returns the size of the object store for each of `nodes` nodes on this machine.

    A large store costs nothing, since pages are taken only as objects need them.
    """
    return max(_SMALLEST_STORE, room_for_objects() // nodes)


def disable_api_server() -> None:
    """Keeps Ray from starting its API server. Call it in a process that starts a head.

    Even with the dashboard and usage reports off, that server asks the cloud's metadata address
    where it runs. No setting stops that, and actors do not need the server.
    """
    from ray._private.node import Node

    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _run_head(folder: Path, cpus: int) -> None:
    """Starts an embedded Ray, writes its address into `folder`, and waits to be ended."""
    import ray

    ray.init(
        "local",
        num_cpus=cpus,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=object_store_bytes(),
        _temp_dir=str(folder),
    )
    (folder / "draft").write_text(str(ray.get_runtime_context().gcs_address))
    (folder / "draft").rename(folder / "address")
    while True:  # until the supervisor ends it
        signal.pause()


@contextlib.contextmanager
def _embedded_ray(launch: LaunchConfig) -> Iterator[str]:
    """Starts a private Ray on this machine, and yields its address.

    It runs under a supervisor, since some of Ray's processes outlive a driver that is killed.
    """
    settings = {
        **OWN_RAY_SETTINGS,
        "RAY_AUTH_TOKEN": os.getenv("RAY_AUTH_TOKEN") or secrets.token_hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    }
    with ray_settings(settings), contextlib.closing(SupervisorClient(os.environ)) as supervisor:
        cpus = launch.ranks * (launch.threads or 1)
        head = [*module_command(__name__), str(supervisor.folder), str(cpus)]
        supervisor.start(Job(commands=[head], verbose=launch.verbose))
        deadline = time.monotonic() + max(START_SECONDS, launch.timeout)
        while not (supervisor.folder / "address").exists():
            supervisor.await_exits({0}, 0.1)
            if supervisor.statuses or supervisor.closed or time.monotonic() > deadline:
                raise UnavailableError(f"Ray did not start{supervisor.describe_output(0)}")
        yield (supervisor.folder / "address").read_text()


def _check_reachable(address: str, timeout: float) -> None:
    """Raises an error if nothing listens at `address`, where Ray would retry for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), min(timeout, 10)).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UnavailableError(
            f"no Ray answers at {address} ({error}); give its head's HOST:PORT, or auto"
        ) from None


def _import_ray() -> ModuleType:
    """Imports Ray, raising UnavailableError if it fails, so that other backends can still run."""
    if reason := missing("ray", "Ray", "ray"):
        raise UnavailableError(reason)
    try:
        import ray
    except Exception as error:
        raise UnavailableError(describe_load_failure(error)) from None
    return ray


@contextlib.contextmanager
def ray_session(launch: LaunchConfig) -> Iterator[None]:
    """Connects this process to Ray, and leaves its environment as it was afterwards."""
    address = launch.ray_address
    ray = _import_ray()
    if ray.is_initialized():
        if address is None:
            raise UsageError("this process is already on a Ray; use ray_address='auto' to share it")
        yield  # the user started this session, and will shut it down
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_settings({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address is None:
            address = stack.enter_context(_embedded_ray(launch))
        elif address != "auto":
            _check_reachable(address, launch.timeout)
        stack.callback(ray.shutdown)
        level = logging.INFO if launch.verbose else logging.ERROR
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, log_to_driver=launch.verbose, logging_level=level)
        except Exception as error:  # Ray has no exception class for failures to connect
            reason = (str(error) or repr(error)).splitlines()[0]
            raise UnavailableError(
                f"cannot join Ray at {address} ({reason}); check it with `ray status`"
            ) from None
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's handler would just exit
            signal.signal(signal.SIGTERM, on_sigterm)
        yield


if __name__ == "__main__":
    disable_api_server()
    if sys.argv[1] == "start":
        from ray.scripts.scripts import main

        main()
    else:
        _run_head(Path(sys.argv[1]), int(sys.argv[2]))
