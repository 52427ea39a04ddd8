import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest
import system_packages
from hypothesis import HealthCheck, settings
from warm import REAL, warm_programs

from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.fork_server import FOR_TRAINING, fork_server
from gradwire.launch.local.mpiexec import find_mpiexec
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.ray.pool import RayPool
from gradwire.launch.ray.session import ray_session

# Ranks import the test modules in order to run the functions in them.
KINDS = ("unit", "distributed", "e2e")
_folders = [str(Path(__file__).parent / kind) for kind in ("", *KINDS)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_folders, os.environ.get("PYTHONPATH")]))

# `make setup` fetches the programs that the machine lacks into build/system.
os.environ["PATH"] = system_packages.search_path()

# Hundreds of processes start, and each would compile our source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Page faults are slow on a virtual machine. With this, malloc asks for huge pages.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

# A shell's background job ignores Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    if not os.environ.get("COLD") and not hasattr(config, "workerinput"):  # one for all workers
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ["WARM_PROGRAMS"] = str(stack.enter_context(warm_programs()))


def pytest_itemcollected(item):
    """Marks each test with the name of its folder."""
    if item.path.parent.name in KINDS:
        item.add_marker(item.path.parent.name)


def pytest_collection():
    """Only now, so that xdist's workers are on the real Python."""
    sys.executable = f"{os.environ.get('WARM_PROGRAMS', REAL)}/python"


@pytest.fixture
def cold(monkeypatch):
    """Ranks start on the real Python."""
    monkeypatch.setattr(sys, "executable", str(REAL / "python"))


@pytest.fixture(scope="session")
def warm_fork_server():
    with (
        fork_server([*FOR_TRAINING, "pytest"]) as address,
        # It would start afresh whenever it had no pool.
        LocalPool(LaunchConfig(ranks=1, timeout=60, fork_server=address)),
    ):
        yield address


@pytest.fixture(scope="module")
def pools(warm_fork_server):
    """Gives a pool of the wanted kind, started once, or again if a failed test ended it."""
    started = {}

    def pool(ranks, mpi=False, device="cpu", emulated=()):
        key = ranks, mpi, device, emulated
        if key not in started or started[key].ended:
            launch = LaunchConfig(
                ranks=ranks,
                timeout=60,
                device=device,
                emulated=emulated,
                fork_server=warm_fork_server if device == "cpu" else None,
            )
            started[key] = LocalPool(launch, find_mpiexec() if mpi else None, open_network=True)
        return started[key]

    yield pool
    for each in started.values():
        each.close()


@pytest.fixture(scope="module")
def ray_pools():
    """The same for Ray actors, on one embedded Ray."""
    started = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_session(LaunchConfig(ranks=16, timeout=60)))

        def pool(ranks):
            if ranks not in started or not started[ranks]._actors:
                started[ranks] = stack.enter_context(RayPool(LaunchConfig(ranks=ranks, timeout=60)))
            return started[ranks]

        yield pool
