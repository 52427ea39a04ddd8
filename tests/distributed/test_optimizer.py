"""Compares DistributedOptimizer with one process that trains on all ranks' batches, in float64."""

import copy
import gc
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import decode_checkpoint
from test_backend import _join
from test_checkpoint import encode
from torch import nn

from gradwire import DistributedOptimizer, MismatchError, Plan, UsageError
from gradwire.training.checkpoint.format import PARTS
from gradwire.training.comm_context import Workers
from gradwire.training.sharding.optimizer import _ELEMENTWISE

STRATEGIES = ["simple", "allreduce", "ps"]
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "AdamW": partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1),
    "fused": partial(torch.optim.AdamW, lr=0.01, fused=True),
    **{
        name: partial(getattr(torch.optim, name), lr=0.001)
        for name in (*_ELEMENTWISE, "Adafactor")
        if name not in ("SGD", "AdamW")
    },
}


class Net(nn.Module):
    """Has tied, frozen, unused, scalar, channels-last and large weights, and a rare branch."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.up, self.down = nn.Linear(12, 2801), nn.Linear(2801, 12)
        self.first, self.tied, self.frozen, self.unused, self.rare = (
            nn.Linear(12, 12) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.double()

    def forward(self, x, rare):
        x = self.frozen(self.first(self.conv(x).flatten(1)).tanh())
        x = self.tied(self.down(self.up(x).tanh())) * self.scale
        return (self.rare(x) if rare else x).square().mean()


def _loss(net, step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    inputs = torch.randn(4, 2, 3, 3, dtype=torch.float64, generator=generator)
    return net(inputs, rare=rank == 0 and step % 3 == 1)


def _groups(net):
    return [
        {"params": [p for p in net.parameters() if p.dim() > 1]},
        {"params": [p for p in net.parameters() if p.dim() <= 1], "lr": 0.02},
    ]


def _models_and_optimizers(rank, optimizer, plan, group=None):
    """Returns this rank's model and wrapped optimizer, and then those of the reference."""
    torch.manual_seed(0)
    reference = Net()
    torch.manual_seed(rank)
    net = Net()
    make = OPTIMIZERS[optimizer]
    wrapped = DistributedOptimizer(make(_groups(net)), net, plan=plan, process_group=group)
    return net, wrapped, reference, make(_groups(reference))


def _reference_backward(reference, step, size):
    (sum(_loss(reference, step, rank) for rank in range(size)) / size).backward()


def _assert_matches_reference(net, reference, tolerance=1e-9):
    """Asserts that the weights are close to the reference's, and identical on all ranks."""
    torch.testing.assert_close(net.state_dict(), reference.state_dict(), rtol=0, atol=tolerance)
    flat = torch.cat([each.flatten() for each in net.state_dict().values()])
    dist.broadcast(first := flat.clone(), 0)
    assert torch.equal(flat, first)


def train(process, optimizer, fields, steps=10, tolerance=1e-9):
    """Trains beside the reference, and compares the gradients, weights and optimizer state."""
    rank, size = _join(process)
    net, wrapped, reference, ref_optimizer = _models_and_optimizers(rank, optimizer, Plan(**fields))
    schedulers = [
        torch.optim.lr_scheduler.StepLR(each, 7, 0.5) for each in (wrapped, ref_optimizer)
    ]
    for step in range(steps):
        wrapped.zero_grad()
        ref_optimizer.zero_grad()
        _loss(net, step, rank).backward()
        _reference_backward(reference, step, size)
        assert [p.grad is None for p in net.parameters()] == [
            p.grad is None for p in reference.parameters()
        ]
        if fields["strategy"] != "ps" and "wire_dtype" not in fields:
            torch.testing.assert_close(net.up.weight.grad, reference.up.weight.grad)
        for each in (wrapped, ref_optimizer, *schedulers):
            each.step()
    _assert_matches_reference(net, reference, tolerance)
    wrapped.consolidate_state_dict()
    ours, theirs = wrapped.state_dict(), ref_optimizer.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-6, atol=20 * tolerance)
    return rank


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("ranks", "hosts"), [(1, ()), (2, ()), (3, ()), (3, (2, 1))])
def test_the_weights_match_one_process(pools, ranks, hosts, strategy, optimizer):
    fields = {"strategy": strategy, "bucket_bytes": 100_000 if optimizer == "SGD" else None}
    assert pools(ranks, emulated=hosts).call(train, optimizer, fields) == [*range(ranks)]


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS][2:])
def test_ps_matches_one_process_with_every_supported_optimizer(pools, optimizer):
    assert pools(3).call(train, optimizer, {"strategy": "ps"}, 5) == [0, 1, 2]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "strategy": "allreduce",
            "backend": "gloo",
            "algorithm": "ps#1:2k:ring",
            "bucket_bytes": 0,
        },
        {"strategy": "allreduce", "algorithm": "native/halving"},
        {"strategy": "ps", "backend": "tcp", "bucket_bytes": 0},
        {"strategy": "ps", "backend": "gloo"},
        *({"strategy": strategy, "wire_dtype": "float16"} for strategy in STRATEGIES),
    ],
    ids=str,
)
def test_other_backends_algorithms_and_wire_types_match_one_process(pools, fields):
    tolerance = 1e-3 if "wire_dtype" in fields else 1e-9
    assert pools(3, emulated=(2, 1)).call(train, "SGD", fields, 4, tolerance) == [0, 1, 2]


def accumulate_clip_and_edit(process, strategy):
    rank, size = _join(process)
    gloo = dist.new_group(backend="gloo")
    net, wrapped, reference, ref_optimizer = _models_and_optimizers(
        rank, "SGD", Plan(strategy=strategy), gloo
    )
    comm = wrapped._context.comm
    for step, unsynced in enumerate([True, False, True, False, None, True]):
        if step % 2:  # and the last step keeps the gradients of the one before
            for each in (
                (net, reference) if step == 1 else (wrapped, ref_optimizer) if step == 3 else ()
            ):
                each.zero_grad(set_to_none=step == 1)
        else:
            wrapped.zero_grad()
            ref_optimizer.zero_grad()
        with mock.patch.object(comm, "all_reduce", wraps=comm.all_reduce) as calls:
            with wrapped.no_sync() if unsynced else nullcontext():
                _loss(net, 10 + step, rank).backward()
            assert calls.called == (not unsynced)
        _loss(net, step, rank).backward()
        _reference_backward(reference, 10 + step, size)
        _reference_backward(reference, step, size)
        norms = (
            wrapped.clip_grad_norm_(0.05),
            nn.utils.clip_grad_norm_(reference.parameters(), 0.05),
        )
        torch.testing.assert_close(*norms)
        for each in (net, reference):
            each.scale.data = each.scale.data + 0.1
            with torch.no_grad():
                each.up.weight.mul_(0.9)
        wrapped.step()
        ref_optimizer.step()
        _assert_matches_reference(net, reference)

    wrapped.zero_grad()  # a rank may have nothing to do in a step
    ref_optimizer.zero_grad()
    if rank == 0:
        _loss(net, 0, 0).backward()
    (_loss(reference, 0, 0) / size).backward()
    wrapped.step()
    ref_optimizer.step()
    _assert_matches_reference(net, reference)

    del wrapped, each  # then its hooks go too, and a backward pass is local again
    gc.collect()
    net.zero_grad()
    _loss(net, 0, rank).backward()
    return net.scale.grad.item()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_accumulating_clipping_and_editing_weights(pools, strategy):
    assert len({*pools(3).call(accumulate_clip_and_edit, strategy)}) == 3


def with_two_wrappers(process):
    rank, size = _join(process)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).double()
    reference = copy.deepcopy(net)
    wrappers = [DistributedOptimizer(torch.optim.SGD(each.parameters()), net) for each in net]
    for inputs in torch.randn(10, size, 2, 512, dtype=torch.float64):
        for model, batch in ((net, inputs[rank]), (reference, inputs)):
            model.zero_grad()
            model(batch).square().mean().backward()
        for ours, theirs in zip(net.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-12)
    for wrapped, layer in zip(wrappers, reference, strict=True):
        norms = wrapped.clip_grad_norm_(1e-3), nn.utils.clip_grad_norm_(layer.parameters(), 1e-3)
        torch.testing.assert_close(*norms)
    return rank


def test_two_wrappers_on_one_module_get_the_mean_and_clip_their_own(pools):
    assert pools(2, emulated=(1, 1)).call(with_two_wrappers) == [0, 1]


def with_batch_norm(process, strategy):
    rank, _ = _join(process)
    torch.manual_seed(rank)
    net = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)).double()
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(net))
    wrapped = DistributedOptimizer(OPTIMIZERS["SGD"](net.parameters()), net, strategy=strategy)
    for inputs in torch.randn(20, 6, 4, dtype=torch.float64):
        for model, optimizer in (
            (net, wrapped),
            (ddp, process.cached(strategy, partial(OPTIMIZERS["SGD"], ddp.parameters()))),
        ):
            optimizer.zero_grad()
            model.train()(inputs).square().mean().backward()
            optimizer.step()
        if rank == 0:
            net.eval()(inputs)
    ddp.eval()(inputs)  # which is when DDP hands out rank 0's buffers
    _assert_matches_reference(net, ddp.module)
    return int(net[1].num_batches_tracked)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batch_norm_matches_ddp_and_one_rank_may_evaluate(pools, strategy):
    assert pools(2).call(with_batch_norm, strategy) == [20, 20]


def whole_tensors_and_closures(process):
    rank, size = _join(process)
    for make, strategy in (
        (partial(torch.optim.LBFGS, max_iter=4), "allreduce"),
        (torch.optim.Muon, "ps"),
    ):
        torch.manual_seed(0)
        net = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(4))).double()
        reference, inputs = copy.deepcopy(net), torch.randn(size, 5, 6, dtype=torch.float64)
        wrapped = DistributedOptimizer(make(net.parameters()), net, strategy=strategy)
        for model, optimizer, batch in (
            (net, wrapped, inputs[rank]),
            (reference, make(reference.parameters()), inputs),
        ):

            def closure(model=model, optimizer=optimizer, batch=batch):
                optimizer.zero_grad()
                (loss := (model(batch) - batch).square().mean()).backward()
                return loss

            for _ in range(3):
                optimizer.step(closure)
        _assert_matches_reference(net, reference)
    return rank


def test_muon_keeps_its_tensors_whole_and_lbfgs_sees_one_loss(pools):
    assert pools(3).call(whole_tensors_and_closures) == [0, 1, 2]


def replacing_state_and_gradients(process, strategy):
    rank, size = _join(process)
    net, wrapped, reference, ref_optimizer = _models_and_optimizers(
        rank, "fused", Plan(strategy=strategy)
    )
    for step in range(4):
        for part in range(2):
            _loss(net, step + part, rank).backward()
            _reference_backward(reference, step + part, size)
        wrapped.step()
        ref_optimizer.step()
        _assert_matches_reference(net, reference)
        for parameter in (*net.parameters(), *reference.parameters()):
            parameter.grad = None if parameter.grad is None else torch.zeros_like(parameter)
        if step == 0:
            wrapped.state, ref_optimizer.state = defaultdict(dict), defaultdict(dict)
        if step == 1:  # through a file, which forgets that a weight was channels last
            wrapped.consolidate_state_dict()
            data = encode(dict.fromkeys(PARTS) | {"optimizer": wrapped.state_dict()})
            wrapped.load_state_dict(decode_checkpoint(data, "it")["optimizer"])
    return rank


@pytest.mark.parametrize("strategy", ["allreduce", "ps"])
def test_replaced_state_and_gradients_are_used(pools, strategy):
    assert pools(2).call(replacing_state_and_gradients, strategy) == [0, 1]


def share_of_the_state(process):
    """Returns the fraction of the optimizer's state that this rank holds under ps."""
    rank, size = _join(process)
    net, wrapped, reference, ref_optimizer = _models_and_optimizers(
        rank, "AdamW", Plan(strategy="ps")
    )
    _loss(net, 1, rank).backward()
    _reference_backward(reference, 1, size)
    for use in (
        lambda: net.scale.grad.item(),
        partial(nn.utils.clip_grad_norm_, net.parameters(), 1),
    ):
        with pytest.raises(UsageError, match=r"optimizer\.clip_grad_norm_"):
            use()
    wrapped.step()
    ref_optimizer.step()
    with pytest.raises(UsageError, match="consolidate_state_dict"):
        wrapped.state_dict()
    for use in (wrapped._optimizer.state_dict, wrapped.state.clear):
        with pytest.raises(UsageError, match="consolidate_state_dict"):
            use()
    with pytest.raises(UsageError, match="cannot be used"):
        net.scale.grad.data = torch.zeros(())
    ours, whole = (
        sum(value.nbytes for each in state.values() for value in each.values())
        for state in (wrapped._step_strategy.local_state(), ref_optimizer.state)
    )
    return ours / whole


def test_ps_shards_the_state_and_raises_when_a_shard_is_read(pools):
    assert pools(3).call(share_of_the_state) == pytest.approx([1 / 3] * 3, rel=0.02)


def check_usage_errors(process):
    rank, _ = _join(process)
    net = nn.Linear(2, 2)

    groups = [{"params": [each]} for each in net.parameters()]

    class Lamb(torch.optim.AdamW):
        pass

    def wrap(module=net, parameters=None, kind=torch.optim.SGD, **options):
        return DistributedOptimizer(kind(parameters or module.parameters()), module, **options)

    for call, error, text in [
        (lambda: wrap(kind=Lamb, strategy="ps"), UsageError, "Lamb .* strategy='allreduce'"),
        (lambda: wrap(parameters=[net.bias], strategy="ps"), UsageError, "weight is trainable"),
        (lambda: wrap(nn.Embedding(3, 2, sparse=True)), UsageError, "sparse=False"),
        (lambda: wrap(strategy="ring"), UsageError, "use ps, allreduce, simple"),
        (lambda: wrap(strategy="ps", plan=Plan()), UsageError, "give one"),
        (lambda: wrap(nn.Linear(2, 2 + rank)), MismatchError, r"\[2, 2\].*rank 1 .*\[3, 2\]"),
        (lambda: wrap(parameters=groups[:: 1 - 2 * rank]), MismatchError, "group 0 .* group 1"),
        (lambda: wrap().add_param_group({}), UsageError, "then wrap"),
    ]:
        with pytest.raises(error, match=text):
            call()
    aliased = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    aliased[1].weight = nn.Parameter(aliased[0].weight.t())
    with pytest.raises(UsageError, match="share memory"):
        wrap(aliased, strategy="ps")
    hooked, shrunk = (wrap(nn.Linear(2, 2), strategy="ps") for _ in range(2))
    hooked.register_step_post_hook(lambda *_: None)
    shrunk.param_groups[0]["params"].pop()
    for each, text in ((hooked, "a step hook"), (shrunk, "cannot change")):
        with pytest.raises(UsageError, match=text):
            each.step()

    uneven = wrap(layer := nn.Linear(2, 2))

    def two_passes_or_none():
        for _ in range(2):
            uneven.step() if rank else layer(torch.ones(2)).sum().backward()

    with pytest.raises(MismatchError, match="different steps"):
        two_passes_or_none()

    frozen = nn.Linear(2, 2)
    frozen.bias.requires_grad = False
    wrapped = wrap(frozen)
    frozen.bias.requires_grad = True
    with pytest.raises(UsageError, match="bias was frozen"):
        wrapped.step()
    return rank


def test_unsupported_uses_raise_on_every_rank(pools):
    assert pools(2).call(check_usage_errors) == [0, 1]


def test_a_plan_is_saved_loaded_and_validated(tmp_path):
    plan = Plan(algorithm="ring", bucket_bytes=0, wire_dtype=torch.bfloat16)
    plan.save(path := tmp_path / "plan.json")
    assert Plan.load(path) == Plan(algorithm="ring", bucket_bytes=0, wire_dtype="bf16")
    for text, refusal in [
        ('{"format": 2}', "upgrade gradwire"),
        ('{"format": 1, "measurements": []}', "not a plan"),
        ('{"format": 1, "bucket_bytes": "1MB"}', "whole number"),
        ('{"format": 1, "strategy": "ps", "algorithm": "ring"}', "its own algorithm"),
        ('{"format": 1, "wire_dtype": "int16"}', "use float16"),
        ("[", "cannot read"),
    ]:
        path.write_text(text)
        with pytest.raises(UsageError, match=refusal):
            Plan.load(path)


def train_on_workers(process, strategy, optimizer, devices):
    rank, size = _join(process)
    torch.manual_seed(0)
    reference = Net()
    torch.manual_seed(rank)
    net, make = Net(), OPTIMIZERS[optimizer]
    group = process.group.with_prefix(f"{strategy} {optimizer} {devices}")
    plan = Plan(strategy=strategy, bucket_bytes=50_000)
    wrapped = DistributedOptimizer._on_group(group, make(_groups(net)), net, plan, Workers(devices))
    ref_optimizer = make(_groups(reference))
    for step in range(6):
        _loss(net, step, rank).backward()
        _reference_backward(reference, step, size)
        for each in (wrapped, ref_optimizer):
            each.step()
            each.zero_grad()
    _assert_matches_reference(net, reference)
    return rank


@pytest.mark.parametrize("hosts", [(2,), (4,), (6,), (1, 1), (2, 2), (4, 2)], ids=str)
def test_workers_of_two_devices_on_one_host_and_two(pools, hosts):
    pool = pools(sum(hosts), emulated=hosts * (len(hosts) > 1))
    for strategy in STRATEGIES:
        for optimizer in ("SGD", "AdamW"):
            ranks = pool.call(train_on_workers, strategy, optimizer, min(2, *hosts))
            assert ranks == [*range(sum(hosts))]
