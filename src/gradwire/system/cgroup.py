"""Reads the CPU and memory limits of this process's control group, in cgroup v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from gradwire.system.files import read_or_empty

_ROOT = Path("/")


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """Yields the folders of this process's group and its ancestors, whose limits apply too.

    A container often sees its own group mounted as the top, so some of them may not exist.
    """
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = PurePosixPath(group.lstrip("/"))
        yield from (mount / part for part in (own, *own.parents))


def cpu_quota(root: Path = _ROOT) -> float | None:
    """Returns how many cores' worth of time this process may use, or None without a limit."""
    quotas = []
    for folder in _folders("cpu", root):
        quota, _, period = read_or_empty(folder / "cpu.max").partition(" ")
        if not quota:
            quota = read_or_empty(folder / "cpu.cfs_quota_us")
            period = read_or_empty(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def free_memory(root: Path = _ROOT) -> int:
    """Returns how many bytes can be allocated without swapping or reaching the group's limit."""
    free = [int(psutil.virtual_memory().available)]
    for folder in _folders("memory", root):
        limit = read_or_empty(folder / "memory.max")
        limit = limit or read_or_empty(folder / "memory.limit_in_bytes")
        used = read_or_empty(folder / "memory.current")
        used = used or read_or_empty(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = dict(line.split() for line in read_or_empty(folder / "memory.stat").splitlines())
            # Cached files count as used, but are dropped on demand.
            cached = sum(
                int(stat.get(f"total_{key}", stat.get(key, 0)))
                for key in ("inactive_file", "active_file")
            )
            free.append(max(0, int(limit) - int(used) + cached))
    return min(free)
