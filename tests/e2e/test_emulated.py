"""The commands on emulated hosts."""

import os
import subprocess

import pytest
from support import COLD_GRADWIRE, GRADWIRE, gradwire

from gradwire import load_result


def _links():
    return subprocess.run(["ip", "-brief", "link"], capture_output=True, check=True).stdout


def _as_ordinary_user(*command):
    """In a user namespace that gives us no privilege at all."""
    command = ["unshare", "--map-user=1000", "--map-group=1000", *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def test_each_byte_crosses_once_per_host_and_no_root_is_needed(tmp_path):
    before = _links()
    flags = ["--sizes", "3MiB", "--emulate-hosts", 2, "--ranks", 4, "--link", "400mbit"]
    flags += ["--backend", "gradwire,gloo", "--wire-dtype", "none,bf16"]
    flags += ["--iters", 2, "--out", tmp_path / "a.json"]
    run = _as_ordinary_user(COLD_GRADWIRE, "allreduce", *flags)
    assert run.returncode == 0, run.stderr
    assert "4 ranks on 2 emulated hosts (400 Mbit/s)" in run.stdout
    assert _links() == before

    rows = load_result(tmp_path / "a.json").measurements
    assert {row.backend for row in rows} == {"gradwire", "gloo", "limit"}
    for row in rows:
        assert (row.status, row.hosts) == ("ok", 2)
        assert row.settings["emulated"] == {"ranks": [2, 2], "link_bytes_per_second": [5e7, 5e7]}
        lossy = "wire_dtype" in row.settings
        crossing = row.bytes // 2 if lossy else row.bytes
        # Nothing outruns a shaped link, however the machine is doing.
        assert row.seconds.median > 0.9 * crossing / 5e7
        if row.backend == "gradwire":
            assert 2 <= row.link_bytes / crossing < 2.3
        elif row.backend == "gloo":
            assert row.link_bytes / crossing >= 3
        if row.backend != "limit":
            assert 1e-3 < row.relative_error < 1e-2 if lossy else row.relative_error < 1e-6


def test_16_ranks_on_4_unequal_hosts(tmp_path):
    flags = ["--emulate-hosts", "7,1,5,3", "--sizes", "4,2100004", "--backend", "gradwire"]
    flags += ["--algorithm", "native,ring,halving,ps,native/halving,native/ps,ps/ps"]
    run = gradwire("allreduce", *flags, "--iters", 1, "--out", tmp_path / "a.json")
    assert run.returncode == 0, run.stderr
    result = load_result(tmp_path / "a.json")
    assert [rank["host"] for rank in result.environment["ranks"]] == [0] * 7 + [1] + [2] * 5 + [
        3
    ] * 3
    assert [(row.status, row.ranks, row.hosts) for row in result.measurements] == [
        ("ok", 16, 4)
    ] * 18


def test_where_namespaces_are_forbidden_it_says_why():
    forbid = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    command = ["unshare", "-Ur", "sh", "-c", forbid, "-", GRADWIRE, "transfer", "--sizes", "4"]
    run = subprocess.run(
        [*command, "--emulate-hosts", "2"], capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 2
    assert "cannot emulate hosts here" in run.stderr
    assert "user.max_user_namespaces" in run.stderr
    run = subprocess.run([*command, "--iters", "1"], capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    assert "Skipped mpi: mpiexec listens on every interface" in run.stdout
    assert "Skipped tf-grpc: TensorFlow's servers listen on every interface" in run.stdout


@pytest.mark.parametrize("third", ["400mbit", "150mbit"])
def test_doctor_names_the_slowed_host_and_otherwise_nobody(third, tmp_path):
    links = f"400mbit,400mbit,{third},400mbit"
    shorter = "from gradwire.benchmarks.doctor import links; links._BYTES['cpu'] = 2**22"
    (tmp_path / "sitecustomize.py").write_text(shorter)
    flags = ["--emulate-hosts", 4, "--link", links, "--out", tmp_path / "a.json"]
    run = gradwire("doctor", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    named = [line.split()[1] for line in run.stdout.splitlines() if line.startswith("FAULT")]
    assert (run.returncode, named) == ((0, []) if third == "400mbit" else (1, ["host2"])), run
    assert "Ranks that share memory, host by host: 0 | 1 | 2 | 3." in run.stdout
    written = [each.id for each in load_result(tmp_path / "a.json").findings]
    assert written.count("slow-link") == len(named)
    kinds = [row.benchmark for row in load_result(tmp_path / "a.json").measurements]
    assert (kinds.count("latency"), kinds.count("bandwidth")) == (6, 12)


def test_a_killed_doctor_keeps_what_it_measured(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from gradwire.harness import run\n"
        "def once(*arguments, save=run.save_json):\n"
        "    save(*arguments)\n"
        "    os.kill(os.getpid(), 9)\n"
        "run.save_json = once\n"
    )
    flags = ["--emulate-hosts", 2, "--out", tmp_path / "a.json"]
    run = gradwire("doctor", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode != 0, run
    result = load_result(tmp_path / "a.json")
    assert (result.complete, len(result.measurements)) == (False, 3)
