"""Connecting to a Ray cluster, or to an embedded Ray.

Run as a program, this is that Ray's head, or `ray start`.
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
from gradwire.launch.local.supervisor import Job, python_module
from gradwire.launch.local.supervisor_client import SupervisorClient
from gradwire.launch.pool import START_SECONDS, LaunchConfig
from gradwire.launch.ray.settings import ray_settings
from gradwire.system.cgroup import free_memory
from gradwire.system.imports import describe_load_failure, missing

_SMALLEST_STORE = 100 * 2**20
# For a Ray of our own. By default it frees objects by the hundred, and until it is warm that way
# each message pays for fresh pages.
OWN_RAY = {"RAY_AUTH_MODE": "token", "RAY_free_objects_batch_size": "1"}


def room_for_objects() -> int:
    """What a Ray of our own can hold in memory. Past /dev/shm it would go through the disk."""
    shared = shutil.disk_usage("/dev/shm").free if sys.platform == "linux" else 2 * 10**9
    return int(min(0.3 * free_memory(), 0.9 * shared))


def store_bytes(nodes: int = 1) -> int:
    """Pages are taken only as objects need them."""
    return max(_SMALLEST_STORE, room_for_objects() // nodes)


def keep_ray_quiet() -> None:
    """In a process that starts a head.

    Even with the dashboard and usage reports off, Ray's API server asks the cloud's metadata
    address where it runs. No setting stops that, and actors do not need the server.
    """
    from ray._private.node import Node

    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _head(folder: Path, cpus: int) -> None:
    import ray

    ray.init(
        "local",
        num_cpus=cpus,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=store_bytes(),
        _temp_dir=str(folder),
    )
    (folder / "draft").write_text(str(ray.get_runtime_context().gcs_address))
    (folder / "draft").rename(folder / "address")
    while True:  # until the supervisor ends it
        signal.pause()


@contextlib.contextmanager
def _embedded(launch: LaunchConfig) -> Iterator[str]:
    """Under a supervisor, since some of Ray's processes outlive a driver that is killed."""
    settings = {
        **OWN_RAY,
        "RAY_AUTH_TOKEN": os.getenv("RAY_AUTH_TOKEN") or secrets.token_hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    }
    with ray_settings(settings), contextlib.closing(SupervisorClient(os.environ)) as kept:
        cpus = launch.ranks * (launch.threads or 1)
        head = [*python_module(__name__), str(kept.folder), str(cpus)]
        kept.start(Job(commands=[head], verbose=launch.verbose))
        deadline = time.monotonic() + max(START_SECONDS, launch.timeout)
        while not (kept.folder / "address").exists():
            kept.await_exits({0}, 0.1)
            if kept.statuses or kept.gone or time.monotonic() > deadline:
                raise UnavailableError(f"Ray did not start{kept.last_words(0)}")
        yield (kept.folder / "address").read_text()


def _check_reachable(address: str, timeout: float) -> None:
    """Ray would go on trying for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), min(timeout, 10)).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UnavailableError(
            f"no Ray answers at {address} ({error}); give its head's HOST:PORT, or auto"
        ) from None


def _import_ray() -> ModuleType:
    """Raises UnavailableError for a missing or broken Ray, so that other backends can still run."""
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
        yield  # the user's own, and theirs to shut down
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_settings({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address is None:
            address = stack.enter_context(_embedded(launch))
        elif address != "auto":
            _check_reachable(address, launch.timeout)
        stack.callback(ray.shutdown)
        level = logging.INFO if launch.verbose else logging.ERROR
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, log_to_driver=launch.verbose, logging_level=level)
        except Exception as error:  # Ray has no class for these
            reason = (str(error) or repr(error)).splitlines()[0]
            raise UnavailableError(
                f"cannot join Ray at {address} ({reason}); check it with `ray status`"
            ) from None
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's own would just exit
            signal.signal(signal.SIGTERM, on_sigterm)
        yield


if __name__ == "__main__":
    keep_ray_quiet()
    if sys.argv[1] == "start":
        from ray.scripts.scripts import main

        main()
    else:
        _head(Path(sys.argv[1]), int(sys.argv[2]))
