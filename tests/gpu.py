"""Checks all CUDA code that one GPU can run, in under 10 minutes and with no network.

`make gpu` runs this. It prints what ran and what could not, and fails if a case fails or if there
is no GPU. With `--device cpu` the same cases run on the CPU, which tests this script itself.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# No case starts later than this, and none may take longer than the time that then remains.
LAST_START_SECONDS, CASE_SECONDS = 450, 120


def _describe_gpu():
    """Returns the GPU's name, or exits with the reason why there is none."""
    if not importlib.util.find_spec("torch"):
        sys.exit(f"{sys.executable} has no torch; run: make gpu GPU_PYTHON=a-python-with-torch")
    # Every rank then gets the same GPU, however many the machine has.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"There is no GPU: torch {torch.__version__} sees none. Nothing was checked.")
    return f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}"


def _make_importable():
    """Builds Gradwire into build/gpu if this Python lacks it. Nothing is downloaded."""
    folders = [str(ROOT / "tests" / kind) for kind in ("", "distributed")]
    if not importlib.util.find_spec("gradwire"):
        folders.append(str(ROOT / "build/gpu"))
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        install = ["pip", "install", "--quiet", "--upgrade", *offline, "--target", folders[-1]]
        if subprocess.run([sys.executable, "-m", *install, ROOT], timeout=300).returncode:
            sys.exit("Gradwire did not build; install scikit-build-core, nanobind, cmake and g++")
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])


def _attempt(case):
    """Returns "passed" or "FAILED", and prints the traceback of a failure."""
    try:
        case.run()
    except Exception:
        traceback.print_exc()
        return "FAILED"
    return "passed"


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cores", type=int, help="run the engine on up to this many ranks")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    flags = parser.parse_args()
    print("On", _describe_gpu() if flags.device == "cuda" else "the CPU alone", flush=True)
    _make_importable()
    try:
        from gpu_cases import Cases
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is missing; install it, or put it on PYTHONPATH")

    counts = {"passed": 0, "FAILED": 0, "not run": 0}
    with Cases(flags.device, flags.cores, CASE_SECONDS) as cases:
        for case in (each for each in cases if flags.only in each.name):
            start = time.monotonic()
            if case.cannot:
                outcome, detail = "not run", case.cannot
            elif start - began > LAST_START_SECONDS:
                outcome, detail = "FAILED", "no time was left for it"
            else:
                outcome, detail = _attempt(case), f"{time.monotonic() - start:.0f} s"
            counts[outcome] += 1
            print(f"{outcome:8} {case.name} ({detail})", flush=True)
    print("{passed} passed, {FAILED} failed, {not run} not run".format_map(counts))
    return 1 if counts["FAILED"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
