"""The CPU and memory limits of this process's control group, in cgroup v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def read(path: Path) -> str:
    """A small system file's text, or nothing where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and all above it, since a parent's limit binds too.

    A container often sees its own group mounted as the top, so some may not exist.
    """
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = PurePosixPath(group.lstrip("/"))
        yield from (mount / part for part in (own, *own.parents))


def cpu_quota(root: Path = _ROOT) -> float | None:
    """How many cores' worth of time this process may use, if that is limited."""
    quotas = []
    for folder in _folders("cpu", root):
        quota, _, period = read(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can be had without swapping or meeting the group's limit."""
    free = [int(psutil.virtual_memory().available)]
    for folder in _folders("memory", root):
        limit = read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")
        used = read(folder / "memory.current") or read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = dict(line.split() for line in read(folder / "memory.stat").splitlines())
            # Cached files count as used, but are dropped on demand.
            cached = sum(
                int(stat.get(f"total_{key}", stat.get(key, 0)))
                for key in ("inactive_file", "active_file")
            )
            free.append(max(0, int(limit) - int(used) + cached))
    return min(free)
