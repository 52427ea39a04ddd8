"""The user's creator and loss may call torch.distributed, as they do under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from made_up import command
from support import PRIVATE_NETWORK, gradwire

from gradwire import load_result
from gradwire.models.resolve import load_shapes

# It remembers the job from the time of its import, as many scripts' helpers do.
JOB = """
import os
import torch.distributed as dist

RANK, SIZE = dist.get_rank(), int(os.environ["WORLD_SIZE"])
"""

OWN = """
import os, torch, gradwire
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from own_job import RANK, SIZE

def create(worker, device):
    dist.init_process_group("gloo")
    assert (RANK, SIZE) == (worker, dist.get_world_size())
    assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(worker)
    names = [None] * SIZE
    dist.all_gather_object(names, worker, group=dist.new_group([*range(SIZE)]))
    assert names == [*range(SIZE)]
    rows = [torch.full((4,), float(index), device="cpu") for index in range(12)]
    batches = DataLoader(rows, 12, sampler=DistributedSampler(rows))

    def loss(module, batch):
        # The ranks' shares make up the data set, and no rank of another job adds to it.
        total = batch[:, 0].sum()
        dist.all_reduce(total)
        assert total == 66, total
        return module(batch).square().mean()

    module = torch.nn.Linear(4, 2)
    return gradwire.Replica(module, torch.optim.SGD(module.parameters(), 1e-4), batches, loss)

def of_two_ranks():
    dist.broadcast(torch.zeros(1), src=1, group=dist.new_group([0, 1]))
    return torch.nn.Linear(4, 2)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "own_job.py").write_text(JOB)
    return tmp_path


def _batches(folder):
    """Return the strategy, ranks and batch sizes of each training row, all of which must be ok."""
    result = load_result(folder / "a.json")
    rows = [row for row in result.measurements if row.benchmark == "train"]
    assert result.complete
    assert {row.status for row in rows} == {"ok"}
    return {(row.settings["strategy"], row.ranks, *row.batch_sizes[0][0][0]) for row in rows}


def test_every_strategy_in_jobs_of_two_sizes_on_torchruns_processes(folder):
    strategies = ["ps", "allreduce", "simple", "ddp", "zero", "none"]
    flags = f"--strategy {','.join(strategies)} --num-workers 1,2 --iters 1 --out a.json"
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    train = ["-m", "gradwire", "train", "--model", "own.py:create", *flags.split()]
    run = subprocess.run(
        [*PRIVATE_NETWORK, *torchrun, "--master-addr=127.0.0.1", *train],
        capture_output=True,
        text=True,
        timeout=280,
        cwd=folder,
    )
    assert run.returncode == 0, run.stderr
    assert _batches(folder) == {
        (strategy, *job) for strategy in strategies for job in [(1, 12), (2, 6, 6)]
    }


def test_a_survey_whose_strategies_share_their_processes(folder):
    flags = "survey --backend gradwire --budget 1s"
    run = gradwire(*flags.split(), "--model", "own.py:create", "--out", "a.json", cwd=folder)
    assert run.returncode == 0, run.stderr
    assert {("ps", 2, 6, 6), ("ddp", 2, 6, 6)} <= _batches(folder)


def test_a_model_that_is_built_only_for_its_shapes(folder):
    def state():
        variables = [*map(os.getenv, ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GLOO_SOCKET_IFNAME"))]
        return variables, sys.excepthook, dist.init_process_group

    before = state()
    assert load_shapes(f"{folder}/own.py:create").counts == [8, 2]
    assert load_shapes(f"{folder}/own.py:of_two_ranks", ranks=2).counts == [8, 2]
    status, _, errors = command("predict", "--model", f"{folder}/own.py:create", "--hosts", 1)
    assert status == 0, errors
    assert not dist.is_initialized()
    assert state() == before
