"""Tests the backend "gradwire" through torch.distributed alone."""

import os
import threading
import time
import warnings
import weakref
from datetime import timedelta

import drop_in_async  # noqa: F401 (it adds to PROGRAMS)
import pytest
import torch
import torch.distributed as dist
from drop_in import PROGRAMS
from drop_in_trainers import TRAINERS

import gradwire.backend

LAYOUTS = [(1, ()), (2, ()), (3, ()), (5, (2, 1, 2))]


def _join(rank):
    """Initialises the default group on our backend, once, and returns its rank and size."""
    group = rank.group
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        where = {
            "store": group.with_prefix("torch").store,
            "rank": group.rank,
            "world_size": group.size,
        }
        dist.init_process_group("gradwire", timeout=timedelta(seconds=40), **where)
    assert type(dist.group.WORLD).__name__ == "GradwireGroup"
    return group.rank, group.size


def run_program(rank, name):
    PROGRAMS[name](*_join(rank))
    return rank.group.rank


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS)
def test_programs(pools, ranks, hosts, name):
    assert pools(ranks, emulated=hosts).call(run_program, name) == list(range(ranks))


def train_on_both(rank, name):
    """Checks that a trainer gives the same result on our backend as on Gloo."""
    _join(rank)
    gloo = rank.cached("gloo", lambda: dist.new_group(backend="gloo"))
    ours, theirs = TRAINERS[name](dist.group.WORLD), TRAINERS[name](gloo)
    # Three ranks may add in another order than Gloo's, and 16 bits round once and not twice.
    rounding = 0 if rank.group.size == 2 else 1e-3 if "16" in name else 1e-5
    torch.testing.assert_close(ours, theirs, rtol=0, atol=rounding)
    return len(ours)


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize(("ranks", "hosts"), [(2, ()), (3, (2, 1))])
def test_training_matches_gloo(pools, ranks, hosts, name):
    assert min(pools(ranks, emulated=hosts).call(train_on_both, name)) >= 4


def calls_on_gloo(rank):
    """Runs every collective, and returns the names of those that reached the inner Gloo group."""
    from torch.profiler import profile

    own, size = _join(rank)
    one, whole = torch.ones(4), torch.ones(4 * size)
    with profile() as trace:
        dist.all_reduce(one)
        dist.broadcast(one, 0)
        dist.all_gather([*whole.split(4)], one)
        dist.reduce_scatter(one, [*whole.split(4)])
        dist.barrier()
        dist.all_to_all_single(whole, whole.clone())
        dist.reduce(one, 0)
        dist.gather(one, None if own else [*whole.split(4)])
        dist.scatter(one, None if own else [*whole.split(4)])
        send = dist.isend(whole, (own + 1) % size)
        dist.recv(whole.clone())
        send.wait()
        dist.all_reduce(one.int(), dist.ReduceOp.BOR)
    return [event.name for event in trace.events() if event.name.startswith("gloo:")]


@pytest.mark.parametrize(("ranks", "hosts"), [(2, ()), (3, (2, 1))])
def test_all_but_a_bitwise_reduction_goes_through_the_engine(pools, ranks, hosts):
    assert pools(ranks, emulated=hosts).call(calls_on_gloo) == [["gloo:all_reduce"]] * ranks


def bytes_on_links(rank):
    """Returns how many tensors this host sends in a broadcast, all-gather and reduce-scatter."""
    from gradwire.system.network import bytes_sent

    _, size = _join(rank)
    one, whole = torch.ones(250_000), torch.ones(250_000 * size)
    sent = []
    for call in (
        lambda: dist.broadcast(one, 1),
        lambda: dist.all_gather([*whole.chunk(size)], one),
        lambda: dist.reduce_scatter(one, [*whole.chunk(size)]),
    ):
        before = bytes_sent("eth0")
        dist.barrier()
        call()
        dist.barrier()
        sent.append(round((bytes_sent("eth0") - before) / one.nbytes))
    return sent


def test_a_byte_crosses_to_each_host_once(pools):
    sent = pools(5, emulated=(2, 1, 2)).call(bytes_on_links)
    assert [sent[0], sent[2], sent[3]] == [[2, 4, 3], [0, 2, 4], [0, 4, 3]]


def beside_another_devices_backend(rank):
    own, _ = _join(rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group = dist.new_group(backend="cpu:gradwire,cuda:gloo")
    for name in ("ddp", "sparse gradients", "zero", "fsdp2"):
        torch.testing.assert_close(TRAINERS[name](group), TRAINERS[name](dist.group.WORLD))
    if torch.__version__ < "2.14":
        with pytest.raises(gradwire.UsageError, match="refuses CUDA tensors; upgrade torch"):
            dist.all_reduce(torch.ones(1, device="meta"), group=group)
        assert ["starts without gloo" in str(each.message) for each in caught] == [True] * (not own)
    else:
        names = [group._get_backend(torch.device(each)).name() for each in ("cpu", "cuda")]
        assert (names, caught) == (["gradwire", "gloo"], [])
        with pytest.raises(gradwire.MismatchError):  # which only the engine would notice
            dist.all_reduce(torch.ones(1 + own), group=group)
    dist.destroy_process_group(group)
    return own


def test_a_group_with_a_backend_for_each_device(pools):
    assert pools(2).call(beside_another_devices_backend) == [0, 1]


def sum_while_gloo_frees_a_tensor(rank):
    """Starts a sparse sum while Gloo's thread holds its queue and needs the GIL."""
    own, size = _join(rank)
    store = rank.group.with_prefix("sparse").store
    summed, dropped, freeing = (threading.Event() for _ in range(3))
    first, second = (torch.eye(size)[own].to_sparse() for _ in range(2))
    if own:
        store.wait(["hooked"])
        dist.all_reduce(first)
        dist.barrier()
    else:
        weakref.finalize(first, lambda: (freeing.set(), time.sleep(0.3)))
        work = dist.all_reduce(first, async_op=True)
        # The callback holds up Gloo's thread until that thread is the tensor's last owner.
        work.get_future().add_done_callback(lambda _: (summed.set(), dropped.wait(20)))
        store.set("hooked", "")
        assert summed.wait(20)
        del first, work
        dist.barrier()
        assert not freeing.is_set()
        dropped.set()
        assert freeing.wait(20)
    dist.all_reduce(second)
    return second.to_dense().tolist()


def test_a_sparse_all_reduce_waits_for_gloos_queue_without_the_gil(pools):
    assert pools(2).call(sum_while_gloo_frees_a_tensor) == [[1, 1]] * 2
