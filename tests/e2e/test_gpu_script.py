"""The script behind `make gpu`, which no machine of CI can run on a GPU."""

import os
import subprocess
import sys

from support import ROOT


def _run(*command, **options):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280, **options)


def test_every_case_passes_on_the_cpu():
    done = _run(sys.executable, "tests/gpu.py", "--device", "cpu", "--cores", "4")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed   the engine on 4 ranks" in done.stdout
    assert "not run  the engine on 8 ranks (there are 4 cores)" in done.stdout
    assert done.stdout.endswith("21 passed, 0 failed, 11 not run\n")


def test_without_a_gpu_it_says_so_and_fails():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = _run("make", "gpu", f"GPU_PYTHON={sys.executable}", env=hidden)
    assert done.returncode != 0
    assert "There is no GPU" in done.stderr
    assert "passed" not in done.stdout
