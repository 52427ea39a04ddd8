"""Random training loops give the weights of one process, or every rank refuses them by name."""

import copy
import random
import re
from functools import partial

import loop_actions
import pytest
import torch
import torch.distributed as dist
from loop_actions import ANY_TIME, AVERAGING, LOCAL, ON_ONE_RANK, ON_THE_MEAN, ON_VALUES, Loop, Net
from test_backend import _join

from gradwire import DistributedOptimizer, Plan, UsageError

OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    # With the usual eps, Adam would turn the rounding of a gradient near 0 into a whole step.
    partial(torch.optim.AdamW, lr=0.01, eps=1e-4),
    partial(torch.optim.AdamW, lr=0.01, eps=1e-4, fused=True),
]
# The errors that the strategy ps may raise, and only in a loop that has used a gradient's values.
PS_ERRORS = r"no rank holds a whole gradient|\.grad of \S+ was (replaced|edited)|a placeholder"
STEPS = 4


def _draw_step(draw, uses_values):
    """Returns the actions before one call of step()."""
    actions, averaged = [], False
    for _ in range(draw.randint(1, 6)):
        kinds = [AVERAGING, LOCAL, ANY_TIME, ANY_TIME]
        kinds += [ON_VALUES, *[ON_THE_MEAN] * averaged] * uses_values
        kind = draw.choice(kinds)
        actions.append(draw.choice(kind))
        averaged = kind is AVERAGING or (averaged and kind is not LOCAL)
    return actions


def _assert_same_weights(ours, reference):
    torch.testing.assert_close(ours.net.state_dict(), reference.net.state_dict(), rtol=0, atol=1e-7)
    flat = torch.cat([each.flatten() for each in ours.net.state_dict().values()]).cpu()
    dist.broadcast(first := flat.clone(), 0)
    assert torch.equal(flat, first)


def _run_loop(process, strategy, backend, seed, done):
    """Returns how the loop ended. `done` collects the actions, for the report of a failure."""
    rank, size = _join(process)
    draw = random.Random(seed)
    torch.manual_seed(seed)
    # Of the wider model's weights, a step compares only a sample between the ranks.
    net, make = Net(draw.choice([5, 901])).to(process.group.device), draw.choice(OPTIMIZERS)
    other = copy.deepcopy(net)
    plan = Plan(strategy=strategy, backend=backend, bucket_bytes=draw.choice([None, 0, 2000]))
    wrapped = DistributedOptimizer(make(net.parameters()), net, plan=plan)
    ours, reference = Loop(net, wrapped, [rank]), Loop(other, make(other.parameters()), range(size))
    uses_values = strategy != "ps" or seed % 3 == 0
    try:
        for _ in range(STEPS):
            for action in _draw_step(draw, uses_values):
                done.append((action.__name__, number := draw.randrange(1000)))
                action(ours, number)
                action(reference, number)
            done.append("step")
            wrapped.step()
            reference.optimizer.step()
            _assert_same_weights(ours, reference)
    except UsageError as error:
        if strategy == "ps" and uses_values and re.search(PS_ERRORS, str(error)):
            return f"refused after {len(done)} actions"
        raise

    if size == 1:
        return "trained"
    action = ON_ONE_RANK[seed % len(ON_ONE_RANK)]
    done.append(action.__name__)
    loop_actions.backward(ours, seed)
    causes = [action(ours, seed // len(ON_ONE_RANK)) if rank == 0 else None]
    dist.broadcast_object_list(causes, 0)
    with pytest.raises(UsageError, match=causes[0]):
        wrapped.step()
    return "trained"


def run_loops(process, strategy, seeds, backend="auto"):
    endings = []
    for seed in seeds:
        done = []
        process.heartbeat()
        try:
            endings.append(_run_loop(process, strategy, backend, seed, done))
        except BaseException as error:
            raise AssertionError(f"seed {seed}, after {done}") from error
    return endings


@pytest.mark.parametrize("strategy", ["allreduce", "simple", "ps"])
@pytest.mark.parametrize(("ranks", "hosts", "count"), [(2, (), 44), (3, (), 11), (2, (1, 1), 11)])
def test_random_loops(pools, ranks, hosts, count, strategy):
    seeds = [*range(1000 * ranks + 100 * len(hosts), 10_000)][:count]
    first, *others = pools(ranks, emulated=hosts).call(run_loops, strategy, seeds)
    assert all(endings == first for endings in others)
    assert first.count("trained") >= (count // 2 if strategy == "ps" else count)
