"""Compares the strategy `diloco` with a plain version that runs all workers in one process."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from lossy import LAYOUTS, Net, distance, flat, is_same_everywhere, on_each_rank, train, weights
from support import assert_same, decode_checkpoint, raised
from test_backend import _join
from test_sgd import DATA, _replica, _weights

from gradwire import DistributedOptimizer, DistributedSGD, Plan, UsageError
from gradwire.training.outer.fragments import cut_into_fragments

OPTIMIZERS = {
    "SGD": lambda net: torch.optim.SGD(net.parameters(), 0.1),
    "AdamW": lambda net: torch.optim.AdamW(net.parameters(), 0.01),
}


def _wrapped(optimizer="AdamW", **fields):
    net = Net(seed=dist.get_rank()).double()
    plan = Plan(strategy="diloco", **fields)
    return net, DistributedOptimizer(OPTIMIZERS[optimizer](net), net, plan=plan)


def _trainable(net):
    return [each for each in net.parameters() if each.requires_grad]


def _set(net, values):
    parts = values.split([each.numel() for each in _trainable(net)])
    for parameter, part in zip(_trainable(net), parts, strict=True):
        parameter.data.copy_(part.view(parameter.shape))


def _plain_diloco(workers, steps, every, overlap):
    """Returns the shared weights and each worker's own. The outer optimizer is torch's SGD."""
    nets, size = [Net().double() for _ in workers], sum(map(len, workers))
    inner, shared = [*map(OPTIMIZERS["AdamW"], nets)], flat(_trainable(nets[0]))
    count = every // (overlap + 1) if overlap else 1
    places = [f.elements for f in cut_into_fragments([p.shape for p in _trainable(nets[0])], count)]
    outer = [torch.optim.SGD([shared[at]], 0.7, momentum=0.9, nesterov=True) for at in places]
    sent = {}
    for step in range(steps):
        for net, optimizer, ranks in zip(nets, inner, workers, strict=True):
            optimizer.zero_grad()
            (sum(net(step, rank) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
        own = torch.stack([flat(_trainable(net)) for net in nets])
        for index, at in enumerate(places):
            due = (index + 1) * every // count
            if step % every + 1 == due - overlap:
                sent[index] = own[:, at].clone()
            if step % every + 1 == due:
                mean = (
                    sum(len(r) * each for r, each in zip(workers, sent[index], strict=True)) / size
                )
                outer[index].param_groups[0]["params"][0].grad = shared[at] - mean
                outer[index].step()
                own[:, at] += shared[at] - sent[index]
        for net, values in zip(nets, own, strict=True):
            _set(net, values)
    return shared, own


def beside_plain_version(process, overlap):
    rank, size = _join(process)
    workers = process.hosts if len(process.hosts) > 1 else [[each] for each in range(size)]
    (index,) = [index for index, ranks in enumerate(workers) if rank in ranks]
    net, optimizer = _wrapped(sync_every=7, overlap_steps=overlap)
    train(net, optimizer, range(19))
    shared, own = _plain_diloco(workers, 19, 7, overlap)
    with optimizer.shared_weights():
        torch.testing.assert_close(flat(_trainable(net)), shared, rtol=0, atol=1e-9)
        assert is_same_everywhere(weights(net))
    torch.testing.assert_close(flat(_trainable(net)), own[index], rtol=0, atol=1e-9)
    alike = [torch.equal(each, weights(net)) for each in on_each_rank(weights(net))]
    return [other for other in range(size) if alike[other]] == workers[index]


@pytest.mark.parametrize("overlap", [0, 1, 6])
@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS)
def test_it_matches_the_plain_version(pools, ranks, hosts, overlap):
    assert all(pools(ranks, emulated=hosts).call(beside_plain_version, overlap))


def beside_synchronous_sgd(process, backend):
    _, size = _join(process)
    net, optimizer = _wrapped("SGD", backend=backend, sync_every=1, outer_lr=1, outer_momentum=0)
    train(net, optimizer, range(10))
    reference = Net().double()
    plain = OPTIMIZERS["SGD"](reference)
    for step in range(10):
        plain.zero_grad()
        (sum(reference(step, rank) for rank in range(size)) / size).backward()
        plain.step()
    assert is_same_everywhere(weights(net))
    return distance(weights(net), weights(reference))


@pytest.mark.parametrize("backend", ["auto", "gloo"])
@pytest.mark.parametrize(("ranks", "hosts"), [(1, ()), *LAYOUTS])
def test_with_a_period_of_one_it_is_synchronous_sgd(pools, ranks, hosts, backend):
    assert max(pools(ranks, emulated=hosts).call(beside_synchronous_sgd, backend)) < 1e-12


def with_wire_type(process, wire):
    _join(process)
    moved = []
    for each in (None, wire):
        net, optimizer = _wrapped("SGD", sync_every=4, overlap_steps=1, wire_dtype=each)
        start = weights(net)
        train(net, optimizer, range(21))
        with optimizer.shared_weights():
            moved.append(weights(net) - start)
    assert is_same_everywhere(moved[1])
    return distance(*moved)


@pytest.mark.parametrize(("wire", "most"), [("bfloat16", 0.02), ("int8", 0.01), ("int4", 0.15)])
def test_it_combines_with_the_wire_types(pools, wire, most):
    assert 0 < pools(4, emulated=(2, 2)).call(with_wire_type, wire)[0] < most


def evaluate_on_one_rank(process):
    """Returns whether looking at the shared weights and the state changes nothing."""
    rank, _ = _join(process)
    found = []
    for looks in (False, rank == 0):
        net, optimizer = _wrapped(sync_every=4, overlap_steps=1, wire_dtype="int8")
        for step in range(9):
            if looks:
                own = copy.deepcopy(net).state_dict()
                with optimizer.shared_weights(), optimizer.shared_weights():
                    optimizer.state_dict()
                net.load_state_dict(Net(seed=5).state_dict())  # as to evaluate an average
                net.load_state_dict(own)
            train(net, optimizer, [step])
        found.append(weights(net))
    return torch.equal(*found)


def test_one_rank_may_evaluate_and_save_at_any_step(pools):
    assert all(pools(4, emulated=(2, 2)).call(evaluate_on_one_rank))


def load_other_weights(process, after):
    """Returns whether weights that are loaded after some steps train as if they had been first."""
    _join(process)
    net, optimizer = _wrapped("SGD", sync_every=4, overlap_steps=1, wire_dtype="int8")
    train(net, optimizer, range(after))
    optimizer.load_state_dict(optimizer.state_dict())  # as Accelerate does
    net.load_state_dict(Net(seed=5).state_dict())
    train(net, optimizer, range(9))
    first = Net(seed=5).double()
    plan = Plan(strategy="diloco", sync_every=4, overlap_steps=1, wire_dtype="int8")
    train(first, DistributedOptimizer(OPTIMIZERS["SGD"](first), first, plan=plan), range(9))
    return torch.equal(weights(net), weights(first))


@pytest.mark.parametrize("after", [0, 5])
def test_loaded_weights_become_the_shared_weights(pools, after):
    assert all(pools(4, emulated=(2, 2)).call(load_other_weights, after))


def overflow_on_one_worker(process):
    """Returns the distance to the same training, in which that worker just has no gradient once."""
    rank, _ = _join(process)
    net, plain = Net(), Net()
    optimizer, without_scaler = (
        DistributedOptimizer(
            OPTIMIZERS["SGD"](each), each, plan=Plan(strategy="diloco", sync_every=3)
        )
        for each in (net, plain)
    )
    scaler = torch.amp.GradScaler("cpu")
    for step in range(6):
        overflows = step == 1 and rank < 2
        optimizer.zero_grad()
        scaler.scale(net(step, rank) * (math.inf if overflows and rank else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        dist.barrier()  # a worker that fell a step behind would hang here
        without_scaler.zero_grad()
        if not overflows:
            plain(step, rank).backward()
        without_scaler.step()
    assert is_same_everywhere(weights(net))
    return distance(weights(net), weights(plain))


def test_a_step_that_a_grad_scaler_skips_still_counts(pools):
    assert max(pools(4, emulated=(2, 2)).call(overflow_on_one_worker)) < 1e-6


def use_lbfgs(process):
    rank, _ = _join(process)
    net = Net(has_unused=False).double()
    net.conv.weight.data = net.conv.weight.data.contiguous()  # as L-BFGS needs
    inner = torch.optim.LBFGS(_trainable(net), 0.1, max_iter=2)
    optimizer = DistributedOptimizer(inner, net, plan=Plan(strategy="diloco", sync_every=2))

    def closure():
        optimizer.zero_grad()
        (loss := net(0, rank)).backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(4)]
    return losses[-1] < losses[0] and is_same_everywhere(weights(net))


@pytest.mark.parametrize(("ranks", "hosts"), [(3, ()), (4, (3, 1))])
def test_any_optimizer_may_be_inside(pools, ranks, hosts):
    assert all(pools(ranks, emulated=hosts).call(use_lbfgs))


def misuse(process):
    rank, _ = _join(process)
    net, optimizer = _wrapped(sync_every=2)
    train(net, optimizer, range(3))
    before = flat(_trainable(net))

    def in_the_block(action):
        with optimizer.shared_weights():
            action()

    messages = [
        raised(in_the_block, optimizer.step)[1],
        raised(in_the_block, lambda: net.load_state_dict(Net(seed=5).state_dict()))[1],
    ]
    assert torch.equal(flat(_trainable(net)), before)
    other = Net(has_unused=False)
    smaller = DistributedOptimizer(OPTIMIZERS["SGD"](other), other, strategy="diloco")
    messages.append(raised(smaller.load_state_dict, optimizer.state_dict())[1])
    other.load_state_dict(Net(seed=rank, has_unused=False).state_dict())
    return [*messages, raised(train, other, smaller, [0])[1]]


def test_misuse_is_named(pools):
    for stepping, editing, other_model, other_weights in pools(3).call(misuse):
        assert "leave the block of shared_weights()" in stepping
        assert "has been undone" in editing
        assert "other trainable parameters" in other_model
        assert "the replicas would drift apart" in other_weights


def _noisy(worker, device):
    return _replica(DATA[:7, worker], seed=worker, noisy=True)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(strategy="diloco", sync_every=6, overlap_steps=2, wire_dtype="int4"),
        Plan(strategy="ps", wire_dtype="int8"),
    ],
)
def test_distributed_sgd_resumes_exactly(tmp_path, plan):
    with DistributedSGD(_noisy, 2, plan=plan) as sgd:
        for _ in range(7):
            sgd.step()
        sgd.save_checkpoint(tmp_path / "a")
        with sgd.shared_weights():
            first, second = sgd.foreach_model(lambda replica: weights(replica.module))
            shared = sgd.for_model(_weights)
            with pytest.raises(UsageError, match="leave their block"):
                sgd.step()
        assert torch.equal(first, second)
        assert_same(
            dict(decode_checkpoint((tmp_path / "a").read_bytes(), "a")["module"]), dict(shared)
        )
        for _ in range(8):
            sgd.step()
        never_stopped = sgd.foreach_model(_weights)
        assert sgd.restore_checkpoint(tmp_path / "a") == 7
        sgd.warmup()
        for _ in range(8):
            sgd.step()
        assert_same(sgd.foreach_model(_weights), never_stopped)


def test_a_checkpoint_moves_between_strategies_and_numbers_of_workers(tmp_path):
    def step_and_get_weights(sgd):
        for _ in range(2):
            sgd.step()
        return sgd.foreach_model(lambda replica: weights(replica.module))

    plan = Plan(strategy="diloco", sync_every=2, wire_dtype="int8")
    with DistributedSGD(_noisy, 2) as exact, DistributedSGD(_noisy, 3, plan=plan) as lossy:
        for source, target in ((exact, lossy), (lossy, exact), (exact, lossy)):
            saved = step_and_get_weights(source)[0]
            source.save_checkpoint(tmp_path / "a")
            target.restore_checkpoint(tmp_path / "a")
            with target.shared_weights():
                assert torch.equal(target.for_model(lambda each: weights(each.module)), saved)
        after = step_and_get_weights(lossy)
        lossy.save_checkpoint(tmp_path / "a")
    with DistributedSGD(_noisy, 2, plan=plan) as fewer:
        fewer.restore_checkpoint(tmp_path / "a")
        first, second = step_and_get_weights(fewer)
    assert torch.equal(first, second)
    assert 0 < distance(first, after[0]) < 0.3
