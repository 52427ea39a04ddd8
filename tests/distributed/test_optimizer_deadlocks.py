"""Ranks that wait for each other in different groups all raise, and ranks that are late do not."""

import re
import time
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import raised, run_ranks
from test_backend import _join
from test_optimizer_faults import SGD, ModelPair, _out_of_memory
from torch import nn

from gradwire import DistributedOptimizer, Plan


def _init(group, backend):
    where = {
        "store": group.with_prefix("torch").store,
        "rank": group.rank,
        "world_size": group.size,
    }
    dist.init_process_group(backend, timeout=timedelta(seconds=60), **where)


def uneven_batches(group, backend, strategy):
    _init(group, backend)
    net = nn.Linear(6, 1)
    optimizer = DistributedOptimizer(SGD(net.parameters()), net, strategy=strategy)

    def epoch():
        for step in range(3 + (group.rank == 1)):
            if group.rank == 0 and step == 1:
                time.sleep(1)  # a rank that is only late is no deadlock
            optimizer.zero_grad()
            net(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
        dist.all_reduce(torch.ones(1))

    with warnings.catch_warnings(record=True) as warned:
        kind, text, _ = raised(epoch)
    time.sleep(0.5)  # or the others would only see that this rank has ended
    return kind, " ".join([text, *(str(each.message) for each in warned)])


@pytest.mark.parametrize(
    ("ranks", "backend", "strategy"),
    [(2, "gradwire", "ps"), (3, "gradwire", "allreduce"), (2, "gloo", "simple")],
)
def test_uneven_batches_raise_on_every_rank_with_the_step_counts(ranks, backend, strategy):
    for kind, text in run_ranks(ranks, uneven_batches, backend, strategy):
        assert kind != "WaitTimeoutError"
        assert re.search(r"rank [02] has finished step 3 and waits in \S+all_reduce\(\)", text)
        assert "rank 1 has called backward() in step 4" in text
        assert "timeout" not in text or backend == "gloo"


def uneven_between_hosts(process):
    pair = ModelPair(process, "ps")
    theirs = dist.new_group()
    wrapped = DistributedOptimizer(SGD((net := nn.Linear(2, 2)).parameters()), net)
    wrapped.step()
    backward = net(torch.ones(2)).sum().backward
    _, text, _ = raised(backward if pair.rank else partial(dist.barrier, theirs))
    dist.barrier()
    return text


def test_uneven_batches_between_hosts(pools):
    for text in pools(2, emulated=(1, 1)).call(uneven_between_hosts):
        assert "rank 0 has finished step 1 and waits in torch.distributed.barrier()" in text


def uneven_with_two_wrappers(process, backend):
    rank, _ = _join(process)
    nets = [nn.Linear(2, 2), nn.Linear(2, 2)]
    plan = Plan(backend=backend)
    wrappers = [DistributedOptimizer(SGD(net.parameters()), net, plan=plan) for net in nets]
    kind, text, _ = raised(wrappers[rank].step)
    dist.barrier()
    return kind, text


@pytest.mark.parametrize("backend", ["gradwire", "gloo"])
def test_ranks_that_wait_in_two_wrappers(pools, backend):
    for kind, text in pools(2).call(uneven_with_two_wrappers, backend):
        assert kind == "OutOfSyncError"
        assert "waits in backward() of another optimizer" in text


def failing_before_a_collective_in_backward(process):
    pair = ModelPair(process, "allreduce", bucket_bytes=0)
    theirs = dist.new_group()
    hidden = pair.net[0](torch.ones(4, dtype=torch.float64))
    # As SyncBatchNorm does.
    hidden.register_hook(partial(dist.all_reduce, group=theirs) if pair.rank else _out_of_memory)
    kind, text, _ = raised(pair.net[1](hidden).sum().backward)
    dist.barrier()
    return kind, "different steps" in text


def test_an_exception_in_backward_is_raised_while_another_rank_is_in_a_collective(pools):
    outcomes = pools(2).call(failing_before_a_collective_in_backward)
    assert outcomes == [["OutOfMemoryError", False], ["RankError", True]]


def late_after_uneven_messages(group):
    _init(group, "gloo")
    net = nn.Linear(2, 2)
    optimizer = DistributedOptimizer(SGD(net.parameters()), net)
    dist.monitored_barrier()  # after which Gloo's sequence numbers differ between the ranks
    time.sleep(2 * (group.rank == 2))
    work = dist.all_reduce(total := torch.ones(1), async_op=group.rank != 0)
    optimizer.step()
    if work:
        work.wait()
    dist.barrier()
    return total.item()


def test_a_late_rank_is_no_deadlock():
    assert run_ranks(3, late_after_uneven_messages) == [3, 3, 3]
