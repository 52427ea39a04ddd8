"""Refuses a run that would not fit in memory."""

import torch

from gradwire.errors import UsageError
from gradwire.launch.config import LaunchConfig
from gradwire.launch.topology import Topology
from gradwire.system.cgroup import free_memory
from gradwire.units import counted, format_size

# What a process holds once it has imported torch, less what it shares with others.
_PROCESS_BYTES = 150 * 10**6


def check_memory(
    launch: LaunchConfig, topology: Topology | None, pools: int, size: int, each: int
) -> None:
    """Raises a UsageError if a host or a GPU has too little memory for the run.

    Each rank needs `each` bytes in all of its `pools` together, for tensors of `size` bytes.

    This machine is checked before any rank starts, with no `topology`. Other machines, and the free
    memory of a GPU, can be checked only once ranks run there.
    """
    gpus, local = launch.device == "cuda", launch.launcher == "local"
    host_bytes = size if gpus else each  # Gloo copies a GPU's tensors to host memory
    checks: list[tuple[str, int, int]] = []
    if local and topology is None:
        needed = launch.ranks * (pools * _PROCESS_BYTES + host_bytes)
        checks.append(("memory", needed, free_memory()))
        for gpu in range(launch.ranks if gpus else 0):
            checks.append((f"GPU {gpu}", each, torch.cuda.get_device_properties(gpu).total_memory))
    for host in topology.hosts if topology and not local else ():
        checks.append(
            (f"{host[0].host_name}'s memory", len(host) * host_bytes, host[0].free_memory)
        )
    for facts in topology.ranks if topology and gpus else ():
        checks.append((f"rank {facts.rank}'s GPU", each, facts.gpu_free_memory or 0))
    for where, needed, room in checks:
        if needed > room:
            raise UsageError(
                f"{format_size(size)} on {counted(launch.ranks, 'rank')} needs about "
                f"{format_size(needed)} of {where}, which has room for {format_size(room)}; "
                "use a smaller size or --dtype, fewer --ranks, or one --backend"
            )
