"""Helpers that several test files share."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.distributed import FileStore
from warm import REAL

from gradwire.comm.group import Group
from gradwire.training.checkpoint.format import Reader

ROOT = Path(__file__).parents[1]
GRADWIRE = str(Path(sys.executable).with_name("gradwire"))
COLD_GRADWIRE = str(REAL / "gradwire")
OPEN_MPIEXEC = str(ROOT / "build/openmpi/bin/mpiexec")
# Runs the command that follows in a network of its own, which holds only loopback.
PRIVATE_NETWORK = ["unshare", "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

_context = multiprocessing.get_context("forkserver")
_context.set_executable(sys.executable)
_context.set_forkserver_preload(["torch._dynamo", "pytest", "gradwire.backend.group", "support"])


def _rank_main(function, rank, size, folder, timeout, args, pipe):
    torch.set_num_threads(1)
    group = Group(rank, size, FileStore(f"{folder}/store", -1), timeout, torch.device("cpu"))
    try:
        pipe.send(("value", function(group, *args)))
    except BaseException:
        pipe.send(("error", traceback.format_exc()))


def run_ranks(size, function, *args, timeout=30):
    """Each rank's value, or the exit status of one that died.

    Unlike the launcher this leaves the others running when one rank dies, so that a test can
    see what they do about it.
    """
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        try:
            for rank in range(size):
                ours, theirs = _context.Pipe()
                arguments = (function, rank, size, folder, timeout, args, theirs)
                ranks.append((_context.Process(target=_rank_main, args=arguments), ours))
                ranks[-1][0].start()
                theirs.close()
            return [_outcome(process, pipe) for process, pipe in ranks]
        finally:
            for process, _ in ranks:
                process.kill()
                process.join(10)


def _outcome(process, pipe):
    assert pipe.poll(200), "a rank hangs"
    try:
        kind, value = pipe.recv()
    except EOFError:
        process.join(10)
        return process.exitcode
    assert kind == "value", value
    return value


def raised(function, *args):
    """The class and text of the exception, and the time at which it came."""
    try:
        function(*args)
    except BaseException as error:
        return type(error).__name__, str(error), time.monotonic()
    raise AssertionError("nothing was raised")


def gradwire(*args, cold=False, **options):
    command = [COLD_GRADWIRE if cold else GRADWIRE, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def random_tensor(seed, count, dtype):
    """Small whole numbers, whose sums and products are exact in every type."""
    low = 0 if dtype == torch.uint8 else -2
    return torch.tensor(np.random.default_rng(seed).integers(low, 3, count, np.int8), dtype=dtype)


def reference(tensors, op):
    """The plain version of every reduction: in rank order, in a wide type, rounded once."""
    dtype = tensors[0].dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    step = {"min": torch.minimum, "max": torch.maximum, "product": torch.mul}.get(op, torch.add)
    total = tensors[0].to(wide)
    for tensor in tensors[1:]:
        total = step(total, tensor.to(wide))
    if op == "avg":
        count = torch.full_like(total, len(tensors))
        total = total.div(count, rounding_mode=None if dtype.is_floating_point else "trunc")
    return total.to(dtype)


def assert_same(actual, expected, what=""):
    plain = type(actual) is type(expected) is torch.Tensor and not actual.is_sparse
    if plain and actual.dtype == expected.dtype and torch.equal(actual, expected):
        return  # many times as quick
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


# A user's file of models whose data loaders sleep.
SLOW_LOADERS = """
import time, torch, gradwire

class Slow:
    def __init__(self, seconds):
        self.seconds = seconds
    def __iter__(self):
        time.sleep(self.seconds)
        yield torch.ones(5, 3)

def replica(seconds):
    module = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    return gradwire.Replica(module, optimizer, Slow(seconds), lambda m, x: m(x).square().sum())

late = lambda worker, device: replica(0.03 * worker)
very_late = lambda worker=0, device=0: replica(0.1 * worker)
loading = lambda worker, device: replica(0.1)
"""


def decode_checkpoint(data, name):
    """Returns the state in a whole checkpoint file."""
    reader = Reader(name)
    reader.add(data)
    return reader.finish()
