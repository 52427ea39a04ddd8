"""Runs `watch` through kills, a full disk, a lost host and a million steps."""

import contextlib
import os
import random
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from made_up import command
from support import COLD_GRADWIRE, PRIVATE_NETWORK, eventually, running
from test_watch import on_two_hosts
from watching import ENVIRONMENT, PLANTED, PYTHON

from gradwire import Plan, load_result
from gradwire.system.processes import kill_trees

JOB = [PYTHON, PLANTED, "healthy", "--sleep", "0.01", "--steps"]


def _start(folder, *words):
    return subprocess.Popen(
        [*PRIVATE_NETWORK, COLD_GRADWIRE, *map(str, words)],
        cwd=folder,
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=(folder / "errors").open("w"),
    )


@pytest.mark.parametrize("trial", range(6))
def test_a_rank_or_its_launcher_is_killed(trial, tmp_path):
    rng, out = random.Random(trial), tmp_path / "job.json"
    Plan().save(tmp_path / "plan.json")
    flags = ["--ranks", 2, "--out", out, *["--plan", "plan.json"] * (trial % 2)]
    folders = set(Path("/tmp").glob("gradwire-*"))
    with _start(tmp_path, "watch", *flags, "--", *JOB, 10**6) as watch:
        try:
            eventually(lambda: out.exists() and load_result(out).job.measured_steps, 120)
            time.sleep(rng.random())
            processes = psutil.Process(watch.pid).children(recursive=True)
            # The launcher and the two ranks. A further child only notes the terminal's signals.
            [each for each in processes if str(PLANTED) in each.cmdline()][trial % 3].kill()
            assert watch.wait(60) != 0
        finally:
            kill_trees([watch.pid] * (watch.poll() is None))
    assert load_result(out).job.measured_steps > 0
    assert "no longer watched" not in (tmp_path / "errors").read_text()
    eventually(lambda: not any(map(running, processes)), 15)
    assert set(Path("/tmp").glob("gradwire-*")) <= folders


@pytest.mark.parametrize("full", ["--out", "TMPDIR"])
def test_a_disk_that_fills_up_costs_neither_the_job_nor_the_report(full, tmp_path):
    out, temporary = ("/mnt", tmp_path) if full == "--out" else (tmp_path, "/mnt")
    job = " ".join(map(str, [*JOB, 600]))
    script = f"""
        ip link set lo up; mount -t tmpfs -o size=4m none /mnt
        (until [ -e {out}/a.json ]; do sleep 0.1; done; cat /dev/zero > /mnt/ballast) 2>/dev/null &
        TMPDIR={temporary} {COLD_GRADWIRE} watch --ranks 2 --out {out}/a.json -- {job}
        echo "status $?"; cp {out}/a.json {tmp_path}/kept.json
    """
    words = ["unshare", "-Urmn", "sh", "-c", script]
    run = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert (run.stdout, "Traceback" in run.stderr) == ("status 0\n", False), run.stderr
    assert "600 steps" in run.stderr
    assert ("No space left on device" in run.stderr) == (full == "--out")
    assert load_result(tmp_path / "kept.json").job.world_size == 2


def test_a_host_that_is_cut_off_leaves_records_that_import_merges(tmp_path):
    cut = "if (rank, step) == (1, 20):\n                os.system('ip link set eth0 down')\n"
    script = PLANTED.read_text().replace(
        "if step == last:\n", f"{cut}            if step == last:\n"
    )
    (tmp_path / "job.py").write_text(script)
    job = [tmp_path / "job.py", "healthy", "--sleep", 0.05, "--steps", 100]
    # Each host ends by itself, so that the first to fail does not have the other killed.
    process = on_two_hosts(tmp_path, "--hang-after 5s --exit-on-hang", *job)
    assert process.returncode == 1, process.stderr
    records = sorted(tmp_path.glob("*/*.records.json"))
    assert len(records) == 2, process.stderr
    command("import", *records, "--out", tmp_path / "all.json")
    merged = load_result(tmp_path / "all.json")
    assert (len(merged.job.ranks), merged.job.steps) == (2, 20)
    assert "hang" in {each.id for each in merged.findings}


MILLION = """
import torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for _ in range(10**6):
    weight.backward()
    optimizer.step()
"""


def test_a_million_steps_with_flat_memory(tmp_path):
    out, marks = tmp_path / "job.json", []
    with _start(tmp_path, "watch", "--out", out, "--", PYTHON, "-c", MILLION) as watch:
        try:
            eventually(lambda: out.exists() and load_result(out).job.steps > 150_000, 600)
            both = [own := psutil.Process(watch.pid), *own.children()]
            deadline = time.monotonic() + 1100
            with contextlib.suppress(psutil.NoSuchProcess):
                while all(map(running, both)) and time.monotonic() < deadline:
                    marks.append([each.memory_info().rss for each in both])
                    time.sleep(1)
            assert watch.wait(60) == 0
        finally:
            kill_trees([watch.pid] * (watch.poll() is None))
    assert (load_result(out).job.steps, out.stat().st_size < 2**20) == (10**6, True)
    assert all(max(each) < each[0] + 20 * 2**20 for each in zip(*marks, strict=True)), marks
