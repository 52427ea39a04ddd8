"""Finds the launcher that started this process, if any, and reads what it says of the job."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gradwire.errors import UsageError


@dataclass(frozen=True)
class World:
    launcher: str
    rank: int
    size: int
    # The rendezvous, where the launcher or the user names one.
    master: tuple[str, int] | None
    # Whether the launcher says that all ranks are on one node.
    one_node: bool


def expand_nodes(nodes: str) -> list[str]:
    """Slurm's `a,b-x[08-10,12]`. A range keeps its leading zeros."""
    names = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        match = re.search(r"\[([^\]]*)\]", entry)
        if match is None:
            names.append(entry)
            continue
        for span in match[1].split(","):
            low, _, high = span.partition("-")
            for number in range(int(low), int(high or low) + 1):
                name = f"{entry[: match.start()]}{number:0{len(low)}}{entry[match.end() :]}"
                names += expand_nodes(name)
    return names


def _number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "")
    if not re.fullmatch("[0-9]{1,10}", text):
        raise UsageError(f"{name} is {text!r}, where a launcher sets a number; set or unset it")
    return int(text)


def _port(environment: Mapping[str, str]) -> int:
    if not 0 < (port := _number(environment, "MASTER_PORT")) < 65536:
        raise UsageError(f"MASTER_PORT is {port}; use 1 to 65535")
    return port


def _world(
    environment: Mapping[str, str], launcher: str, rank: str, size: str, local_size: str
) -> World:
    master = None
    if "MASTER_ADDR" in environment and "MASTER_PORT" in environment:
        master = environment["MASTER_ADDR"], _port(environment)
    one_node = environment.get(local_size) == environment.get(size)
    world = World(
        launcher, _number(environment, rank), _number(environment, size), master, one_node
    )
    if world.rank >= world.size:
        raise UsageError(f"{rank} is {world.rank}, but {size} is {world.size}; correct one of them")
    return world


def _slurm(environment: Mapping[str, str]) -> World:
    world = _world(environment, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "")
    try:
        first, *others = expand_nodes(environment.get("SLURM_STEP_NODELIST", ""))
    except ValueError:
        raise UsageError("SLURM_STEP_NODELIST is not a list of nodes; start under srun") from None
    job, step = (_number(environment, name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    # Below the ports that the kernel hands out, and different for steps that run at once.
    port = 20000 + (job * 97 + step) % 12000
    if "MASTER_PORT" in environment:
        port = _port(environment)
    master = environment.get("MASTER_ADDR", first), port
    return World("srun", world.rank, world.size, master, not others)


def _flux(environment: Mapping[str, str]) -> World:
    """Reads the variables of flux-environment(7). Flux unsets them for a batch script or shell."""
    world = _world(environment, "flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "")
    return replace(world, one_node=environment.get("FLUX_JOB_NNODES") == "1")


def _pals(environment: Mapping[str, str]) -> World:
    """Reads the variables of HPE Cray's mpiexec, which sets PMI_SIZE only with some kinds of PMI.

    PALS_LOCAL_SIZE counts one node's ranks, so it cannot stand in for the size of the job.
    """
    size = next((name for name in ("PMI_SIZE", "WORLD_SIZE") if name in environment), None)
    if size is None:
        raise UsageError(
            "the mpiexec of PALS started this process (PALS_RANKID is set), but does not say how "
            "many ranks there are; set WORLD_SIZE to the number given to mpiexec -n"
        )
    return _world(environment, "pals", "PALS_RANKID", size, "PALS_LOCAL_SIZE")


def _site_launcher(environment: Mapping[str, str]) -> World | None:
    """Returns the job of mpirun_rsh, Flux or PALS, if one of those started this process."""
    if "MV2_COMM_WORLD_RANK" in environment:
        names = (f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        return _world(environment, "mpirun_rsh", *names)
    if "FLUX_TASK_RANK" in environment:
        return _flux(environment)
    # On a Cray, srun sets the variables of PALS too.
    if "PALS_RANKID" in environment and "SLURM_STEP_NUM_TASKS" not in environment:
        return _pals(environment)
    return None


def _is_torchrun(environment: Mapping[str, str]) -> bool:
    """Enroot's hook for containers copies Slurm's numbers into torchrun's variables."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        return False
    slurms = environment.get("SLURM_PROCID"), environment.get("SLURM_STEP_NUM_TASKS")
    copied = (environment["RANK"], environment["WORLD_SIZE"]) == slurms
    return "TORCHELASTIC_RUN_ID" in environment or not copied


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def detect(environment: Mapping[str, str]) -> World | None:
    """The innermost launcher: srun can start mpirun's helpers, and either can start torchrun."""
    if _is_torchrun(environment):
        return _world(environment, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if "OMPI_COMM_WORLD_SIZE" in environment:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        return _world(environment, "mpirun", *names)
    if "MPI_LOCALNRANKS" in environment:  # Hydra's own; srun can set PMI_RANK too
        return _world(environment, "mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if world := _site_launcher(environment):
        # As with srun, a lone task is how one gets a node on which to make a local run.
        return world if world.size > 1 else None
    # `srun --pty` gives one task a shell. A step started from it has the variable, but no terminal.
    if "SLURM_PTY_PORT" in environment and _has_terminal():
        return None
    # A batch script has no step, and a step of one task is most often a shell.
    if environment.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return _slurm(environment)
    return None
