"""Tests DistributedSGD and its checkpoints, used as a script uses them."""

import os
import subprocess
import sys
from functools import partial

import psutil
import pytest
import system_packages
import torch
from support import PRIVATE_NETWORK, ROOT, assert_same, decode_checkpoint, running
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from gradwire import DistributedSGD, RankError, Replica, UsageError
from gradwire.training.checkpoint.state import check_fits
from gradwire.training.replica import BatchIterator

DATA = torch.randn(20, 6, 3, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def _loss(module, batch):
    return (module(batch) - batch.sum(-1, keepdim=True)).square().mean()


def _replica(batches, seed=0, noisy=False):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(9), nn.Dropout()] if noisy else []
    module = nn.Sequential(nn.Linear(5, 9), *middle, nn.Tanh(), nn.Linear(9, 1)).double()
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 12])
    return Replica(module, optimizer, batches, _loss, scheduler, max_grad_norm=0.5)


def _weights(replica):
    return replica.module.state_dict()


def _train_in_one_process(batches):
    replica, losses = _replica(None), []
    for batch in batches:
        replica.optimizer.zero_grad()
        (loss := _loss(replica.module, batch)).backward()
        nn.utils.clip_grad_norm_(replica.module.parameters(), 0.5)
        replica.optimizer.step()
        replica.scheduler.step()
        losses.append(loss.item())
    return _weights(replica), losses


@pytest.mark.parametrize(
    ("workers", "devices", "options"),
    [
        (3, 2, {"strategy": "simple", "all_reduce_alg": "xring"}),
        (1, 2, {"strategy": "allreduce"}),
        (2, 2, {"grad_shard_bytes": 64}),
    ],
)
def test_it_matches_one_process_on_the_joined_batch(workers, devices, options):
    def creator(worker, device):
        rank = worker * devices + device
        return _replica(DATA[:7, rank], seed=rank)  # which has to start again twice

    weights, losses = _train_in_one_process(DATA[:7, : workers * devices].repeat(3, 1, 1, 1)[:20])
    with DistributedSGD(creator, workers, devices, **options) as sgd:
        sgd.warmup()
        assert sgd.step() is None
        assert [sgd.step(True)["loss"] for _ in range(19)] == pytest.approx(losses[1:], rel=1e-9)
        everyone = sgd.foreach_model(_weights)
        pids = sgd.foreach_model(lambda _: os.getpid())
        assert sgd.foreach_worker(lambda _: os.getpid()) == pids[::devices]
        assert sgd.for_model(lambda _: os.getpid()) == pids[0]
    assert_same(everyone, everyone[:1] * workers * devices)
    torch.testing.assert_close(everyone[0], weights, rtol=0, atol=1e-12)


@pytest.mark.usefixtures("cold")
def test_the_ranks_end_with_the_block():
    with DistributedSGD(_shuffling_replica) as sgd:
        sgd.step()
        processes = [*map(psutil.Process, sgd.foreach_model(lambda _: os.getpid()))]
    assert not any(map(running, processes))
    with pytest.raises(RankError, match="have ended"):
        sgd.step()


def _shuffling_replica(worker, _):
    loader = DataLoader(TensorDataset(DATA[:, worker].flatten(0, 1)), 12, shuffle=True)
    replica = _replica(loader, seed=worker, noisy=True)
    replica.loss = lambda module, batch: _loss(module, batch[0])
    return replica


def _steps(sgd, count):
    for _ in range(count):
        sgd.step()
    return sgd.foreach_model(_weights)


def test_resuming_is_the_same_as_never_stopping(tmp_path):
    path = tmp_path / "run.ckpt"
    with DistributedSGD(_shuffling_replica) as sgd:
        saved = _steps(sgd, 7)  # in the second pass over the data
        sgd.save_checkpoint(path)
        uninterrupted = _steps(sgd, 9)
        assert sgd.restore_checkpoint(path) == 7
        assert_same(_steps(sgd, 9), uninterrupted)
    with DistributedSGD(_shuffling_replica, strategy="allreduce") as sgd:
        sgd.restore_checkpoint(path)
        torch.testing.assert_close(_steps(sgd, 9), uninterrupted, rtol=0, atol=1e-7)
    with DistributedSGD(_shuffling_replica, 3) as sgd:
        sgd.restore_checkpoint(path)
        assert_same(sgd.foreach_model(_weights), saved[:1] * 3)
        sgd.save_checkpoint(again := tmp_path / "again.ckpt")
        assert_same(*(_optimizer_in(each) for each in (path, again)))
        assert sgd.step(True)["loss"] > 0


class _StatefulLinear(nn.Linear):
    """Has a versioned state dict, a buffer that grows, and extra state that differs by rank."""

    _version = 2

    def __init__(self):
        super().__init__(5, 5)
        self.last = None
        self.register_buffer("calls", torch.zeros(0))

    def forward(self, batch):
        shift, self.last = self.last, batch.detach().mean(0)
        self.calls = torch.zeros(len(self.calls) + 1)
        return super().forward(batch if shift is None else batch - shift / len(self.calls))

    def get_extra_state(self):
        return self.last

    def set_extra_state(self, state):
        self.last = state

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        self.calls = state[f"{prefix}calls"].clone()
        if metadata.get("version") != 2:
            state[f"{prefix}weight"] = -state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, metadata, *others)


def _unusual_replica(worker, _, order=1, apart=False):
    """Returns a replica with a loss's own weight, a loader's own generator, and any order."""
    torch.manual_seed(0)
    module = nn.Sequential(_StatefulLinear(), nn.Tanh(), nn.Linear(5, 5)).double()
    scale = nn.Parameter(torch.ones((), dtype=torch.float64))
    parameters = [*module.parameters(), scale][::order]
    groups = [{"params": parameters[:2]}, {"params": parameters[2:]}] if apart else parameters
    generator = torch.Generator().manual_seed(worker)
    loader = DataLoader(DATA[:, worker].flatten(0, 1), 12, shuffle=True, generator=generator)
    optimizer = torch.optim.Adam(groups, 0.01)
    return Replica(module, optimizer, loader, lambda m, batch: _loss(m, batch * scale))


def _schedule(replica, phases=2):
    parts = [lr_scheduler.ExponentialLR(replica.optimizer, 0.9) for _ in range(phases)]
    replica.scheduler = lr_scheduler.ChainedScheduler(parts)


def _replace_optimizer(replica):
    replica.optimizer = torch.optim.SGD(replica.module.parameters())
    _schedule(replica)


def test_a_checkpoint_holds_all_that_training_depends_on(tmp_path):
    with DistributedSGD(_unusual_replica) as sgd:
        sgd.save_checkpoint(tmp_path / "0")
        middle = _steps(sgd, 7)
        sgd.save_checkpoint(tmp_path / "7")
        uninterrupted = _steps(sgd, 7)
        sgd.restore_checkpoint(tmp_path / "0")
        assert_same(_steps(sgd, 7), middle)
        with pytest.raises(UsageError, match="optimizer cannot be replaced"):
            sgd.foreach_model(_replace_optimizer)
        assert sgd.foreach_model(lambda replica: replica.scheduler) == [None, None]
        sgd.foreach_model(_schedule)
        sgd.save_checkpoint(tmp_path / "phases")
        sgd.foreach_model(partial(_schedule, phases=1))
        with pytest.raises(UsageError, match=r"Scheduler\(ExponentialLR, ExponentialLR\), and"):
            sgd.restore_checkpoint(tmp_path / "phases")
        sgd.foreach_model(lambda replica: replica.module[0].set_extra_state(lambda: 0))
        with pytest.raises(UsageError, match="cannot hold the function"):
            sgd.save_checkpoint(tmp_path / "function")
        assert sgd.foreach_model(lambda replica: len(replica.batches)) == [5, 5]
    with DistributedSGD(lambda worker, _: _unusual_replica(worker, _, order=2 * worker - 1)) as sgd:
        sgd.restore_checkpoint(tmp_path / "7")
        assert_same(_steps(sgd, 7), uninterrupted)
    state = decode_checkpoint((tmp_path / "7").read_bytes(), "it")
    ours = _unusual_replica(0, None, apart=True)
    state["optimizer"]["names"] = [
        ["0.weight", "2.bias"],
        ["0.bias", "2.weight", "the optimizer's parameter 0"],
    ]
    with pytest.raises(UsageError, match=r"0\.bias in group 1, and the replica 0"):
        check_fits(ours, state)


@pytest.mark.parametrize("saved_at", [2, 8])
def test_the_data_position_is_restored_with_persistent_workers(saved_at):
    def batch_iterator():
        return BatchIterator(
            DataLoader(range(6), shuffle=True, num_workers=1, persistent_workers=True)
        )

    first, second = batch_iterator(), batch_iterator()
    for _ in range(saved_at):
        first.take()
    position = first.state_dict()
    rest = [first.take() for _ in range(4)]
    second.load_state_dict(position)
    assert [second.take() for _ in range(4)] == rest


def _optimizer_in(path):
    from safetensors.torch import load_file

    state = {name: each for name, each in load_file(path).items() if name.startswith("optimizer")}
    assert state
    return state


def test_usage_errors_keep_the_weights_and_a_failure_names_its_rank(tmp_path):
    path = tmp_path / "run.ckpt"
    with DistributedSGD(_shuffling_replica) as sgd:
        sgd.step()
        sgd.save_checkpoint(path)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    (tmp_path / "newer").write_bytes(path.read_bytes().replace(b'format\\": 1', b'format\\": 9'))
    torch.save({}, tmp_path / "pickle")

    def other_scheduler(worker, device):
        replica = _shuffling_replica(worker, device)
        replica.scheduler = torch.optim.lr_scheduler.ExponentialLR(replica.optimizer, 0.9)
        return replica

    with DistributedSGD(other_scheduler, 1) as sgd, pytest.raises(UsageError, match="MultiStepLR"):
        sgd.restore_checkpoint(path)

    def creator(worker, _):
        return _replica([DATA[0, 0], DATA[0, 0, :, : 5 - worker]])

    with DistributedSGD(creator) as sgd:
        before = _steps(sgd, 1)
        for name, text in [
            ("run.ckpt", "restore into the model that saved it"),
            ("cut", "damaged"),
            ("newer", "upgrade gradwire"),
            ("pickle", "no checkpoint"),
            ("absent", "No such file"),
        ]:
            with pytest.raises(UsageError, match=text):
                sgd.restore_checkpoint(tmp_path / name)
        with pytest.raises(UsageError, match="cannot write"):
            sgd.save_checkpoint(tmp_path / "absent/run.ckpt")
        with pytest.raises(RankError, match=r"(?s)rank 0: ZeroDivisionError.*in <lambda>"):
            sgd.foreach_model(lambda _: 1 / 0)
        assert_same(sgd.foreach_model(_weights), before)
        with pytest.raises(RankError, match=r"(?s)rank 1: RuntimeError: .*mat1.*in _loss"):
            sgd.step()


@pytest.mark.usefixtures("cold")
def test_a_dead_worker_is_named():
    with DistributedSGD(_shuffling_replica) as sgd:
        os.kill(sgd.foreach_model(lambda _: os.getpid())[1], 9)
        with pytest.raises(RankError, match="rank 1 was killed"):
            sgd.step()


SCRIPT = """
import os, sys, torch, gradwire

def creator(worker, device):
    module = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    return gradwire.Replica(module, optimizer, [torch.ones(1)], lambda m, x: m(x).square().sum())

plan = gradwire.Plan(strategy="ps", backend="ray")
with gradwire.DistributedSGD(creator, plan=plan, ray_address="local") as sgd:
    first, second = (sgd.step(True)["loss"] for _ in range(2))
    assert abs(second / first - 0.36) < 1e-3
    assert sgd.for_model(lambda _: sys.modules["ray"].get_runtime_context().get_actor_id())
    sgd.save_checkpoint("run.ckpt")
    sgd.step()
    os.fsync = lambda _: os.kill(os.getpid(), 9)
    sgd.save_checkpoint("run.ckpt")
"""


@pytest.mark.usefixtures("cold")
def test_a_script_on_ray_that_is_killed_while_saving_keeps_its_last_checkpoint(tmp_path):
    command = [*PRIVATE_NETWORK, sys.executable, "-c", SCRIPT]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.returncode == -9, run.stderr
    assert decode_checkpoint((tmp_path / "run.ckpt").read_bytes(), "it")["steps"] == 2


def test_the_example_learns_and_resumes(tmp_path):
    command = [sys.executable, ROOT / "examples/fashion_mnist.py", "--checkpoint", tmp_path / "a"]
    command += ["--data", system_packages.fashion_mnist()]
    first, second = (
        subprocess.run([*command, "--epochs", n], capture_output=True, text=True, timeout=200)
        for n in "12"
    )
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert ("Resuming" in first.stdout, "Resuming" in second.stdout) == (False, True)
    assert [line.split(":")[0] for line in second.stdout.splitlines()[1:]] == ["epoch 2"]
    assert float(second.stdout.split()[-1].rstrip("%")) > 83
