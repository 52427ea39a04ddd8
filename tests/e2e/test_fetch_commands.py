"""`gradwire transfer` and `gradwire matmul`, run as a user runs them."""

import ipaddress
import os
import re
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest
from support import COLD_GRADWIRE, GRADWIRE, PRIVATE_NETWORK, eventually, gradwire

from gradwire import load_result

EVERY_BACKEND = {"local", "gradwire", "tcp", "gloo", "mpi", "grpc", "ray", "tf-grpc"}


def _ok(path):
    result = load_result(path)
    assert result.complete
    return [row for row in result.measurements if row.status == "ok"]


def _listeners(pid):
    """What `ss` sees in that process's network."""
    command = ["nsenter", "-U", "--preserve-credentials", "-n", "-t", str(pid), "ss", "-Hltun"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    hosts = {line.split()[4].rpartition(":")[0].strip("[]") for line in lines}
    return {host.removeprefix("::ffff:") for host in hosts}


def test_transfer_on_every_backend_keeps_to_loopback(tmp_path):
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", "connects"]
    flags = ["--sizes", "1KiB,9MB", "--iters", "4", "--out", "a.json"]
    with subprocess.Popen(
        [*PRIVATE_NETWORK, *trace, COLD_GRADWIRE, "transfer", *flags],
        cwd=tmp_path,
        env=os.environ | {"http_proxy": "http://192.0.2.1:1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        try:
            eventually(lambda: (tmp_path / "a.json").exists() or run.poll() is not None, 250)
            listeners = _listeners(run.pid) if run.poll() is None else None
            stdout, stderr = run.communicate(timeout=200)
        finally:
            run.kill()
    assert run.returncode == 0, stderr
    assert all(line.startswith("gradwire: ") for line in stderr.splitlines()), stderr
    assert listeners == {"127.0.0.1"}
    pattern = r'inet_addr\("([^"]+)"|AF_INET6, "(?:::ffff:)?([^"]+)"'
    reached = {a or b for a, b in re.findall(pattern, (tmp_path / "connects").read_text())}
    assert reached
    assert all(ipaddress.ip_address(address).is_loopback for address in reached), reached

    rows = _ok(tmp_path / "a.json")
    for size in (1024, 9_000_000):
        assert {row.backend for row in rows if row.bytes == size} == {*EVERY_BACKEND, "limit"}
    assert {sum(map(len, row.samples[0])) for row in rows} == {4}
    assert {row.backend: row.path.split()[0] for row in rows if row.backend != "local"} == {
        "gradwire": "shared",
        "tcp": "TCP",
        "gloo": "TCP",
        "mpi": "MPICH",
        "grpc": "grpcio",
        "ray": "the",
        "tf-grpc": "TensorFlow",
        "limit": "memory,",
    }
    assert "local (TensorFlow)" in stdout
    assert "per MB" in stdout


def test_matmul_on_every_backend_really_crosses_an_emulated_link(tmp_path):
    flags = ["--batch_size=2,40", "--num_features=700", "--num_hidden=500", "--job_name=worker"]
    flags += ["--emulate-hosts", 2, "--link", "400mbit", "--iters", 2, "--out", "a.json"]
    run = gradwire("matmul", *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "--job-name has no effect" in run.stderr
    assert "The smallest batch size at which fetching adds under 10%" in run.stdout
    rows = _ok(tmp_path / "a.json")
    for batch in (2, 40):
        assert {row.backend for row in rows if row.settings["batch_size"] == batch} == EVERY_BACKEND
    for row in rows:
        assert row.bytes == 700 * 500 * 4
        if row.backend != "local":
            assert (row.hosts, row.link_bytes >= row.bytes) == (2, True)
            assert row.seconds.median > 0.9 * row.bytes / 5e7


CACHE = """
import sys
if "gradwire.launch.local.fork_server" in sys.orig_argv:
    from gradwire.comm.backends.tcp import Tcp

    def stale(self, like, peer, tag):
        fresh = super(Tcp, self)._borrow(like, peer, tag)
        return self.__dict__.setdefault("cached", fresh.clone())

    def unread(self, pieces, peer, tag):
        for piece in pieces:
            self._irecv(piece.clone(), peer, tag).wait()

    Tcp._borrow, Tcp._add_from = stale, unread
"""


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("transfer --sizes 4KiB", "element 0 of tensor 0"),
        ("matmul --batch-size 3 --num-hidden 70", "of the product is"),
    ],
)
def test_a_backend_that_caches_or_does_not_read_fails_the_command(command, text, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CACHE)
    flags = [*command.split(), "--backend", "tcp,gradwire", "--iters", 2]
    run = gradwire(*flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 1
    assert re.search(f"FAILED tcp at .*: wrong result on rank 1: .*{text}", run.stdout), run.stdout
    assert "FAILED gradwire" not in run.stdout


def test_the_old_flags_write_events_and_flame_graphs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)  # or TensorBoard would load it
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    flags = """--data_mb=8 --iters=5 --iters_per_step=60 --logdir_prefix=logs --name=first
        --profile=1 --task_index=0 --backend=gradwire --out=a.json --ranks=3"""
    run = gradwire("transfer", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "--task-index has no effect" in run.stderr
    assert "This run was profiled" in run.stdout
    assert "Rank 1 fetched from rank 0" in run.stdout

    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "logs/first")).Reload()
    rows = _ok(tmp_path / "a.json")
    assert len(events.Runs()) == len(rows) == 3
    for row in rows:
        assert (row.bytes, row.calls_per_sample, row.settings["profiled"]) == (8 * 10**6, 60, True)
        scalars = events.Scalars(f"transfer/{row.backend}-profiled/8000000B", "rate")
        rates = [8 / seconds for turn in row.samples[0] for seconds in turn]
        assert [each.step for each in scalars] == [0, 1, 2, 3, 4]
        assert [each.value for each in scalars] == pytest.approx(rates)

    (folder,) = (tmp_path / "logs/first").glob("profile-*")
    frames = " ".join(ET.parse(folder / "main-rank1.svg").getroot().itertext())
    assert "time_operation (" in frames
    assert "gradwire::" in frames
    assert (folder / "main-rank0.svg").exists()


def test_where_namespaces_are_forbidden_tensorflow_runs_only_by_name(tmp_path):
    forbid = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    command = [*PRIVATE_NETWORK, "sh", "-c", forbid, "-", GRADWIRE, "transfer", "--sizes", "6"]
    command += ["--dtype", "bf16", "--iters", "1", "--iters-per-step", "4", "--backend", "tf-grpc"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    assert "warning: TensorFlow's servers listen on every interface" in run.stderr
    assert "tf-grpc had no other backend" in run.stdout
