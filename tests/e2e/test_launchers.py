"""Runs the same commands under each launcher, in private networks that have no route out."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from secrets import token_hex

import psutil
import pytest
from support import COLD_GRADWIRE, GRADWIRE, OPEN_MPIEXEC, PRIVATE_NETWORK, eventually, running

from gradwire import load_result
from gradwire.launch.local.emulation import host_address, namespace_path
from gradwire.launch.local.supervisor import Job
from gradwire.launch.local.supervisor_client import SupervisorClient

HEAD, OTHER = host_address(0), host_address(1)
# The backends that run under every launcher.
PORTABLE = {"gradwire", "tcp", "gloo", "grpc"}
SUM = f"{GRADWIRE} allreduce --sizes 1MiB --iters 2 --out out.json"


@pytest.fixture
def on_hosts(tmp_path):
    """Gives a function that runs shell scripts on two emulated hosts.

    Each script is given with its host. The function returns the status and output of each, or of
    the first `wait_for`.
    """

    def run(*scripts, wait_for=None):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        ray = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token_hex(),
        }
        with closing(SupervisorClient(os.environ | ray | {"PATH": path})) as supervisor:
            commands = [
                [
                    *("nsenter", f"--net={namespace_path(supervisor.folder, host)}", "sh", "-c"),
                    f"cd {shlex.quote(str(tmp_path))}; exec >{index}.log 2>&1; {script}",
                ]
                for index, (host, script) in enumerate(scripts)
            ]
            started = supervisor.start(Job(commands=commands, links=[None, None]))
            assert started.network_error is None
            indices = range(wait_for or len(scripts))
            supervisor.await_exits(set(indices), 240)
            logs = [(tmp_path / f"{index}.log").read_text() for index in indices]
            return [(supervisor.statuses.get(index), log) for index, log in enumerate(logs)]

    return run


def _check_run(outcomes, folder, launcher, hosts, backends):
    """Checks that one rank printed and saved a whole result, where `hosts` has each rank's host."""
    assert [status for status, _ in outcomes] == [0] * len(outcomes), outcomes
    assert sum(output.count("All-reduce of") for _, output in outcomes) == 1
    result = load_result(folder / "out.json")
    assert result.complete
    assert result.environment["launcher"] == launcher
    assert [rank["host"] for rank in result.environment["ranks"]] == hosts
    rows = [row for row in result.measurements if row.status == "ok"]
    assert {row.backend for row in rows} == {"limit", *backends}
    assert {(row.ranks, row.hosts) for row in rows} == {(len(hosts), len(set(hosts)))}
    return result


def test_torchrun_with_fewer_ranks_than_it_started(on_hosts, tmp_path):
    torchrun = "torchrun --master-addr 127.0.0.1 --nproc-per-node 3 --no-python"
    outcomes = on_hosts((0, f"{torchrun} {SUM} --ranks 2"))
    _check_run(outcomes, tmp_path, "torchrun", [0, 0], PORTABLE)
    assert "Skipped mpi: ranks started by torchrun cannot run it" in outcomes[0][1]


@pytest.mark.parametrize(
    "mpirun", ["mpirun", f"{OPEN_MPIEXEC} --allow-run-as-root --oversubscribe"]
)
def test_mpirun(on_hosts, tmp_path, mpirun):
    outcomes = on_hosts((0, f"{mpirun} -n 3 {SUM} --ranks 2"))
    result = _check_run(outcomes, tmp_path, "mpirun", [0, 0], {*PORTABLE, "mpi"})
    (path,) = (row.path for row in result.measurements if row.backend == "mpi")
    assert path.startswith("MPICH" if mpirun == "mpirun" else "Open MPI")


def test_bad_input_under_a_launcher_is_reported_once(on_hosts):
    ((status, output),) = on_hosts((0, f"mpirun -n 2 {GRADWIRE} allreduce --model nope"))
    assert status != 0
    assert output.count("there is no model") == 1


def test_an_mpi_that_never_starts_ends_at_the_timeout(on_hosts):
    mpirun = f"mpirun -n 1 {GRADWIRE} doctor --timeout 2 : -n 1 sleep 200"
    ((status, output),) = on_hosts((0, mpirun))
    assert status not in (0, None)
    assert "waited 2 s for MPI to start on every rank" in output


def _srun(rank, size, command):
    """Returns `command` with the variables that srun would set for this rank."""
    variables = f"SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS={size} SLURM_PROCID={rank}"
    return f"{variables} SLURM_STEP_NODELIST='198.18.0.[1-2]' {command}"


def test_srun_with_ranks_placed_round_robin(on_hosts, tmp_path):
    scripts = [(rank % 2, _srun(rank, 4, f"{SUM} --ranks 3 --link 8x10gbit")) for rank in range(4)]
    result = _check_run(on_hosts(*scripts), tmp_path, "srun", [0, 1, 0], PORTABLE)
    (limit,) = (row for row in result.measurements if row.backend == "limit")
    assert limit.seconds.median == pytest.approx(2**20 / (1.5 * 1.25e9))  # a port for each rank


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ("pals", "PALS_RANKID={} PALS_LOCAL_SIZE=1 WORLD_SIZE=2"),
        ("mpirun_rsh", "MV2_COMM_WORLD_RANK={} MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=1"),
    ],
)
def test_the_variables_of_pals_and_mpirun_rsh_make_one_run(on_hosts, tmp_path, launcher, variables):
    command = f"MASTER_ADDR={HEAD} MASTER_PORT=1234 {SUM} --backend gloo"
    outcomes = on_hosts(*[(rank, f"{variables.format(rank)} {command}") for rank in range(2)])
    _check_run(outcomes, tmp_path, launcher, [0, 1], {"gloo"})


def test_flux_ranks_rendezvous_through_mpi(on_hosts, tmp_path):
    # MPICH's launcher supplies the PMI server that Flux has, and the task unsets the variable
    # by which that launcher is detected.
    task = "unset MPI_LOCALNRANKS; FLUX_TASK_RANK=$PMI_RANK FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1"
    outcomes = on_hosts((0, f"mpirun -n 2 sh -c '{task} {SUM} --backend gloo,mpi'"))
    _check_run(outcomes, tmp_path, "flux", [0, 0], {"gloo", "mpi"})


def test_a_launcher_without_a_rendezvous_is_refused(on_hosts, tmp_path):
    task = "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2"
    ((status, output),) = on_hosts((0, f"{task} {SUM}"))
    assert (status, output.count("\n")) == (2, 1), output
    assert "flux started 2 ranks" in output
    assert "set MASTER_ADDR and MASTER_PORT" in output
    assert not (tmp_path / "out.json").exists()


def test_two_node_torchrun_finds_the_interface_that_routes(on_hosts, tmp_path):
    # Both hosts have a container bridge, the first knows itself as localhost, and the second
    # calls its interface something else.
    bridge = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0"
    rename = "ip link set eth0 down; ip link set eth0 name ens5 up"
    torchrun = "torchrun --nnodes 2 --no-python"
    outcomes = on_hosts(
        (0, f"{bridge}; {torchrun} --node-rank 0 --nproc-per-node 2 --master-addr localhost {SUM}"),
        (1, f"{bridge}; {rename}; {torchrun} --node-rank 1 --master-addr {HEAD} {SUM}"),
    )
    result = _check_run(outcomes, tmp_path, "torchrun", [0, 0, 1], PORTABLE)
    interfaces = [(rank["interface"], rank["address"]) for rank in result.environment["ranks"]]
    assert interfaces == [("eth0", HEAD), ("eth0", HEAD), ("ens5", OTHER)]


def test_two_node_torchrun_with_the_elastic_rendezvous(on_hosts, tmp_path):
    torchrun = f"torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {HEAD}"
    outcomes = on_hosts(
        (0, f"{torchrun} --rdzv-conf is_host=1 --local-addr {HEAD} --no-python {SUM}"),
        (1, f"{torchrun} --rdzv-conf is_host=0 --local-addr {OTHER} --no-python {SUM}"),
    )
    _check_run(outcomes, tmp_path, "torchrun", [0, 1], PORTABLE)


def test_a_fetch_under_torchrun_crosses_the_hosts_and_runs_tensorflow_by_name(on_hosts, tmp_path):
    torchrun = f"torchrun --nnodes 2 --master-addr {HEAD} --no-python"
    fetch = f"{GRADWIRE} transfer --sizes 1MB --iters 2 --backend gradwire,tf-grpc --out out.json"
    outcomes = on_hosts(
        (0, f"{torchrun} --node-rank 0 --nproc-per-node 2 {fetch}"),
        (1, f"{torchrun} --node-rank 1 {fetch}"),
    )
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    assert "Rank 2 fetched from rank 0" in outcomes[0][1]
    assert "warning: TensorFlow's servers listen" in outcomes[0][1]
    rows = load_result(tmp_path / "out.json").measurements
    remote = {(row.backend, row.status, row.hosts) for row in rows if row.backend != "local"}
    assert remote == {(backend, "ok", 2) for backend in ("gradwire", "tf-grpc", "limit")}


@pytest.mark.parametrize(
    ("command", "own"), [("mpirun -n 2 {} matmul", "mpi"), ("{} matmul --launcher ray", "ray")]
)
def test_matmul_runs_the_backends_that_its_launcher_supports(on_hosts, tmp_path, command, own):
    flags = "--batch-size 4 --num-features 64 --iters 2 --out out.json"
    ((status, output),) = on_hosts((0, f"{command.format(GRADWIRE)} {flags}"))
    assert status == 0, output
    rows = load_result(tmp_path / "out.json").measurements
    assert {row.backend for row in rows if row.status == "ok"} == {*PORTABLE, "local", own}
    assert "Skipped tf-grpc: TensorFlow's servers listen" in output


def test_embedded_ray(on_hosts, tmp_path):
    outcomes = on_hosts((0, f"{SUM} --launcher ray --launches 2"))
    result = _check_run(outcomes, tmp_path, "ray", [0, 0], {*PORTABLE, "ray"})
    assert {rank["address"] for rank in result.environment["ranks"]} == {"127.0.0.1"}


_AFTER_AN_EMBEDDED_RAY = """
import os, sys, time
from gradwire.launch.config import LaunchConfig
from gradwire.launch.ray.session import ray_session

import ray

def settings():
    return {name: value for name, value in os.environ.items() if name.startswith("RAY_")}

before = settings()
with ray_session(LaunchConfig(ranks=1, timeout=60)):
    assert ray.util.get_node_ip_address() == "127.0.0.1"
assert settings() == before, settings().items() ^ before.items()
open("left", "w").close()
while not os.path.exists("started"):
    time.sleep(0.2)
with ray_session(LaunchConfig(ranks=1, timeout=60, ray_address=sys.argv[1])):
    assert ray.get(ray.remote(lambda: 7).remote()) == 7
assert settings() == before
assert ray._private.ray_constants.ENABLE_RAY_CLUSTER
"""


def test_a_cluster_without_tokens_can_be_joined_after_an_embedded_ray(on_hosts, tmp_path):
    (tmp_path / "user.py").write_text(_AFTER_AN_EMBEDDED_RAY)
    plain = "unset RAY_AUTH_TOKEN; RAY_AUTH_MODE=disabled"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        head = "python -m gradwire.launch.ray.session start --head"
        head += " --disable-usage-stats --num-cpus 1"
        head += f" --object-store-memory 100000000 --node-ip-address {HEAD} --temp-dir {folder}"
        wait = "until [ -e left ]; do sleep 0.2; done"
        ((status, output),) = on_hosts(
            (0, f"{plain} python user.py {HEAD}:6379"),
            (0, f"{wait}; {plain} {head} --include-dashboard false; touch started; sleep 280"),
            wait_for=1,
        )
    assert status == 0, output


def test_two_node_ray_cluster(on_hosts, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        start = "python -m gradwire.launch.ray.session start --disable-usage-stats"
        start += " --object-store-memory 100000000"
        head = f"{start} --head --num-cpus 2 --node-ip-address {HEAD} --temp-dir {folder}"
        other = f"{start} --address {HEAD}:6379 --num-cpus 1 --node-ip-address {OTHER}"
        wait = "until [ -e {} ]; do sleep 0.2; done"
        join = f"--ray-address {HEAD}:6379"
        (outcome, (status, output), (_, doctor)) = on_hosts(
            (0, f"{wait.format('examined')}; {SUM} {join} --ranks 3; s=$?; touch done; exit $s"),
            (0, f"{wait.format('done')}; {SUM} {join} --ranks 4 --timeout 2"),
            (0, f"{wait.format('joined')}; {GRADWIRE} doctor {join}; touch examined"),
            (0, f"{head} --include-dashboard false; touch started; sleep 280"),
            (1, f"{wait.format('started')}; {other}; touch joined; sleep 280"),
            wait_for=3,
        )
    _check_run([outcome], tmp_path, "ray", [0, 0, 1], {*PORTABLE, "ray"})
    assert "2 ranks on 2 hosts, over eth0, under ray" in doctor, doctor
    assert (status, "Ray found no room for 4 ranks in 2 s" in output) == (2, True), output


def test_doctor_names_a_version_mismatch_and_a_loopback_address(on_hosts, tmp_path):
    (tmp_path / "old/numpy-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old/numpy-0.1.dist-info/METADATA").write_text("Name: numpy\nVersion: 0.1\n")
    doctor = f"{GRADWIRE} doctor"
    (status, output), (_, other_output) = on_hosts(
        (0, _srun(0, 2, f"GLOO_SOCKET_IFNAME=eth0 {doctor}")),
        (1, _srun(1, 2, f"GLOO_SOCKET_IFNAME=lo PYTHONPATH=old {doctor}")),
    )
    assert (status, other_output, output.count("FAULT")) == (1, "", 2), output
    assert "0.1 on rank 1. Install the same one everywhere." in output
    assert "#1 offers the loopback address 127.0.0.1" in output


def test_doctor_names_a_pair_that_cannot_reach_each_other(on_hosts):
    doctor = f"GLOO_SOCKET_IFNAME=eth0 {GRADWIRE} doctor"
    # The rendezvous works, but the second host offers an address that the first has no route to.
    island = "ip link add island up type bridge; ip address add 198.19.0.1/24 dev island"
    (status, output), _ = on_hosts(
        (0, _srun(0, 2, doctor)),
        (1, f"{island}; {_srun(1, 2, doctor.replace('eth0', 'island'))}"),
    )
    assert (status, output.count("FAULT")) == (1, 1), output
    assert re.search(r"#0 cannot reach \S+#1 \(Network is unreachable\)", output)


def kill_a_command(flags, tmp_path):
    """Kills a running benchmark with SIGKILL, and checks that no process or folder is left."""
    command = f"{COLD_GRADWIRE} allreduce --sizes 1MiB --iters 1000 --out out.json {flags}".split()
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        subprocess.Popen(
            [*PRIVATE_NETWORK, *command], cwd=tmp_path, env=os.environ | {"TMPDIR": folder}
        ) as run,
    ):
        try:
            eventually((tmp_path / "out.json").exists, 200)
            processes = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()
        assert len(processes) >= 3
        eventually(lambda: not any(map(running, processes)), 15)
        assert list(Path(folder).glob("gradwire-*")) == []


def test_a_killed_command_on_ray_leaves_nothing(tmp_path):
    kill_a_command("--launcher ray --backend gloo", tmp_path)


def test_a_rank_that_never_arrives_is_named(on_hosts):
    doctor = f"{GRADWIRE} doctor --timeout 5"
    outcomes = on_hosts(
        (0, _srun(0, 3, doctor)),
        (1, _srun(2, 3, doctor)),
        (1, _srun(1, 2, f"MASTER_PORT=1234 {doctor}")),
    )
    assert [status for status, _ in outcomes] == [1, 1, 1]
    assert "waited 5 s for rank 1;" in outcomes[0][1]
    assert f"waited 5 s for rank 0 at {HEAD}:1234" in outcomes[2][1]


def test_a_rank_that_dies_on_another_host_is_named(on_hosts, tmp_path):
    endless = f"{GRADWIRE} allreduce --sizes 1MiB --iters 2000 --backend gloo --out out.json"
    kill_later = "until [ -e out.json ]; do sleep 0.1; done; kill -9 $!"
    (status, output), _ = on_hosts(
        (0, _srun(0, 2, endless)), (1, f"{_srun(1, 2, endless)} & {kill_later}")
    )
    assert (status, "gradwire: rank 1 died" in output) == (1, True), output
    assert not load_result(tmp_path / "out.json").complete
