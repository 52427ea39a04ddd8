"""Tests DistributedOptimizer in loops that go wrong, and together with other parts of torch."""

import contextlib
import copy
import gc
import io
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_backend import _join
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from gradwire import DistributedOptimizer, MismatchError, Plan, UsageError
from gradwire.training import shards

STRATEGIES = ["allreduce", "simple", "ps"]
SGD, ADAM = partial(torch.optim.SGD, lr=0.1), partial(torch.optim.Adam, lr=0.1)
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
on_one_host_and_two = pytest.mark.parametrize("hosts", [(), (1, 1)], ids=str)


class ModelPair:
    """Holds a wrapped model, and a reference that trains in one process on all ranks' batches."""

    def __init__(self, process, strategy, make=SGD, net=None, **plan):
        self.rank, self.size = _join(process)
        torch.manual_seed(0)
        self.net = net() if net else nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).double()
        self.reference = copy.deepcopy(self.net)
        self.ref_optimizer = make(self.reference.parameters())
        self.plan = Plan(strategy=strategy, **plan)
        self.wrapped = DistributedOptimizer(make(self.net.parameters()), self.net, plan=self.plan)
        self.shape = 3, 4

    def backward(self, model=None):
        inputs = torch.randn(self.size, *self.shape, dtype=next(self.net.parameters()).dtype)
        (model or self.net)(inputs[self.rank]).square().mean().backward()
        self.reference(inputs.flatten(0, 1)).square().mean().backward()

    def train(self, steps, model=None, step=None):
        for _ in range(steps):
            self.wrapped.zero_grad()
            self.ref_optimizer.zero_grad()
            self.backward(model)
            (step or self.wrapped.step)()
            self.ref_optimizer.step()
        self.assert_same()

    def assert_same(self):
        torch.testing.assert_close(self.net.state_dict(), self.reference.state_dict())


def assigning_grad_data(process, strategy):
    pair = ModelPair(process, strategy)
    pair.backward()
    for parameter in (*pair.net.parameters(), *pair.reference.parameters()):
        parameter.grad.data = parameter.grad.data.clamp(-0.1, 0.1)
    pair.wrapped.step()
    pair.ref_optimizer.step()
    pair.train(2)


@pytest.mark.parametrize("strategy", ["allreduce", "simple"])
def test_assigning_to_grad_data_once_leaves_later_steps_right(pools, strategy):
    assert pools(2).call(assigning_grad_data, strategy) == [None, None]


def _out_of_memory(_):
    raise torch.OutOfMemoryError("simulated")


def failing_part_way(process, strategy):
    def with_unused():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).double()
        net[1].unused = nn.Parameter(torch.ones(1, dtype=torch.float64))
        return net

    for bucket_bytes in (None, 0):
        pair = ModelPair(process, strategy, net=with_unused, bucket_bytes=bucket_bytes)
        inputs = torch.ones(1, 4, dtype=torch.float64)
        for failing in ([0, 1], [1]):
            with contextlib.ExitStack() as stack:
                if pair.rank in failing:
                    stack.enter_context(pair.net[0].weight.register_hook(_out_of_memory))
                    stack.enter_context(pytest.raises(torch.OutOfMemoryError))
                pair.net(inputs).sum().backward()
            dist.barrier()  # as in a handler that tells the other ranks
            pair.net.zero_grad()
            pair.ref_optimizer.zero_grad()
            pair.backward()
            if strategy != "ps":
                torch.testing.assert_close(pair.net[0].weight.grad, pair.reference[0].weight.grad)
            pair.wrapped.step()
            pair.ref_optimizer.step()
            pair.assert_same()


@every_strategy
@on_one_host_and_two
def test_after_a_backward_pass_that_raised_the_next_gives_the_mean(pools, hosts, strategy):
    assert pools(2, emulated=hosts).call(failing_part_way, strategy) == [None, None]


def changing_the_layout(process, strategy):
    def conv():
        return nn.Conv2d(3, 4, 3).double()

    for ranks, steps_before in (([0, 1], 0), ([0, 1], 2), ([1], 1)):
        pair = ModelPair(process, strategy, partial(torch.optim.AdamW, lr=0.1, fused=True), conv)
        pair.shape = 2, 3, 5, 5
        pair.train(steps_before)
        if pair.rank in ranks:
            pair.net.to(memory_format=torch.channels_last)
        pair.wrapped.consolidate_state_dict()
        pair.train(3)


@every_strategy
def test_the_memory_layout_does_not_change_the_weights(pools, strategy):
    assert pools(2).call(changing_the_layout, strategy) == [None, None]


def moving_the_module(process, strategy):
    pair = ModelPair(process, strategy, ADAM, lambda: nn.Linear(4, 2))
    pair.train(1)
    for net in (pair.net, pair.reference):
        net.cpu().to("cpu").share_memory().double()
    pair.assert_same()
    torch.save(pair.net, io.BytesIO())
    with pytest.raises(UsageError, match=r"weight has changed its type .* to \[2, 4\] x .*float64"):
        pair.backward()
    for net in (pair.net, pair.reference):
        net.float()
    pair.train(1)
    for net in (pair.net, pair.reference):  # with the gradients of the last step still in place
        net.double().float()
    pair.backward()
    pair.wrapped.step()
    pair.ref_optimizer.step()
    pair.assert_same()


@every_strategy
def test_the_module_can_be_moved_after_a_step(pools, strategy):
    assert pools(2).call(moving_the_module, strategy) == [None, None]


def resuming_through_get_state_dict(process, strategy):
    first = ModelPair(process, strategy, ADAM)
    first.train(2)
    first.wrapped.consolidate_state_dict()
    weights, state = copy.deepcopy(get_state_dict(first.net, first.wrapped))
    resumed = ModelPair(process, strategy, ADAM)
    _, template = get_state_dict(resumed.net, resumed.wrapped)
    assert sorted(template["state"]) == sorted(state["state"]) == sorted(weights)
    resumed.assert_same()
    for _ in range(2):  # the second time it goes back, over a state that ps has spread
        saved = copy.deepcopy(state)
        set_state_dict(
            resumed.net, resumed.wrapped, model_state_dict=weights, optim_state_dict=saved
        )
        resumed.reference.load_state_dict(first.reference.state_dict())
        resumed.ref_optimizer.load_state_dict(copy.deepcopy(first.ref_optimizer.state_dict()))
        resumed.train(2)


@every_strategy
def test_a_new_optimizer_resumes_through_get_state_dict(pools, strategy):
    assert pools(2).call(resuming_through_get_state_dict, strategy) == [None, None]


def loading_on_one_rank(process, strategy):
    pair = ModelPair(process, strategy, ADAM)
    pair.reference(torch.ones(4, dtype=torch.float64)).sum().backward()
    pair.ref_optimizer.step()
    pair.backward()
    if pair.rank == 0:
        pair.wrapped.load_state_dict(pair.ref_optimizer.state_dict())
    with pytest.raises(UsageError, match="load the optimizer's state"):
        pair.wrapped.step()


@every_strategy
def test_a_state_loaded_on_one_rank_is_refused(pools, strategy):
    assert pools(2).call(loading_on_one_rank, strategy) == [None, None]


def compiling(process, strategy):
    torch.compiler.reset()
    pair = ModelPair(
        process, strategy, ADAM, lambda: nn.Linear(4, 2)
    )  # compiled, it counts in float32
    pair.train(2, step=torch.compile(pair.wrapped.step, backend="eager"))

    @torch.compile(backend="eager")
    def whole_step(inputs):
        pair.wrapped.zero_grad()
        pair.net(inputs).square().mean().backward()
        pair.wrapped.clip_grad_norm_(1e6)
        pair.wrapped.step()

    for inputs in torch.randn(2, pair.size, 3, 4):
        whole_step(inputs[pair.rank])
        pair.ref_optimizer.zero_grad()
        pair.reference(inputs).square().mean().backward()
        pair.ref_optimizer.step()
    pair.assert_same()


@pytest.mark.parametrize("strategy", ["allreduce", "ps"])
def test_the_step_can_be_compiled(pools, strategy):
    assert pools(2).call(compiling, strategy) == [None, None]


def training_inside_ddp(process, strategy):
    for views in (False, True):
        pair = ModelPair(process, strategy, bucket_bytes=0)
        with pytest.warns(UserWarning, match="each gradient is sent twice"):
            ddp = DistributedDataParallel(pair.net, gradient_as_bucket_view=views)
        pair.train(3, ddp)
    ddp = DistributedDataParallel(net := nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="each gradient is sent twice"):
        DistributedOptimizer(SGD(net.parameters()), ddp.module, strategy=strategy)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        DistributedDataParallel(nn.Linear(2, 2))


@pytest.mark.parametrize("strategy", ["allreduce", "ps"])
@on_one_host_and_two
def test_ddp_around_a_wrapped_module_warns_and_trains_correctly(pools, hosts, strategy):
    assert pools(2, emulated=hosts).call(training_inside_ddp, strategy) == [None, None]


def mistakes_on_one_rank(process, strategy):
    pair = ModelPair(process, strategy)
    with pytest.raises(UsageError, match=r"Join; .* call zero_grad\(\) and step\(\)"):
        Join([pair.wrapped])

    def sparse_on_rank_1():
        rows = nn.functional.embedding(torch.tensor([0]), pair.net[0].weight, sparse=pair.rank == 1)
        rows.sum().backward()

    with pytest.raises(UsageError, match=r"on rank 1, 0\.weight has a sparse gradient"):
        sparse_on_rank_1()
    pair.train(1)

    pair.backward()
    if strategy == "ps":
        with pytest.raises(UsageError, match="max_norm differs"):
            pair.wrapped.clip_grad_norm_(0.01 + pair.rank)
    else:
        pair.wrapped.clip_grad_norm_(0.01 + pair.rank)
        with pytest.raises(UsageError, match=r"differ in the gradient of 0\.weight"):
            pair.wrapped.step()

    pair.wrapped.zero_grad()
    pair.backward()
    skip_the_step = pair.backward if pair.rank else pair.wrapped.step
    with pytest.raises(UsageError, match=r"step\(\) in step 2, but rank 1 .* backward") as caught:
        skip_the_step()
    assert isinstance(caught.value, MismatchError)


@every_strategy
@on_one_host_and_two
def test_what_one_rank_does_wrong_is_raised_on_all(pools, hosts, strategy):
    assert pools(2, emulated=hosts).call(mistakes_on_one_rank, strategy) == [None, None]


def differentiating_the_gradient(process):
    pair = ModelPair(process, "allreduce")
    inputs = torch.ones(1, 4, dtype=torch.float64) * (1 + torch.arange(pair.size)[:, None])
    with warnings.catch_warnings(action="ignore"):  # torch's, of a reference cycle
        pair.net(inputs[pair.rank]).square().mean().backward(create_graph=True)
    pair.reference(inputs).square().mean().backward()
    pair.wrapped.step()
    pair.ref_optimizer.step()
    pair.assert_same()
    with pytest.raises(UsageError, match="cannot be differentiated"):
        pair.net[0].weight.grad.square().sum().backward()


def test_differentiating_an_averaged_gradient_raises(pools):
    assert pools(2).call(differentiating_the_gradient) == [None, None]


def editing_through_data(process):
    pair = ModelPair(process, "allreduce", net=lambda: nn.Linear(4, 5000).double())
    pair.train(1)
    pair.net.weight.data[1, 1] += pair.rank
    with pytest.raises(UsageError, match="differ in the weights of weight"):
        pair.train(100)
    return pair.wrapped._context.calls.steps


def test_an_edit_that_torch_does_not_count_is_found_within_100_steps(pools):
    assert pools(2).call(editing_through_data) == [100, 100]


def dropping_the_wrapper(process):
    pair = ModelPair(process, "ps")
    pair.train(1)
    del pair.wrapped
    gc.collect()
    pair.backward()
    return pair.net[0].weight.grad.shape


def test_a_dropped_wrapper_leaves_an_ordinary_module(pools):
    assert pools(2).call(dropping_the_wrapper) == [[4, 4]] * 2


@pytest.mark.parametrize("cut", [shards.split_shards, shards.whole_shards])
def test_cutting_shards_reads_each_piece_a_bounded_number_of_times(cut):
    counts = dict.fromkeys(range(5000), 4)
    with mock.patch.object(shards, "length_of", wraps=shards.length_of) as length_of:
        found = cut(counts, 4, 2, shards.SHARD_BYTES)
    assert sum(len(call.args[0]) for call in length_of.call_args_list) <= 2 * len(counts)
    assert sum(shards.length_of(pieces) for shard in found for pieces in shard) == 4 * len(counts)
