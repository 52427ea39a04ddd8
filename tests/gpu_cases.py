"""The cases of `make gpu`. On the CPU, Gloo stands in for NCCL."""

import copy
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from contract import CHECKS
from test_backend import _join
from test_contract import ALGORITHMS, run_algorithm, run_check
from test_random_loops import run_loops
from torch import nn

from gradwire import (
    DistributedOptimizer,
    DistributedSGD,
    GradwireError,
    Plan,
    Replica,
    UsageError,
    load_result,
)
from gradwire.comm.connect import connect
from gradwire.comm.quantization import codec
from gradwire.hooks import QuantizedState, quantized_hook
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.pool import LocalPool
from gradwire.tracing.recorder import StepRecorder
from gradwire.training.strategies.ddp import mark_time
from gradwire.training.strategies.registry import OURS, lossless

JOBS = Path(__file__).parent / "jobs"
NEEDS_MORE = {
    "NCCL over NVLink or RDMA, and the speed of anything": "it needs a GPU for each rank",
    "transfer, matmul and doctor's link from each GPU": "they need two GPUs",
}


class Case(NamedTuple):
    name: str
    run: Callable[[], None] | None
    # Why it cannot run here, if it cannot.
    cannot: str | None = None


def _with_batch_norm(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Linear(300, 8)).to(device)


def act_as_own_host(place):
    """NCCL refuses two ranks of one host on one GPU. As two hosts they talk over loopback."""
    os.environ["NCCL_HOSTID"] = f"host{place.group.rank}"


def run_checked_loops(place, strategy, seeds, backend):
    """Each loop ends with a fault on one rank, which a GPU would notice only in a later step."""
    with mock.patch("gradwire.training.checks.replicas._FULL_CHECK_STEPS", 1):
        return run_loops(place, strategy, seeds, backend)


def train_in_mixed_precision(place, strategy, backend):
    """With buffers, autocast and 16-bit gradients on the wire."""
    rank, size = _join(place)
    device = place.group.device
    net = _with_batch_norm(device)
    alone = copy.deepcopy(net)
    plan = Plan(strategy=strategy, backend=backend, wire_dtype="bfloat16")
    wrapped = DistributedOptimizer(torch.optim.SGD(net.parameters(), 0.1), net, plan=plan)
    plain = torch.optim.SGD(alone.parameters(), 0.1)
    for batches in torch.randn(3, size, 16, 8).to(device):
        for model, optimizer, own in ((net, wrapped, [rank]), (alone, plain, range(size))):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss = sum(model(batches[each]).float().square().mean() for each in own)
            (loss / len(own)).backward()
            optimizer.step()
    torch.testing.assert_close([*net.parameters()], [*alone.parameters()], rtol=0, atol=5e-3)
    flat = torch.cat([each.flatten().double().cpu() for each in net.state_dict().values()])
    dist.broadcast(first := flat.clone(), 0)
    assert torch.equal(flat, first)


def train_with_ddp(place):
    """On the backend "gradwire", which hands CUDA tensors to its inner Gloo."""
    rank, size = _join(place)
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).double().to(place.group.device)
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for batches in torch.randn(3, size, 4, 8, dtype=torch.float64).to(place.group.device):
        ddp(batches[rank]).square().mean().backward()
        alone(batches).square().mean().backward()
    gradients = ([each.grad for each in model.parameters()] for model in (ddp, alone))
    torch.testing.assert_close(*gradients)


def quantize_on_the_device(place):
    """The device's codec must give the bits that the C++ core gives on the CPU."""
    for bits in (8, 4):
        on_cpu = torch.randn(100, 256) * torch.logspace(-20, 20, 100).unsqueeze(1)
        on_cpu[3, 5] = torch.inf
        on_device = on_cpu.to(place.group.device, copy=True)
        encoded = codec.plain_quantize_(on_device, bits)
        assert torch.equal(encoded.cpu(), codec.quantize_(on_cpu, bits))
        codec.plain_dequantize(encoded, on_device, bits, add=True)
        codec.dequantize(encoded.cpu(), on_cpu, bits, add=True)
        torch.testing.assert_close(on_device.cpu(), on_cpu, rtol=0, atol=0, equal_nan=True)


def train_with_lossy_options(place, backend):
    """The hook, and diloco with a period of one, must both stay close to the mean gradient."""
    rank, size = _join(place)
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 8)).to(place.group.device)
    group, outer = dist.new_group(backend=backend), copy.deepcopy(alone)
    hooked = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), process_group=group)
    hooked.register_comm_hook(QuantizedState(group), quantized_hook)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (alone, hooked, outer)]
    plan = Plan(strategy="diloco", backend=backend, sync_every=1, outer_lr=1, outer_momentum=0)
    optimizers[2] = DistributedOptimizer(optimizers[2], outer, plan=plan)
    scaler = torch.amp.GradScaler(place.group.device.type, growth_interval=1)
    for batches in torch.randn(4, size, 16, 8).to(place.group.device):
        outputs = alone(batches), hooked(batches[rank]), outer(batches[rank])
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            scaler.scale(output.square().mean()).backward()
            scaler.step(optimizer)
        scaler.update()
    for model in (hooked, outer):
        torch.testing.assert_close([*model.parameters()], [*alone.parameters()], rtol=0, atol=1e-4)


def train_without_stalls(place, strategy):
    """A step in bfloat16 must not make the host wait for the device."""
    _join(place)
    device = place.group.device
    net = _with_batch_norm(device).bfloat16()
    plan = Plan(strategy=strategy, bucket_bytes=1000)
    optimizer = DistributedOptimizer(
        torch.optim.AdamW(net.parameters(), fused=True), net, plan=plan
    )
    debug_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    try:
        for batch in torch.randn(4, 16, 8).to(device, torch.bfloat16):
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            debug_mode("error")  # the first step may wait
    finally:
        debug_mode("default")
    optimizer.consolidate_state_dict()
    moments = [each["exp_avg"] for each in optimizer.state_dict()["state"].values()]
    assert {each.device.type for each in moments} == {"cpu" if strategy == "ps" else device.type}
    optimizer.close()


def train_with_sync_batch_norm(place):
    rank, size = _join(place)
    alone = _with_batch_norm(place.group.device)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    batches = torch.randn(size, 16, 8).to(place.group.device)
    expected = alone(batches.flatten(0, 1)).view(size, 16, 8)[rank]
    torch.testing.assert_close(synced(batches[rank]), expected, rtol=0, atol=1e-4)


def use_nccl_beside_the_engine(place):
    """Before torch 2.14 such a group must refuse CUDA tensors."""
    _join(place)
    group, one = dist.new_group(backend="cpu:gradwire,cuda:nccl"), torch.ones(1)
    dist.all_reduce(one, group=group)
    with nullcontext() if torch.__version__ >= "2.14" else pytest.raises(UsageError, match="CUDA"):
        dist.all_reduce(one.cuda(), group=group)
    dist.destroy_process_group(group)


def check_nccl_and_events(place):
    """NCCL must be bound to its GPU, and a mark must lie after the kernels queued before it."""
    comm = connect("nccl", place.group.with_prefix("bound"))
    assert comm._backend.bound_device_id == place.group.device
    assert re.fullmatch(r"NCCL 2\.\d+\.\d+", comm.path(torch.float32))
    comm.close()
    recorder = StepRecorder()
    launched = recorder.now()
    torch.cuda._sleep(10**9)  # cycles
    assert mark_time(recorder, place.group.device)() > launched + 0.1


def refuse_a_module_on_the_cpu():
    with pytest.raises(GradwireError, match="module is on the CPU"):
        DistributedSGD(partial(_replica, "cpu"), num_workers=1, gpu=True)


def _replica(device, *_):
    module = _with_batch_norm(device).append(nn.Dropout())
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    batches = [*torch.randn(5, 16, 8).to(device)]
    return Replica(module, optimizer, batches, lambda m, x: m(x).square().mean(), max_grad_norm=1)


class Cases:
    """The cases in order. Ranks are started once for all cases that can share them."""

    def __init__(self, device, cores, seconds):
        self._device, self._seconds = device, seconds
        self._cores = cores or len(os.sched_getaffinity(0))
        self._key = self._pool = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._pool:
            self._pool.close()

    def _call(self, ranks, function, *args, device=None):
        key = ranks, device or self._device
        if key != self._key or self._pool.ended:
            self.__exit__()
            # The launcher waits one and a half times as long for a rank that is silent.
            launch = LaunchConfig(ranks=ranks, timeout=self._seconds / 2, device=key[1])
            self._key, self._pool = key, LocalPool(launch)
            self._pool.call(act_as_own_host)
        return self._pool.call(function, *args)

    def _collectives(self, ranks, backend, device=None):
        for name in CHECKS:
            if (backend, name) != ("nccl", "tags_match_in_any_order"):  # NCCL has no tags
                assert self._call(ranks, run_check, backend, name, device=device) == [*range(ranks)]

    def _algorithms(self, ranks, backend):
        for algorithm in ALGORITHMS:
            found = self._call(ranks, run_algorithm, backend, algorithm, ["every_length"])
            assert found == [*range(ranks)]

    def _strategy(self, ranks, backend, strategy):
        endings = self._call(ranks, run_checked_loops, strategy, [1, 2, 4, 5, 7, 8], backend)
        assert endings == [["trained"] * 6] * ranks
        self._call(ranks, train_in_mixed_precision, strategy, backend)

    def _resume(self):
        create = partial(_replica, self._device)
        with (
            tempfile.TemporaryDirectory() as folder,
            DistributedSGD(create, num_workers=1, gpu=self._device == "cuda") as sgd,
        ):
            sgd.step()
            sgd.save_checkpoint(path := Path(folder, "run.ckpt"))
            losses = [sgd.step(fetch_stats=True)["loss"] for _ in range(3)]
            assert sgd.restore_checkpoint(path) == 1
            torch.testing.assert_close([sgd.step(True)["loss"] for _ in range(3)], losses)
            where = sgd.for_model(lambda replica: next(replica.module.parameters()).device.type)
            assert where == self._device

    def _gradwire(self, folder, *words, **variables):
        """Runs a command that must succeed, and returns it and the result that it wrote."""
        command = [sys.executable, "-m", "gradwire", words[0], "--out", "result.json", *words[1:]]
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=self._seconds,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done, load_result(Path(folder, "result.json"))

    def _command(self, *words):
        with tempfile.TemporaryDirectory() as folder:
            done, result = self._gradwire(folder, *words, "--device", self._device, "--ranks", "1")
        assert {each.status for each in result.measurements} == {"ok"}, done.stdout

    def _watch(self, ranks, backend):
        """Checks that `watch` profiles the device, and that `import` reads a real trace of it."""
        job = [sys.executable, JOBS / "profiled.py", "--device", self._device, "--backend", backend]
        with tempfile.TemporaryDirectory() as folder:
            for words in (
                ["watch", "--ranks", str(ranks), "--", *job, "--profile-from", "16"],
                ["import", "traces"],
            ):
                done, result = self._gradwire(folder, *words, GRADWIRE_WATCH_PROFILE="always")
                assert result.job.profiled, done.stdout + done.stderr
                assert (result.job.ranks[0].device is not None) == (self._device == "cuda")
                if ranks > 1:
                    # With NCCL the host runs ahead, so the GPU hides part of the loader's 0.1 s.
                    least = 0.08 if backend == "nccl" else 0.09
                    assert result.job.ranks[1].breakdown["data"] >= least
                    assert [(each.id, each.ranks) for each in result.findings] == [
                        ("straggler", (1,))
                    ]

    def _far_behind(self, command, ranks, way, steps):
        """Runs a job whose GPU is far behind its host. Returns what it printed, and the result."""
        job = ["--ranks", str(ranks), "--", sys.executable, JOBS / "gpu_bound.py", way, str(steps)]
        with tempfile.TemporaryDirectory() as folder:
            done, result = self._gradwire(folder, *command.split(), *job)
        return done.stdout, result

    def _watch_far_behind(self):
        # DDP itself waits for the GPU in its first ten steps, so the second profile is the test.
        printed, result = self._far_behind("watch", 1, "ddp", 200)
        assert result.job.measured_steps == 10
        assert result.job.step_seconds == pytest.approx(float(printed), rel=0.1)

    def _tune_far_behind(self):
        printed, _ = self._far_behind("watch", 2, "by hand", 30)
        _, result = self._far_behind("tune --yes --budget 1s", 2, "by hand", 300)
        assert result.measurements[0].seconds.median == pytest.approx(float(printed), rel=0.2)

    def _exit_far_behind(self):
        printed, _ = self._far_behind("watch", 2, "ps", 20)
        assert float(printed) > 0

    def __iter__(self):
        only_cuda = None if self._device == "cuda" else "it needs a GPU"
        alone = "gloo" if only_cuda else "nccl"
        for ranks, backend in dict.fromkeys([(1, alone), (2, "gloo"), (2, alone)]):
            on = f"{backend} on {'1 rank' if ranks == 1 else '2 ranks of one device'}"
            yield Case(f"{on}: collectives", partial(self._collectives, ranks, backend))
            yield Case(f"{on}: all-reduce algorithms", partial(self._algorithms, ranks, backend))
            for strategy in lossless(OURS):
                run = partial(self._strategy, ranks, backend, strategy)
                yield Case(f"{on}: the strategy {strategy} against one process", run)
            if ranks > 1:
                run = partial(self._call, ranks, train_with_lossy_options, backend)
                yield Case(f"{on}: the hook and diloco", run)
            run = partial(self._watch, ranks, backend)
            yield Case(f"{on}: watch and import profile the device", run)
        for name, run in (
            ("watch gives the GPU's step", self._watch_far_behind),
            ("tune compares the GPU's steps", self._tune_far_behind),
            ("a rank that exits first finishes its collectives", self._exit_far_behind),
        ):
            yield Case(f"far behind its host: {name}", run, only_cuda)
        yield Case("DDP on the backend gradwire, 2 ranks", partial(self._call, 2, train_with_ddp))
        yield Case("the codec of int8 and int4", partial(self._call, 2, quantize_on_the_device))
        yield Case("DistributedSGD resumes from a checkpoint", self._resume)
        run = partial(self._call, 2, train_with_sync_batch_norm)
        yield Case("SyncBatchNorm on the backend gradwire, 2 ranks", run, only_cuda)
        for strategy in ("allreduce", "ps"):
            run = partial(self._call, 1, train_without_stalls, strategy)
            yield Case(f"{strategy} never stalls the host, consolidates and closes", run)
        for name, run in (
            ("NCCL's device and version, and CUDA events", check_nccl_and_events),
            ("the group cpu:gradwire,cuda:nccl", use_nccl_beside_the_engine),
        ):
            yield Case(name, partial(self._call, 1, run), only_cuda)
        yield Case("a module left on the CPU is refused", refuse_a_module_on_the_cpu, only_cuda)
        for words in (
            f"allreduce --sizes 1KiB,1MiB --backend {alone} --iters 2",
            f"train --model mlp-small --strategy ps,ddp,zero,fsdp --backend {alone} --iters 2",
        ):
            yield Case(f"gradwire {words.split()[0]}", partial(self._command, *words.split()))
        for ranks in (4, 8, 16):
            cannot = None if ranks <= self._cores else f"there are {self._cores} cores"
            run = partial(self._collectives, ranks, "gradwire", "cpu")
            yield Case(f"the engine on {ranks} ranks", run, cannot)
        for name, reason in NEEDS_MORE.items():
            yield Case(name, None, reason)
