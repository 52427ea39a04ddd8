"""Tests `quantized_hook` under DDP, on Gloo and on our backend."""

import copy
import functools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lossy import LAYOUTS, Net, distance, is_same_everywhere, through_a_file, train, weights
from support import raised
from test_backend import _join
from test_quantized import check_grad_scaler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradwire.hooks import QuantizedState, quantized_hook


@functools.cache
def _group(backend):
    return dist.new_group(backend=backend)


def _ddp(backend, bits, module=None, lr=0.2, **options):
    """Returns a DDP module with several buckets, its optimizer, and the hook's state."""
    module = module or Net(has_unused=options.get("find_unused_parameters", False))
    group = _group(backend)
    ddp = DistributedDataParallel(module, process_group=group, bucket_cap_mb=0.002, **options)
    state = bits and QuantizedState(group, bits)
    if state:
        ddp.register_comm_hook(state, quantized_hook)
    return ddp, torch.optim.SGD(ddp.parameters(), lr), state


def plain(ddp, optimizer):
    train(ddp, optimizer, range(12))


def accumulating(ddp, optimizer):
    for step in range(24):
        with nullcontext() if step % 2 else ddp.no_sync():
            (ddp(step, dist.get_rank()) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def uneven(ddp, optimizer):
    with ddp.join():
        train(ddp, optimizer, range([12, 0, 1, 7][dist.get_rank()]))


class Checkpointed(Net):
    def __init__(self):
        super().__init__(has_unused=False)
        self.down.forward = functools.partial(checkpoint, self.down.forward, use_reentrant=True)


class WithEmbedding(Net):
    def __init__(self):
        super().__init__(has_unused=False)
        self.table = nn.Embedding(20, 3, sparse=True)

    def forward(self, step, rank):
        return super().forward(step, rank) + self.table(torch.tensor([step, rank])).square().mean()


class UnusedFirst(nn.Module):
    """Has unused parameters that fill DDP's last bucket."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.unused, self.net = nn.Linear(40, 40, bias=False), Net(has_unused=False)

    def forward(self, step, rank):
        return self.net(step, rank)


FINDS_UNUSED = {"find_unused_parameters": True}
CASES = {
    "plain": (plain, None, {}),
    "bucket views": (plain, None, {"gradient_as_bucket_view": True, "static_graph": True}),
    "no_sync": (accumulating, None, {}),
    "unused": (plain, None, FINDS_UNUSED),
    "skipped": (plain, UnusedFirst, {**FINDS_UNUSED, "skip_all_reduce_unused_params": True}),
    "join": (uneven, None, {}),
    "join and unused": (uneven, None, FINDS_UNUSED),
    "reentrant": (uneven, Checkpointed, {}),
    "sparse": (plain, WithEmbedding, {}),
}


def beside_stock_ddp(process, backend, case):
    _join(process)
    loop, make, options = CASES[case]
    moved = []
    for bits in (None, 8):
        ddp, optimizer, _ = _ddp(backend, bits, make and make(), **options)
        start = weights(ddp)
        loop(ddp, optimizer)
        moved.append(weights(ddp) - start)
    assert is_same_everywhere(weights(ddp))
    return distance(*moved)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("ranks", "hosts", "backend"), [(3, (), "gloo"), (4, (3, 1), "gloo"), (4, (2, 2), "gradwire")]
)
def test_it_trains_nearly_as_stock_ddp_does(pools, ranks, hosts, backend, case):
    assert 0 < pools(ranks, emulated=hosts).call(beside_stock_ddp, backend, case)[0] < 0.003


def send_the_same_gradients(process):
    """Returns by how much the total of the results misses, in units of one result's error."""
    rank, _ = _join(process)
    totals = []
    for bits in (None, 4):
        ddp, optimizer, _ = _ddp("gloo", bits, lr=1)
        results = []
        for _ in range(30):
            optimizer.zero_grad()
            ddp(0, rank).backward()
            results.append(ddp.module.up.weight.grad.clone())
        totals.append((results[0], sum(results)))
    (exact, exact_total), (first, total) = totals
    return float((total - exact_total).norm() / (first - exact).norm())


def test_the_errors_do_not_add_up(pools):
    assert pools(3).call(send_the_same_gradients)[0] < 1.2


def resume(process):
    _join(process)
    ddp, optimizer, state = _ddp("gloo", 4)
    train(ddp, optimizer, range(5))
    saved = through_a_file({"module": ddp.state_dict(), "hook": state.state_dict()})
    copied = copy.deepcopy(state).state_dict()
    assert torch.equal(copied["errors"], saved["hook"]["errors"])
    train(ddp, optimizer, range(5, 9))
    outcomes = []
    for loads in (True, False):
        again, optimizer, state = _ddp("gloo", 4)
        again.load_state_dict(saved["module"])
        if loads:
            state.load_state_dict(saved["hook"])
        train(again, optimizer, range(5, 9))
        outcomes.append(torch.equal(weights(again), weights(ddp)))
    return outcomes


@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS)
def test_resuming_is_exact_although_ddp_changes_its_buckets(pools, ranks, hosts):
    assert pools(ranks, emulated=hosts).call(resume) == [[True, False]] * ranks


def use_grad_scaler(process):
    rank, _ = _join(process)
    check_grad_scaler(lambda is_exact: _ddp("gloo", None if is_exact else 4, lr=0.02)[:2], rank)
    return True


@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS[:2])
def test_the_errors_follow_a_grad_scaler(pools, ranks, hosts):
    assert all(pools(ranks, emulated=hosts).call(use_grad_scaler))


def note_the_order(process):
    """Returns the calls of one backward pass, and the moment of its last gradient."""
    rank, _ = _join(process)
    ddp, optimizer, _ = _ddp("gloo", 8)
    train(ddp, optimizer, range(2))
    events, real = [], dist.all_to_all_single
    ddp.module.conv.weight.register_hook(lambda _: events.append("last gradient"))

    def noting(received, sent, *args, **options):
        events.append(f"{sent.dtype}, async {options['async_op']}")
        return real(received, sent, *args, **options)

    with mock.patch.object(dist, "all_to_all_single", noting):
        ddp(2, rank).backward()
    return events


def test_buckets_leave_during_the_backward_pass(pools):
    events = pools(3).call(note_the_order)[0]
    assert {*events} == {"torch.int32, async True", "last gradient"}
    assert events.index("last gradient") >= 3


def misuse(process):
    rank, _ = _join(process)
    ddp, _, _ = _ddp("gloo", 8 if rank else 4)
    return [
        raised(QuantizedState, None, 16)[1],
        raised(QuantizedState().load_state_dict, {"state": {}})[1],
        raised(lambda: ddp(0, rank).backward())[1],
    ]


def test_misuse_is_named(pools):
    for wrong_bits, wrong_state, disagreement in pools(3).call(misuse):
        assert "use 8 or 4" in wrong_bits
        assert "give what its state_dict() returned" in wrong_state
        assert "disagree on QuantizedState's bits" in disagreement
