"""Tests the wire types int8 and int4: the collectives, and the strategies that use them."""

import math
import warnings

import pytest
import torch
from lossy import (
    LAYOUTS,
    Net,
    distance,
    flat,
    from_rank_0,
    is_same_everywhere,
    through_a_file,
    train,
    weights,
)
from test_backend import _join

from gradwire import DistributedOptimizer, Plan
from gradwire.comm.quantization.buckets import QuantizedBucket, spans_of
from gradwire.comm.quantization.collectives import QuantizedCollectives, all_to_all_on
from gradwire.harness.timing import _emulated_link_bytes, get_comm

LENGTHS = [1, 255, 700_001, 256, 3000]


def _values(rank):
    return torch.randn(sum(LENGTHS), generator=torch.Generator().manual_seed(rank))


def _bucket(rank, backend, bits, spans, owners=0):
    comm = get_comm(rank, backend)
    collectives = QuantizedCollectives(all_to_all_on(comm), comm.rank, rank.hosts, bits, owners)
    return QuantizedBucket(collectives, spans, comm.device)


def sum_repeatedly(rank, backend, bits, owners):
    """Returns the first sum's error, that of the mean of 20, and a checksum of the last."""
    bucket = _bucket(rank, backend, bits, spans_of(LENGTHS), owners)
    exact, sums = sum(map(_values, range(rank.group.size))), []
    for _ in range(20):
        bucket.all_reduce(values := _values(rank.group.rank))
        sums.append(values)
    checksum = int(sums[-1].view(torch.int32).sum())
    return distance(sums[0], exact), distance(sum(sums) / 20, exact), checksum


@pytest.mark.parametrize(("backend", "bits", "owners"), [("gradwire", 4, 0), ("gloo", 8, 1)])
@pytest.mark.parametrize(("ranks", "hosts"), [*LAYOUTS, (5, (1, 2, 2))])
def test_all_get_the_same_sum_whose_errors_do_not_add_up(
    pools, ranks, hosts, backend, bits, owners
):
    (answer,) = {
        *map(tuple, pools(ranks, emulated=hosts).call(sum_repeatedly, backend, bits, owners))
    }
    once, on_average, _ = answer
    assert 0.2 < once * (2 ** (bits - 1) - 1) < 1.3
    assert on_average < once / 10


def sum_in_other_buckets(rank):
    spans, values = spans_of(LENGTHS), _values(rank.group.rank)
    apart = [each.clone() for each in values.split(LENGTHS)]
    _bucket(rank, "gradwire", 4, spans).all_reduce(values)
    for span, part in zip(spans, apart, strict=True):
        _bucket(rank, "gradwire", 4, [span]).all_reduce(part)
    return torch.equal(values, torch.cat(apart))


def test_the_sum_does_not_depend_on_the_buckets(pools):
    assert all(pools(4, emulated=(2, 2)).call(sum_in_other_buckets))


def cancel_in_the_host(rank):
    """Each host's two ranks hold noise that cancels, on top of values that 4 bits hold exactly."""
    noise = (1000 * _values(rank.group.rank // 2)).round() * (-1) ** rank.group.rank
    bucket, comm = _bucket(rank, "gradwire", 4, spans_of(LENGTHS)), get_comm(rank, "gradwire")
    comm.barrier()
    before = _emulated_link_bytes(rank)
    bucket.all_reduce(values := noise + 7)
    comm.barrier()
    return values.unique().tolist(), (_emulated_link_bytes(rank) - before) / values.nbytes


def test_only_what_crosses_is_quantised_and_it_crosses_once(pools):
    sums, shares = zip(*pools(4, emulated=(2, 2)).call(cancel_in_the_host), strict=True)
    assert sums == ([28],) * 4
    assert 1 / 8 < shares[0] < 1 / 7


def _wrapped(fields, lr=0.02, seed=0):
    net = Net(seed)
    inner = torch.optim.SGD(net.parameters(), lr, momentum=0.5)
    return net, DistributedOptimizer(inner, net, plan=Plan(**fields))


def train_beside_exact(process, strategy, wire, dtype):
    _join(process)
    moved = []
    for each in (None, wire):
        net = Net().to(getattr(torch, dtype))
        plan = Plan(strategy=strategy, wire_dtype=each, bucket_bytes=4000)
        optimizer = DistributedOptimizer(torch.optim.SGD(net.parameters(), 0.2), net, plan=plan)
        start = weights(net)
        train(net, optimizer, range(12))
        moved.append((weights(net) - start).double())
    assert is_same_everywhere(weights(net))
    assert net.unused.weight.grad is None
    return distance(*moved)


@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS)
@pytest.mark.parametrize("strategy", ["allreduce", "ps", "simple"])
def test_training_stays_close_to_exact_training(pools, ranks, hosts, strategy):
    pool = pools(ranks, emulated=hosts)
    assert 0 < pool.call(train_beside_exact, strategy, "int8", "float64")[0] < 0.002
    assert 0 < pool.call(train_beside_exact, strategy, "int4", "float32")[0] < 0.03


def test_16_bit_parameters_can_be_quantised_too(pools):
    assert 0 < pools(3).call(train_beside_exact, "allreduce", "int8", "bfloat16")[0] < 0.1


def resume(process, fields, how):
    """Returns whether resuming gave the weights of never stopping, and the warnings."""
    _join(process)
    net, optimizer = _wrapped(fields)
    train(net, optimizer, range(7))
    if how == "consolidated":
        optimizer.consolidate_state_dict()
    state = {"module": net.state_dict(), "optimizer": optimizer.state_dict()}
    state = through_a_file(state) if how == "on each rank" else from_rank_0(state)
    train(net, optimizer, range(7, 16))
    again, resumed = _wrapped(fields, lr=1, seed=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if how == "consolidated":  # the order must not matter
            resumed.load_state_dict(state["optimizer"])
        again.load_state_dict(state["module"])
        if how != "consolidated":
            resumed.load_state_dict(state["optimizer"])
    train(again, resumed, range(7, 16))
    assert distance(weights(again), weights(net)) < 0.02
    return torch.equal(weights(again), weights(net)), [str(each.message) for each in caught]


@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS)
@pytest.mark.parametrize(
    ("fields", "how"),
    [
        ({"wire_dtype": "int4"}, "on each rank"),
        ({"wire_dtype": "int8", "strategy": "ps"}, "consolidated"),
        ({"strategy": "diloco", "sync_every": 3}, "on each rank"),
        # A fragment is under way after 7 steps.
        (
            {"strategy": "diloco", "sync_every": 6, "overlap_steps": 2, "wire_dtype": "int4"},
            "consolidated",
        ),
    ],
)
def test_resuming_gives_the_weights_of_never_stopping(pools, ranks, hosts, fields, how):
    assert [*map(tuple, pools(ranks, emulated=hosts).call(resume, fields, how))] == [
        (True, [])
    ] * ranks


@pytest.mark.parametrize(
    "fields", [{"wire_dtype": "int4"}, {"strategy": "diloco", "sync_every": 3}]
)
def test_rank_0s_state_alone_resumes_closely_with_a_warning(pools, fields):
    first, second, _ = pools(3).call(resume, fields, "from rank 0")
    assert not first[0]
    assert not first[1]
    assert "call consolidate_state_dict() on every rank" in second[1][0]


def train_with_scales(scales, module, optimizer, rank, spoilt_step=None):
    """Trains with a GradScaler that is given each scale in turn. Returns each step's gradients."""
    scaler, gradients = torch.amp.GradScaler("cpu", init_scale=scales[0]), []
    for step, following in enumerate([*scales[1:], 1.0]):
        optimizer.zero_grad()
        loss = module(step, rank)
        if step == spoilt_step and rank == 1:  # one tensor overflows, and the others nearly do
            loss = 1e20 * loss + math.inf * next(module.parameters()).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update(following)
        gradients.append(flat(p.grad for p in module.parameters() if p.grad is not None))
    return gradients


def check_grad_scaler(make, rank):
    """Asserts that the loss scale changes nothing, and that an overflow costs only its own step."""
    steady, changing, spoilt, exact = (make(is_exact) for is_exact in (False, False, False, True))
    train_with_scales([1.0] * 6, *steady, rank)
    train_with_scales([2.0**power for power in (16, 3, 4, 20, 1, 1)], *changing, rank)
    assert torch.equal(weights(steady[0]), weights(changing[0]))
    gradients = train_with_scales([8.0] * 6, *spoilt, rank, spoilt_step=2)
    assert [bool(each.isfinite().all()) for each in gradients] == [step != 2 for step in range(6)]
    train_with_scales([8.0] * 6, *exact, rank, spoilt_step=2)
    assert distance(weights(spoilt[0]), weights(exact[0])) < 0.01
    assert is_same_everywhere(weights(spoilt[0]))


def use_grad_scaler(process):
    def make(is_exact):
        return _wrapped({"wire_dtype": None if is_exact else "int4", "bucket_bytes": 4000})

    check_grad_scaler(make, _join(process)[0])
    return True


@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS[:2])
def test_the_errors_follow_a_grad_scaler(pools, ranks, hosts):
    assert all(pools(ranks, emulated=hosts).call(use_grad_scaler))
