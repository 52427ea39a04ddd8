"""Tests how an external launcher is recognised from its environment variables."""

import os
import subprocess
import sys

import pytest
from warm import REAL

from gradwire.errors import UsageError
from gradwire.launch.external.detect import World, detect, expand_nodes

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = SBATCH | {
    "SLURM_PROCID": "3",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "n[08-11]",
    "PMI_RANK": "3",
    "PMI_SIZE": "8",
}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": "2", "SIZE": "6", "LOCAL_SIZE": "3"}.items()
}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "16", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}


def test_slurm_node_lists():
    assert expand_nodes("a,b-x[08-10,12],c") == ["a", "b-x08", "b-x09", "b-x10", "b-x12", "c"]
    assert expand_nodes("r[1-2]n[9-10].ib") == ["r1n9.ib", "r1n10.ib", "r2n9.ib", "r2n10.ib"]


def test_the_innermost_launcher_wins():
    assert detect(SRUN) == World("srun", 3, 8, ("n08", 20679), one_node=False)
    assert detect(SRUN | HYDRA) == World("mpirun", 1, 4, None, one_node=True)
    assert detect(SRUN | OPEN_MPI) == World("mpirun", 2, 6, None, one_node=False)
    assert detect(SRUN | HYDRA | TORCHRUN) == World("torchrun", 5, 16, ("head", 29500), False)


FLUX = {"FLUX_TASK_RANK": "3", "FLUX_JOB_SIZE": "8", "FLUX_JOB_NNODES": "2"}
PALS = {"PALS_RANKID": "3", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "2"}
MVAPICH = {
    f"MV2_COMM_WORLD_{k}": v for k, v in {"RANK": "3", "SIZE": "8", "LOCAL_SIZE": "4"}.items()
}


@pytest.mark.parametrize(
    ("launcher", "variables", "on_one_node"),
    [
        ("flux", FLUX, {"FLUX_JOB_NNODES": "1"}),
        ("pals", PALS | {"PMI_SIZE": "8"}, {"PALS_LOCAL_SIZE": "8"}),
        ("pals", PALS | {"WORLD_SIZE": "8"}, {"PALS_LOCAL_SIZE": "8"}),
        ("mpirun_rsh", MVAPICH, {"MV2_COMM_WORLD_LOCAL_SIZE": "8"}),
    ],
)
def test_flux_pals_and_mpirun_rsh(launcher, variables, on_one_node):
    assert detect(SBATCH | variables) == World(launcher, 3, 8, None, one_node=False)
    assert detect(variables | on_one_node).one_node
    assert detect(variables | {"MASTER_ADDR": "head", "MASTER_PORT": "12"}).master == ("head", 12)
    assert detect(variables | TORCHRUN).launcher == "torchrun"
    assert detect(variables | HYDRA).launcher == "mpirun"


def test_pals_without_a_size_is_refused_and_srun_on_a_cray_is_not_pals():
    with pytest.raises(UsageError, match="set WORLD_SIZE"):
        detect(PALS)
    assert detect(SRUN | PALS).launcher == "srun"
    assert detect(SRUN | PALS | {"SLURM_STEP_NUM_TASKS": "1"}) is None


def test_a_lone_task_of_flux_or_pals_is_local():
    assert detect({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "1"}) is None
    assert detect({"PALS_RANKID": "0", "PMI_SIZE": "1"}) is None


def test_a_shell_inside_a_job_is_local():
    assert detect({}) is None
    assert detect(SBATCH) is None
    assert detect(SRUN | {"SLURM_STEP_NUM_TASKS": "1"}) is None


def test_master_addr_and_port_override_slurms_node_list():
    assert detect(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}).master == ("head", 1234)


@pytest.mark.parametrize(
    "broken", [{"RANK": "x"}, {"RANK": "16"}, {"MASTER_PORT": ""}, {"MASTER_PORT": "70000"}]
)
def test_broken_variables_are_named(broken):
    with pytest.raises(UsageError, match=next(iter(broken))):
        detect(TORCHRUN | broken)


def test_a_containers_copy_of_slurms_numbers_is_not_torchrun():
    copy = TORCHRUN | {"RANK": "3", "WORLD_SIZE": "8"}
    assert detect(SRUN | copy).launcher == "srun"
    assert detect(SRUN | copy | HYDRA).launcher == "mpirun"
    assert detect(SRUN | copy | {"TORCHELASTIC_RUN_ID": "none"}).launcher == "torchrun"


def test_the_shell_of_srun_pty_is_local_and_a_step_started_from_it_is_not():
    code = "import os; from gradwire.launch.external.detect import detect\n"
    code += "print(bool(detect(os.environ)))"
    shell, env = [sys.executable, "-c", code], os.environ | SRUN | {"SLURM_PTY_PORT": "1"}
    options = {"env": env, "stdout": subprocess.PIPE, "text": True, "timeout": 60}
    ours, theirs = os.openpty()
    try:
        terminal = ["setsid", "--ctty", "--wait", REAL / "python", *shell[1:]]
        assert subprocess.run(terminal, stdin=theirs, **options).stdout == "False\n"
    finally:
        os.close(ours)
        os.close(theirs)
    assert subprocess.run(shell, start_new_session=True, **options).stdout == "True\n"
