"""Tests loops that are valid, although the ranks differ on purpose or a module is unusual."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from test_backend import _join
from test_optimizer_faults import ADAM, SGD, ModelPair, every_strategy
from torch import nn

from gradwire import DistributedOptimizer, UsageError

RECIPES = {}


def recipe(*strategies):
    """Registers a loop to run with these strategies, by default allreduce and ps."""

    def add(function):
        RECIPES[function.__name__] = function, strategies or ("allreduce", "ps")
        return function

    return add


def _assert_same_on_all_ranks(net):
    flat = torch.cat([each.detach().flatten().double() for each in net.parameters()])
    dist.broadcast(first := flat.clone(), 0)
    assert torch.equal(flat, first)


@recipe()
def a_local_accumulator_as_the_gradient(process, strategy):
    pair = ModelPair(process, strategy)
    weight, totals = pair.net[0].weight, [0.0] * pair.size
    accumulator = torch.zeros_like(weight)
    for _ in range(3):
        weight.grad = accumulator.add_(pair.rank).clamp_(max=1.5)
        totals = [min(total + rank, 1.5) for rank, total in enumerate(totals)]
        pair.reference[0].weight.grad = torch.full_like(weight, sum(totals) / pair.size)
        pair.wrapped.step()
        pair.ref_optimizer.step()
    pair.assert_same()


class Perturbing(torch.optim.SGD):
    """Evaluates its closure at weights that differ from rank to rank, as SAM does."""

    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        before = [each.data for each in parameters]
        for each in parameters:
            each.data = each.data + dist.get_rank()
        closure()
        for each, data in zip(parameters, before, strict=True):
            each.data = data
        super().step()


@recipe("allreduce")
def sharpness_aware_steps(process, strategy):
    pair = ModelPair(process, strategy, partial(Perturbing, lr=0.01))
    for _ in range(3):
        pair.wrapped.step(pair.backward)
    _assert_same_on_all_ranks(pair.net)
    pair.net[0].bias.data += pair.rank
    with pytest.raises(UsageError, match=r"differ in the weights of 0\.bias"):
        pair.wrapped.step(pair.backward)


@recipe()
def a_hook_on_one_rank_and_a_collective_in_backward(process, strategy):
    pair = ModelPair(process, strategy, bucket_bytes=0)
    for parameter in pair.net[1].parameters() if pair.rank == 0 else ():
        parameter.register_post_accumulate_grad_hook(lambda _: None)

    def with_collective(inputs):
        hidden = pair.net[0](inputs)
        hidden.register_hook(lambda _: dist.barrier())
        return pair.net[1](hidden)

    pair.train(2, with_collective)


@recipe()
def a_learning_rate_sent_in_float32(process, strategy):
    pair = ModelPair(process, strategy)
    for optimizer, rounded in ((pair.wrapped, pair.rank), (pair.ref_optimizer, False)):
        optimizer.param_groups[0]["lr"] = float(np.float32(0.099438555)) if rounded else 0.099438555
    pair.train(2)
    _assert_same_on_all_ranks(pair.net)


@recipe("allreduce")
def a_layer_frozen_and_narrowed(process, strategy):
    pair = ModelPair(process, strategy)
    for net in (pair.net, pair.reference):
        net[1].requires_grad_(False).bfloat16()
    inputs = torch.randn(pair.size, 4, dtype=torch.float64)
    pair.net[0](inputs[pair.rank]).square().mean().backward()
    pair.reference[0](inputs).square().mean().backward()
    pair.wrapped.step()
    pair.ref_optimizer.step()
    pair.assert_same()


@recipe()
def an_attribute_named_modules_and_an_average_kept_on_one_rank(process, strategy):
    pair = ModelPair(process, strategy, net=lambda: nn.Linear(4, 2))
    pair.net.modules = []
    for net in (pair.net, pair.reference):
        net.average = nn.Parameter(torch.zeros(1) + pair.rank)
    pair.train(2)


@recipe()
def a_step_inside_autocast_with_wider_gradients(process, strategy):
    rank, _ = _join(process)
    net = nn.Linear(4, 1, bias=False).half()
    wrapped = DistributedOptimizer(SGD(net.parameters()), net, strategy=strategy)
    expected = net.weight.detach() - 0.1 * 0.5
    net.weight.grad_dtype = None
    net.weight.grad = torch.full((1, 4), float(rank))
    with torch.autocast("cpu", torch.bfloat16):
        wrapped.step()
    torch.testing.assert_close(net.weight.detach(), expected)


@recipe("allreduce")
def weights_loaded_by_swapping(process, strategy):
    pair = ModelPair(process, strategy)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        pair.net.load_state_dict(copy.deepcopy(pair.net.state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    pair.wrapped.zero_grad()
    pair.backward()
    torch.testing.assert_close(pair.net[0].weight.grad, pair.reference[0].weight.grad)


def run_recipe(process, name, strategy):
    RECIPES[name][0](process, strategy)


@pytest.mark.parametrize(
    ("name", "strategy"), [(name, each) for name, (_, some) in RECIPES.items() for each in some]
)
def test_unusual_but_valid_loops_are_accepted(pools, name, strategy):
    assert pools(2).call(run_recipe, name, strategy) == [None, None]


def differing_settings(process, strategy):
    for key, values in (("nesterov", (False, True)), ("lr", np.float32([0.1, 1.1]))):
        pair = ModelPair(process, strategy, partial(SGD, momentum=0.9))
        pair.wrapped.param_groups[0][key] = values[pair.rank]
        with pytest.raises(UsageError, match=f"rank 0 has {key}=0.* rank 1 has {key}=1"):
            pair.train(1)
    pair = ModelPair(process, strategy, ADAM)
    pair.train(2)
    pair.wrapped.consolidate_state_dict()
    if pair.rank == 0:
        pair.wrapped.state.clear()
    with pytest.raises(UsageError, match="the optimizer's state"):
        pair.train(1)


@every_strategy
def test_settings_and_states_that_differ_are_refused_in_that_step(pools, strategy):
    assert pools(2).call(differing_settings, strategy) == [None, None]
