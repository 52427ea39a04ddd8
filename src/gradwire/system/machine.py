"""Collects the facts about a machine that a result records, never its environment variables."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from gradwire.system.cgroup import cpu_quota
from gradwire.system.cores import numa_nodes, usable_cores
from gradwire.system.files import read_or_empty


def _processor() -> str:
    for line in read_or_empty(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def versions() -> dict[str, str]:
    """Returns the versions of Python and of the main packages, without importing them."""
    installed = {"python": platform.python_version()}
    for package in ("gradwire", "torch", "numpy", "mpi4py"):
        for distribution in metadata.distributions(name=package):
            installed.setdefault(package, distribution.version)
    return installed


def describe_machine() -> dict[str, Any]:
    cores = usable_cores()
    return {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": _processor(),
        "cores": len(cores),
        "numa_nodes": len(numa_nodes(cores)),
        "cpu_quota": cpu_quota(),
        "memory_bytes": psutil.virtual_memory().total,
        "versions": versions(),
    }
