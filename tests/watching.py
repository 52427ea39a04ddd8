"""Runs `gradwire watch` for the tests.

A job on PYTHON or TORCHRUN starts as a user's does, and the recorder has to wait for it to import
torch. One on WARM_PYTHON or WARM_TORCHRUN has torch loaded, which saves seconds for each rank.
"""

import os
import subprocess
import sys

from support import COLD_GRADWIRE, PRIVATE_NETWORK, ROOT
from warm import REAL

from gradwire import load_result

PYTHON, WARM_PYTHON = str(REAL / "python"), sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
WARM_TORCHRUN = [WARM_PYTHON, *TORCHRUN[1:]]
PLANTED = ROOT / "benchmarks/planted.py"
FRAMEWORKS, STALLS = (ROOT / f"tests/jobs/{name}.py" for name in ("frameworks", "stalls"))
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def run(folder, *words, **variables):
    """Runs a command in a private network, since a job's store listens on every interface."""
    return subprocess.run(
        [*PRIVATE_NETWORK, *map(str, words)],
        cwd=folder,
        env=os.environ | ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )


def watch(folder, flags, *command, **variables):
    """Returns the finished process, and the result that it wrote."""
    words = [COLD_GRADWIRE, "watch", "--out", "job.json", *flags.split(), "--", *command]
    process = run(folder, *words, **variables)
    assert "no longer" not in process.stderr, process.stderr
    assert (folder / "job.json").exists(), process.stderr
    return process, load_result(folder / "job.json")


def named(findings):
    """Returns the id and the ranks of each finding."""
    return [(each.id, [*each.ranks]) for each in findings]


def line_of(script, text):
    """Returns the site, as in `train.py:41`, of the script's first line that holds `text`."""
    lines = script.read_text().splitlines()
    return f"{script.name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"
