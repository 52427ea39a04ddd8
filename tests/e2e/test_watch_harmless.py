"""Tests that a watched command gets its arguments, signals and exit status as without `watch`."""

import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from made_up import command
from support import COLD_GRADWIRE, ROOT, eventually, running
from watching import PYTHON, WARM_PYTHON, named, run, watch

from gradwire import load_result

LOOP = """
import atexit, os, signal, sys, time, torch
atexit.register(lambda: open("saved", "w"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
open("pid", "w").write(str(os.getpid()))
for step in range(int(sys.argv[1])):
    model(torch.ones(2)).sum().backward()
    print(step)
    optimizer.step()
    time.sleep(0.01)
"""
COUNTS_SIGNALS = """
import signal, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(time.time()))
print("ready", flush=True)
while not seen or time.time() < seen[0] + 1.5:
    time.sleep(0.05)
print(len(seen))
"""


def test_the_arguments_and_the_users_sitecustomize_are_untouched(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, ascii(sys.argv[1:]), sys.path)"
    words = [PYTHON, "-c", code, "--batch_size", "", "--", "--out=a", "-h", os.fsdecode(b"\xff")]
    process, result = watch(tmp_path, "", *words, PYTHONPATH=str(tmp_path))
    assert process.stdout == run(tmp_path, *words, PYTHONPATH=str(tmp_path)).stdout
    assert process.stdout.startswith("own ['--batch_size', ''")
    assert (named(result.findings), result.job) == ([("no-ranks", [])], None)
    assert "batch_size" not in (tmp_path / "job.json").read_text()


@pytest.mark.parametrize(
    ("script", "status"), [("exit 3", 3), ("exit 130", 130), ("kill -9 $$", -9)]
)
@pytest.mark.parametrize("flags", ["", "--ranks 2"])
def test_the_exit_status_is_the_commands(script, status, flags, tmp_path):
    assert watch(tmp_path, flags, "sh", "-c", script)[0].returncode == status


def test_an_isolated_python_is_explained(tmp_path):
    assert "under -I" in watch(tmp_path, "", PYTHON, "-I", "-c", "")[0].stderr.partition(". ")[2]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once(send):
    words = [COLD_GRADWIRE, "watch", "--", PYTHON, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"ready\n"
        send(process.pid, signal.SIGINT)
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"1\n", 0)


def test_the_result_is_rewritten_as_the_job_runs_and_survives_sigterm(tmp_path):
    out = tmp_path / "job.json"
    words = [COLD_GRADWIRE, "watch", "--out", out, "--", PYTHON, "-c", LOOP, "1000000"]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        try:
            steps = eventually(lambda: out.exists() and load_result(out).job.measured_steps, 120)
        finally:
            process.terminate()
        assert process.wait(60) == 7
    assert (tmp_path / "saved").exists()
    assert load_result(out).job.measured_steps >= steps


def test_steps_ends_the_job_without_its_exit_handlers(tmp_path):
    # With no PYTHONPATH, this job also lacks the tests' sitecustomize, as most users' jobs do.
    process, result = watch(tmp_path, "--steps 15", PYTHON, "-c", LOOP, "1000000", PYTHONPATH="")
    assert (process.returncode, result.job.steps, result.complete) == (0, 15, True)
    assert process.stdout.split() == [str(step) for step in range(15)]
    assert not (tmp_path / "saved").exists()


def test_the_job_outlives_a_watch_that_is_killed(tmp_path):
    out = tmp_path / "job.json"
    words = [COLD_GRADWIRE, "watch", "--out", out, "--", PYTHON, "-c", LOOP, "500"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        words, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
    ) as process:
        eventually(out.exists, 120)
        job = psutil.Process(int((tmp_path / "pid").read_text()))
        process.kill()
        output, errors = process.communicate(timeout=120)
    eventually(lambda: not running(job))
    assert (output.split()[-1], errors.count("is no longer recorded")) == ("499", 1)


def test_a_fault_in_the_recorder_costs_one_warning(tmp_path):
    breaks = "import torch, sys; sys.modules['gradwire_recorder.hooks'].rank.log._open = None\n"
    process = run(tmp_path, COLD_GRADWIRE, "watch", "--", WARM_PYTHON, "-c", breaks + LOOP, "5")
    assert (process.returncode, process.stdout.split()) == (0, [*"01234"])
    assert process.stderr.count("is no longer recorded") == 1


def test_a_signal_during_garbage_collection_still_raises_in_the_job(tmp_path):
    collects = """
import gc
objects = [[] for _ in range(300_000)]
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
for _ in range(5):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        gc.collect(), time.sleep(2)
    except ZeroDivisionError:
        print("raised")
"""
    process, _ = watch(tmp_path, "", WARM_PYTHON, "-c", LOOP + collects, "2")
    assert (process.stdout.count("raised"), "ignored" in process.stderr) == (5, False)


FILLS_THE_DISK = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
os.system("LC_ALL=C cat /dev/zero > /mnt/ballast")
for _ in range(100):
    dist.barrier()
"""


def test_recording_goes_on_if_the_disk_fills_up_after_the_first_collective(tmp_path):
    mount = 'mount -t tmpfs -o size=4m none /mnt && TMPDIR=/mnt exec "$@"'
    words = [COLD_GRADWIRE, "watch", "--ranks", 1, "--", PYTHON, "-c", FILLS_THE_DISK]
    process = run(tmp_path, "unshare", "-m", "sh", "-c", mount, "-", *words)
    assert (process.returncode, "No space left" in process.stderr) == (0, True), process.stderr
    assert "no longer recorded" not in process.stderr


def test_suspending_the_job_together_with_watch_is_no_hang(tmp_path):
    out = tmp_path / "job.json"
    flags = ["--out", out, "--hang-after", "5s", "--exit-on-hang"]
    words = [COLD_GRADWIRE, "watch", *flags, "--", PYTHON, "-c", LOOP, "600"]
    options = {"cwd": tmp_path, "stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(words, **options) as process:
        eventually(out.exists, 120)
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(7)
        os.killpg(process.pid, signal.SIGCONT)
        assert process.wait(120) == 0
    assert load_result(out).job.stall is None


def test_a_mistyped_command_leaves_the_earlier_result(tmp_path):
    shutil.copy(earlier := ROOT / "tests/released/result-1-watched.json", tmp_path / "job.json")
    process, _ = watch(tmp_path, "", PYTHON, "typo.py")
    assert (process.returncode, (tmp_path / "job.json").read_bytes()) == (2, earlier.read_bytes())
    assert "The command ended with status 2 first" in process.stderr


SLOW_IMPORTS = """
import importlib, pathlib, sys, torch.distributed
torch.distributed.init_process_group("gloo")
for name in "abcdefghijkl":
    pathlib.Path(f"slow_{name}.py").write_text("import time; time.sleep(0.6)")
    importlib.invalidate_caches(), importlib.import_module(f"slow_{name}")
"""


def test_slow_imports_before_the_first_step_are_no_hang(tmp_path):
    flags = "--ranks 1 --hang-after 4s --exit-on-hang"
    process, result = watch(tmp_path, flags, PYTHON, "-c", SLOW_IMPORTS)
    assert (process.returncode, result.job.stall) == (0, None), process.stderr


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["watch", "--", "A=1", "python"], "put env in front"),
        (["tune", "--", "python train.py"], "leave out the quotes"),
        (["predict", "job.json"], "use --from FILE"),
    ],
)
def test_a_common_mistake_gets_its_own_fix(words, fix):
    status, _, errors = command(*words)
    assert (status, fix in errors) == (2, True), errors


def test_no_thread_of_the_recorder_runs_while_python_shuts_down(tmp_path):
    code = "import atexit, threading; atexit.register(lambda: print(threading.active_count()))\n"
    process, _ = watch(tmp_path, "--ranks 1", PYTHON, "-c", f"{code}import torch")
    assert process.stdout == "1\n"


BRIEFLY_SILENT = """
import ctypes, os, pathlib, torch
ctypes.PyDLL(None).sleep(3)  # holds the GIL
print([each.read_text() for each in pathlib.Path(os.environ["GRADWIRE_WATCH"]).glob("*.stacks")])
"""


def test_a_rank_that_is_briefly_silent_is_not_signalled_for_its_stacks(tmp_path):
    process, _ = watch(tmp_path, "--ranks 1", PYTHON, "-c", BRIEFLY_SILENT)
    assert process.stdout == "['']\n"
