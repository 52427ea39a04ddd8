"""Refusing a run that would not fit in memory."""

import torch

from gradwire.errors import UsageError
from gradwire.launch.pool import LaunchConfig
from gradwire.launch.topology import Topology
from gradwire.system.cgroup import free_memory
from gradwire.units import counted, format_size

# What a process holds once it has imported torch, less what it shares with others.
_PROCESS_BYTES = 150 * 10**6


def check_memory(
    launch: LaunchConfig, topology: Topology | None, pools: int, size: int, each: int
) -> None:
    """Each rank needs `each` bytes over all `pools`, for tensors of `size`.

    This machine is checked before any rank starts, with no `topology`. Other machines, and what
    is free on a GPU, can be checked only once ranks are there.
    """
    gpus, local = launch.device == "cuda", launch.launcher == "local"
    in_memory = size if gpus else each  # Gloo stages a GPU's tensors
    checks: list[tuple[str, int, int]] = []
    if local and topology is None:
        needed = launch.ranks * (pools * _PROCESS_BYTES + in_memory)
        checks.append(("memory", needed, free_memory()))
        for gpu in range(launch.ranks if gpus else 0):
            checks.append((f"GPU {gpu}", each, torch.cuda.get_device_properties(gpu).total_memory))
    for host in topology.hosts if topology and not local else ():
        checks.append((f"{host[0].host_name}'s memory", len(host) * in_memory, host[0].free_memory))
    for facts in topology.ranks if topology and gpus else ():
        checks.append((f"rank {facts.rank}'s GPU", each, facts.gpu_free_memory or 0))
    for where, needed, room in checks:
        if needed > room:
            raise UsageError(
                f"{format_size(size)} on {counted(launch.ranks, 'rank')} needs about "
                f"{format_size(needed)} of {where}, which has room for {format_size(room)}; "
                "use a smaller size or --dtype, fewer --ranks, or one --backend"
            )
