"""The command, run as a user runs it."""

import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from support import COLD_GRADWIRE, GRADWIRE, OPEN_MPIEXEC, eventually, gradwire, running

from gradwire import load_result
from gradwire.cli.main import main
from gradwire.launch.local.supervisor_client import SupervisorClient


def test_a_model_on_every_backend(tmp_path):
    flags = ["--model", "mlp-small", "--bucket_bytes=0", "--iters", 4, "--out", "a_b.json"]
    flags += ["--mpiexec", f"mpiexec,{OPEN_MPIEXEC}"]
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    run = gradwire(
        "allreduce", *flags, cwd=tmp_path, env=os.environ | {"SECRET": "hunter2", "PMIX_RANK": "0"}
    )
    assert run.returncode == 0, run.stderr
    assert "203,530 parameters, 814.1 kB of float32 in 4 tensors, 4 buckets" in run.stdout
    assert "Skipped nccl" in run.stdout
    assert all(line.startswith("gradwire: ") for line in run.stderr.splitlines())
    assert "hunter2" not in (tmp_path / "a_b.json").read_text()

    result = load_result(tmp_path / "a_b.json")
    assert result.complete
    assert result.environment["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert len(result.environment["ranks"]) == 2
    rows = [row for row in result.measurements if row.status == "ok"]
    assert [(row.backend, row.settings["buffers"], row.path.split()[0]) for row in rows] == [
        ("gradwire", "ordinary", "shared"),
        ("gradwire", "shared", "shared"),
        ("tcp", "ordinary", "TCP"),
        ("gloo", "ordinary", "TCP"),
        ("mpi", "ordinary", "MPICH"),
        ("mpi", "ordinary", "Open"),
        ("grpc", "ordinary", "grpcio"),
        ("ray", "ordinary", "the"),
        ("limit", "ordinary", "memory,"),
    ]
    for row in rows:
        assert (row.bytes, row.ranks, row.hosts) == (814_120, 2, 1)
        assert sum(map(len, row.samples[0])) == 4
        assert 0 < row.seconds.low <= row.seconds.median <= row.seconds.high
        assert row.first_call_seconds > 0


def test_a_sweep_in_16_bits_on_three_ranks_launched_twice(tmp_path):
    flags = ["--sizes", "2,64KiB..128KiB", "--dtype", "bf16", "--ranks", 3, "--launches", 2]
    flags += ["--backend", "gradwire,gloo", "--budget", "1s", "--out", tmp_path / "a.json"]
    run = gradwire("allreduce", *flags, cold=True)
    assert run.returncode == 0, run.stderr
    rows = load_result(tmp_path / "a.json").measurements
    assert sorted(row.bytes for row in rows) == sorted([2, 2**16, 2**17] * 4)
    assert {(row.status, *map(len, row.samples)) for row in rows} == {("ok", 3, 3)}


def test_bucket_sizes_are_compared_against_one_limit():
    flags = "--model mlp-small --bucket-bytes default,0 --backend gloo --iters 2"
    run = gradwire("allreduce", *flags.split())
    assert run.returncode == 0, run.stderr
    rows = [line.split("  ")[0] for line in run.stdout.splitlines() if line.rstrip().endswith("%")]
    assert sorted(rows) == ["gloo", "gloo (buckets of 0 B)", "limit"]


def test_a_backend_that_sums_wrongly_fails_the_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'gradwire.launch.local.fork_server' in sys.orig_argv:\n"
        "    from gradwire.comm.backends.gloo import Gloo\n"
        "    Gloo.all_reduce = lambda self, tensor: tensor.mul_(2)\n"
    )
    flags = ["--sizes", "1KiB", "--backend", "gloo,gradwire", "--iters", 2]
    run = gradwire("allreduce", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 1
    assert "FAILED gloo at 1 KiB: wrong result on rank 0: element 0" in run.stdout
    assert not any(line.startswith("gloo") for line in run.stdout.splitlines())


def test_the_engine_runs_on_a_python_without_memfd_create_as_condas_is(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    flags = ["--sizes", "1KiB", "--iters", 1, "--backend", "gradwire"]
    run = gradwire("allreduce", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 0, run.stderr
    assert any(line.startswith("gradwire") for line in run.stdout.splitlines())


def test_ranks_that_cannot_share_memory_skip_the_engine_together(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from gradwire.system import linux\n"
        "def refuse(*_): raise PermissionError('not here')\nlinux.create_memfd = refuse\n"
        "import sys; sys.modules.update(ray=None, mpi4py=None)  # which take long to start\n"
    )
    flags = ["--sizes", "1KiB", "--iters", 1]
    run = gradwire("allreduce", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 0, run.stderr
    assert "Skipped gradwire: rank 0 cannot share memory: not here." in run.stdout
    assert any(line.startswith("gloo") for line in run.stdout.splitlines())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda(tmp_path):
    flags = ["--device", "cuda", "--ranks", min(2, torch.cuda.device_count()), "--iters", 3]
    run = gradwire("allreduce", "--model", "mlp", *flags, "--out", tmp_path / "a.json")
    assert run.returncode == 0, run.stderr
    rows = load_result(tmp_path / "a.json").measurements
    assert {row.backend for row in rows if row.status == "ok"} == {"gloo", "nccl"}


def _exposed(processes):
    """Listeners that another host could reach: not on loopback, nor in a private network."""
    ours = Path("/proc/self/ns/net").readlink()
    return [
        (process.name(), connection.laddr)
        for process in processes
        if Path(f"/proc/{process.pid}/ns/net").readlink() == ours
        for connection in process.net_connections("inet")
        if not connection.raddr
        and not ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback
    ]


def stop_a_run(number, flags, tmp_path):
    """It must listen on loopback only, and leave nothing."""
    out = tmp_path / "a.json"
    command = [COLD_GRADWIRE, "allreduce", "--sizes", "64KiB", "--iters", "300", "--out", out]
    command += ["--launches", "100", *flags.split()]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as run,
    ):
        try:
            eventually(out.exists, 200)
            processes = psutil.Process(run.pid).children(recursive=True)
            assert len(processes) >= 4
            assert _exposed([psutil.Process(run.pid), *processes]) == []
            os.killpg(run.pid, number)
            stdout, stderr = run.communicate(timeout=60)
        finally:
            run.kill()
        eventually(lambda: not any(map(running, processes)), 10)
        assert list(Path(folder).iterdir()) == []
    assert not load_result(out).complete
    if number != signal.SIGKILL:
        assert run.returncode == 130
        assert "did not finish" in stdout
        assert "Traceback" not in stderr


@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGINT, "--backend gradwire,tcp,gloo,grpc"), (signal.SIGKILL, "--backend mpi")],
)
def test_a_run_listens_on_loopback_only_and_leaves_nothing_when_stopped(number, flags, tmp_path):
    stop_a_run(number, flags, tmp_path)


# As a compiled module may while it loads, this discards the exception that a signal raises.
DISCARDS_AN_INTERRUPT = """
import contextlib, signal
from gradwire.harness.run import Run

def save(self, save=Run.save):
    Run.save = save
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.{})

Run.save = save
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_run_stops_although_a_library_discards_the_interrupt(name, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DISCARDS_AN_INTERRUPT.format(name))
    flags = ["--sizes", "64KiB", "--backend", "gradwire", "--iters", 5, "--out", "a.json"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = gradwire("allreduce", *flags, cwd=tmp_path, env=env)
    assert run.returncode == 130, run.stderr
    result = load_result(tmp_path / "a.json")
    assert not result.complete
    assert {len(row.samples[0]) for row in result.measurements} == {1}


def test_a_command_killed_while_torch_still_loads_leaves_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, select, sys\n"
        "if 'gradwire.launch.local.fork_server' in sys.orig_argv:\n"
        "    select.select([0], [], [], 60)  # until the command asks for ranks\n"
        "    os.kill(os.getppid(), 9)\n"
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": folder}
        run = gradwire("allreduce", "--sizes", "1KiB", "--backend", "gloo", env=environment)
        assert run.returncode == -signal.SIGKILL
        eventually(lambda: not any(Path(folder).iterdir()), 30)


def test_sigterm_is_as_ctrl_c_although_ray_has_a_handler_of_its_own(tmp_path):
    command = [GRADWIRE, "allreduce", "--sizes", "64KiB", "--iters", "1000", "--backend", "ray"]
    out = tmp_path / "a.json"
    with subprocess.Popen([*command, "--out", out], stdout=subprocess.PIPE, text=True) as run:
        try:
            eventually(out.exists, 200)
            run.terminate()
            stdout, _ = run.communicate(timeout=60)
        finally:
            run.kill()
    assert (run.returncode, "did not finish" in stdout) == (130, True)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--model resnet5", "did you mean resnet50"),
        ("--model absent.json", "No such file"),
        ("--model mlp --sizes 4", "give one of them"),
        ("--model a.json --out a.json", "would replace the model's file"),
        ("--sizes 1TiB", "use a smaller size"),
        ("--sizes 1e30", "use a smaller size"),
        ("--sizes 6", "use 8"),
        ("--sizes 1XB", "--sizes: '1XB' is not a size"),
        ("--ranks 100000", "fewer --ranks"),
        ("--ranks 0", "--ranks"),
        ("--dtype float8", "use float32"),
        ("--bucket-bytes 0", "give --model too"),
        ("--iters 3 --budget 5", "give one of them"),
        ("--timeout 0", "--timeout"),
        ("--out absent/a.json", "cannot write --out"),
        ("--out .", "not a regular file"),
        ("--backend nccl", "cannot run nccl: it runs only with --device cuda"),
        ("--backend glue", "use gradwire, tcp, gloo"),
        ("--backend gloo,", "empty item"),
        ("--mpiexec absent", "absent was not found"),
        ("--mpiexec true", "not the mpiexec"),
        ("--device cuda --ranks 999", "or use --device cpu"),
        ("--model hf:. --out config.json", "would replace the model's file"),
        ("--out a.json --trace-file a.json", "would replace --out"),
        ("--out ~nobody-here/a.json", "cannot write --out"),
        ("--algorithm tree", "'tree' is not an algorithm"),
        ("--all_reduce_spec=xring:2k", "field 2 of"),
        ("--wire-dtype float16 --dtype int32", "cannot carry int32"),
        ("--link 1gbit", "add --emulate-hosts"),
        ("--emulate-hosts 2 --link 1gb", "not a link's rate"),
        ("--emulate-hosts 3 --link 1gbit,2gbit", "one per emulated host"),
        ("--emulate-hosts 3 --ranks 2", "needs 3 ranks"),
        ("--emulate-hosts 2,1 --ranks 4", "needs 3 ranks"),
        ("--emulate-hosts 1", "use 2 to"),
        ("--emulate-hosts 2 --launcher ray", "leave out --launcher"),
        (f"--emulate-hosts 2 --mpiexec {OPEN_MPIEXEC}", "cannot be forced onto"),
        ("--launcher ray --backend mpi", "use mpirun"),
        ("--model mlp --gradient_repacking 2 --bucket-bytes 0", "give one of them"),
        ("--num_gpus 999", "or use --device cpu"),
        ("--colour", "No such option"),
        ("--backend tf-grpc", "this command has no backend 'tf-grpc'"),
        ("--logdir /dev/null/logs", "cannot write --logdir"),
        ("--out a --logdir a/b", "in the way of --logdir"),
        ("train --strategy sgd", "use ps, allreduce"),
        ("train --model tfcnn:alexnet", "no module to train"),
        ("train --num-workers 2 --devices-per-worker 2 --ranks 3", "leave it out"),
        ("train --ranks 3 --devices-per-worker 2", "give --num-workers"),
        ("train --algorithm ring", "add allreduce to --strategy"),
        ("train --model mlp --strategy ddp --backend tcp", "ddp needs one of gloo"),
        ("train --plan absent.json", "No such file"),
        ("tune", "give --model, or -- and your job's command"),
        ("tune --model mlp --ranks 1", "use 2 ranks or more"),
        ("tune --model mlp --wire-dtype int16", "use float16"),
        ("tune --model mlp --out a --plan-out a", "would replace --out"),
        ("survey --out a.html", "would replace --out"),
        ("transfer --ranks 1", "use 2 ranks or more"),
        ("transfer --sizes 1TB", "use a smaller size"),
        ("transfer --sizes 6", "use 8"),
        ("transfer --data_mb many", "is not a number"),
        ("transfer --data_mb 1 --sizes 2MB", "give one"),
        ("transfer --dtype int8 --iters_per_step 200", "use at most 14"),
        ("matmul --batch_size 0", "--batch-size: '0' has a size of 0"),
        ("matmul --num_hidden 1.5", "not a whole number"),
        ("matmul --num_hidden 999999 --num_features 999999", "use a smaller size"),
        ("matmul --job_name ps", "leave it out"),
    ],
)
def test_bad_input_gets_one_line_before_any_rank_starts(flags, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["allreduce"] * flags.startswith("--") + flags.split()
    monkeypatch.setattr(sys, "argv", ["gradwire", *command])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(SupervisorClient, "__init__", lambda *_: pytest.fail("a rank was started"))
    with pytest.raises(SystemExit) as stop:
        main()
    stdout, stderr = capsys.readouterr()
    assert (stop.value.code, stdout, stderr.count("\n")) == (2, "", 1)
    assert text in stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "flags", ["--help", "allreduce --help", "doctor -h", "transfer -h", "train -h"]
)
def test_help_does_not_load_torch(flags):
    run = gradwire(*flags.split(), cold=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert (run.returncode, "gradwire" in run.stdout) == (0, True)
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "pydantic"}
