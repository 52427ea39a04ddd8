"""Finds the launcher that started this process, if any, and reads what it says of the job."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gradwire.errors import UsageError


@dataclass(frozen=True)
class World:
    """Holds what an external launcher's environment variables say about this rank and its job."""

    launcher: str
    rank: int
    size: int
    # The address and port of the rendezvous, if the launcher or the user names one.
    master: tuple[str, int] | None
    # Whether the launcher says that all ranks are on one node.
    one_node: bool


def expand_nodes(nodes: str) -> list[str]:
    """Returns the host names in a Slurm node list such as `a,b-x[08-10,12]`.

    A range keeps its leading zeros.
    """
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


def _read_number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "")
    if not re.fullmatch("[0-9]{1,10}", text):
        raise UsageError(f"{name} is {text!r}, where a launcher sets a number; set or unset it")
    return int(text)


def _read_port(environment: Mapping[str, str]) -> int:
    if not 0 < (port := _read_number(environment, "MASTER_PORT")) < 65536:
        raise UsageError(f"MASTER_PORT is {port}; use 1 to 65535")
    return port


def _read_world(
    environment: Mapping[str, str], launcher: str, rank: str, size: str, local_size: str
) -> World:
    """Reads a job from the environment variables named by `rank`, `size` and `local_size`."""
    master = None
    if "MASTER_ADDR" in environment and "MASTER_PORT" in environment:
        master = environment["MASTER_ADDR"], _read_port(environment)
    one_node = environment.get(local_size) == environment.get(size)
    world = World(
        launcher, _read_number(environment, rank), _read_number(environment, size), master, one_node
    )
    if world.rank >= world.size:
        raise UsageError(f"{rank} is {world.rank}, but {size} is {world.size}; correct one of them")
    return world


def _slurm_world(environment: Mapping[str, str]) -> World:
    """Reads the variables of srun. The rendezvous is on the step's first node by default."""
    world = _read_world(environment, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "")
    try:
        first, *others = expand_nodes(environment.get("SLURM_STEP_NODELIST", ""))
    except ValueError:
        raise UsageError("SLURM_STEP_NODELIST is not a list of nodes; start under srun") from None
    job, step = (_read_number(environment, name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    # This port lies below the kernel's ephemeral ports, and differs between concurrent steps.
    port = 20000 + (job * 97 + step) % 12000
    if "MASTER_PORT" in environment:
        port = _read_port(environment)
    master = environment.get("MASTER_ADDR", first), port
    return World("srun", world.rank, world.size, master, not others)


def _flux_world(environment: Mapping[str, str]) -> World:
    """Reads the variables of flux-environment(7). Flux unsets them for a batch script or shell."""
    world = _read_world(environment, "flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "")
    return replace(world, one_node=environment.get("FLUX_JOB_NNODES") == "1")


def _pals_world(environment: Mapping[str, str]) -> World:
    """Reads the variables of HPE Cray's mpiexec, which sets PMI_SIZE only with some kinds of PMI.

    PALS_LOCAL_SIZE counts one node's ranks, so it cannot stand in for the size of the job.
    """
    size = next((name for name in ("PMI_SIZE", "WORLD_SIZE") if name in environment), None)
    if size is None:
        raise UsageError(
            "the mpiexec of PALS started this process (PALS_RANKID is set), but does not say how "
            "many ranks there are; set WORLD_SIZE to the number given to mpiexec -n"
        )
    return _read_world(environment, "pals", "PALS_RANKID", size, "PALS_LOCAL_SIZE")


def _site_launcher_world(environment: Mapping[str, str]) -> World | None:
    """Returns the job of mpirun_rsh, Flux or PALS, if one of those started this process."""
    if "MV2_COMM_WORLD_RANK" in environment:
        names = (f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        return _read_world(environment, "mpirun_rsh", *names)
    if "FLUX_TASK_RANK" in environment:
        return _flux_world(environment)
    # On a Cray, srun sets the variables of PALS too.
    if "PALS_RANKID" in environment and "SLURM_STEP_NUM_TASKS" not in environment:
        return _pals_world(environment)
    return None


def _is_torchrun(environment: Mapping[str, str]) -> bool:
    """Returns whether torchrun's variables are set, and are not just copies of Slurm's.

    Enroot's hook for containers copies Slurm's numbers into torchrun's variables.
    """
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        return False
    slurm_values = environment.get("SLURM_PROCID"), environment.get("SLURM_STEP_NUM_TASKS")
    copied = (environment["RANK"], environment["WORLD_SIZE"]) == slurm_values
    return "TORCHELASTIC_RUN_ID" in environment or not copied


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def detect(environment: Mapping[str, str]) -> World | None:
    """Returns the job of the launcher that started this process, or None for a local run.

    The innermost launcher counts: srun can start mpirun's helpers, and either can start torchrun.
    """
    if _is_torchrun(environment):
        return _read_world(environment, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if "OMPI_COMM_WORLD_SIZE" in environment:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        return _read_world(environment, "mpirun", *names)
    if "MPI_LOCALNRANKS" in environment:  # only MPICH sets it; srun can set PMI_RANK too
        return _read_world(environment, "mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if world := _site_launcher_world(environment):
        # As with srun, a lone task is how one gets a node on which to make a local run.
        return world if world.size > 1 else None
    # `srun --pty` gives one task a shell. A step started from it has the variable, but no terminal.
    if "SLURM_PTY_PORT" in environment and _has_terminal():
        return None
    # A batch script has no step, and a step of one task is most often a shell.
    if environment.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return _slurm_world(environment)
    return None
