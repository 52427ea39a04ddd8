"""Tests that whatever observes the dispatcher sees the same calls on the backend as on Gloo."""

import contextlib
import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from drop_in import _every_collective
from drop_in_trainers import ddp, fsdp2
from support import assert_same
from test_backend import _join
from torch.utils._python_dispatch import TorchDispatchMode

LAYOUTS = [(2, ()), (3, (2, 1))]
AFTER_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _comparable(value, group):
    """Returns an operator's argument in a form that can be compared between two groups."""
    if isinstance(value, list | tuple):
        return [_comparable(item, group) for item in value]
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, torch.ScriptObject) and value._type().name() == "ReduceOp":
        return value.op()
    if isinstance(value, torch.ScriptObject):
        return dist.ProcessGroup.unbox(value) is group
    return value


@contextlib.contextmanager
def recording_kernels(group, works=None):
    """Yields the list of calls that kernels registered for `BackendSelect` see."""
    seen = []

    def kernel_for(operator):
        def kernel(keys, *args):
            seen.append((operator.name(), _comparable(args, group)))
            returned = operator.redispatch(keys & AFTER_BACKEND_SELECT, *args)
            if works is not None:
                works.append(returned[1] if isinstance(returned, tuple) else returned)
            return returned

        return kernel

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::"):
                operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                library.impl(operator, kernel_for(operator), "BackendSelect", with_keyset=True)
        yield seen


@contextlib.contextmanager
def recording_mode(group):
    """Yields the list of `c10d` calls that a TorchDispatchMode sees."""
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                # An observer may compute, as one that looks for NaN does.
                assert (torch.ones(2, 2) @ torch.ones(2, 2)).sum().item() == 8
                seen.append((operator.name(), _comparable(args, group)))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        yield seen


@contextlib.contextmanager
def comm_debug_mode(group):
    """Yields a list that gets CommDebugMode's counts when the block ends."""
    from torch.distributed.tensor.debug import CommDebugMode

    seen = []
    with CommDebugMode() as mode:
        yield seen
    seen += sorted((str(operator), count) for operator, count in mode.get_comm_counts().items())


@contextlib.contextmanager
def profiler(group):
    """Yields a list that gets the profiler's `c10d` events when the block ends."""
    seen = []
    with torch.profiler.profile(record_shapes=True) as trace:
        yield seen
    seen += [(event.name, event.input_shapes) for event in trace.events() if "c10d::" in event.name]


OBSERVERS = {
    observer.__name__: observer
    for observer in (recording_kernels, recording_mode, comm_debug_mode, profiler)
}


def _program(group, rank, size):
    """Runs every collective from Python, functional ones, messages, and DDP's calls from C++."""
    from torch.distributed import _functional_collectives as functional

    results = [_every_collective(group, rank, size, torch.int32, flag) for flag in (False, True)]
    whole = torch.arange(2.0 * size) + rank
    results.append(functional.all_reduce(whole, "sum", group) + 1)
    results.append(functional.all_gather_tensor(whole, 0, group) + 1)
    results.append(functional.reduce_scatter_tensor(whole, "sum", 0, group) + 1)
    results.append(functional.all_to_all_single(whole, None, None, group) + 1)
    if rank < 2:
        (dist.recv if rank else dist.send)(whole, 1 - rank, group)
    dist.monitored_barrier(group)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    model(torch.full((1, 2), 3.0 * rank)).sum().backward()
    return [*results, model.module.weight.grad]


def observe_both(rank, name):
    rank_and_size = _join(rank)
    gloo = rank.cached("gloo", lambda: dist.new_group(backend="gloo"))
    with OBSERVERS[name](gloo) as theirs:
        expected = _program(gloo, *rank_and_size)
    with OBSERVERS[name](dist.group.WORLD) as ours:
        actual = _program(dist.group.WORLD, *rank_and_size)
    assert ours == theirs
    assert_same(actual, expected)
    return len(ours)


@pytest.mark.parametrize("name", OBSERVERS)
@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS)
def test_an_observer_sees_what_it_sees_on_gloo(pools, ranks, hosts, name):
    assert min(pools(ranks, emulated=hosts).call(observe_both, name)) >= 12


def observe_on_one_rank(rank):
    rank_and_size = _join(rank)
    gloo = rank.cached("gloo", lambda: dist.new_group(backend="gloo"))
    expected = _program(gloo, *rank_and_size), ddp(gloo, sparse=True), fsdp2(gloo)
    world = dist.group.WORLD
    with recording_kernels(world) if rank_and_size[0] == 0 else contextlib.nullcontext([]) as seen:
        actual = _program(world, *rank_and_size), ddp(world, sparse=True), fsdp2(world)
    assert_same(actual, expected)
    return bool(seen)


def test_one_rank_may_be_observed_while_the_other_is_not(pools):
    assert pools(2).call(observe_on_one_rank) == [True, False]


def futures_in_a_kernel(rank):
    own_rank, size = _join(rank)
    time.sleep(0.3 * (own_rank == 1))  # so that the other ranks' calls are queued
    with recording_kernels(dist.group.WORLD, boxed := []):
        dist.all_reduce(torch.ones(2), async_op=True)
        dist.all_reduce(torch.tensor([1 << own_rank]), dist.ReduceOp.BOR, async_op=True)
        dist.broadcast(torch.tensor([own_rank]), size - 1, async_op=True)
        dist.barrier(async_op=True)
    values = [dist.Work.unbox(work).get_future().wait() for work in boxed]
    return [[tensor.tolist() for tensor in value] for value in values]


@pytest.mark.parametrize(("ranks", "hosts"), LAYOUTS)
def test_the_work_that_a_kernel_gets_back_has_a_future(pools, ranks, hosts):
    expected = [[[ranks, ranks]], [[2**ranks - 1]], [[ranks - 1]], []]
    assert pools(ranks, emulated=hosts).call(futures_in_a_kernel) == [expected] * ranks


def mode_that_replaces_a_tensor(rank):
    """Runs an all-reduce under a mode that replaces its tensor and makes calls of its own."""
    _join(rank)
    gloo = rank.cached("gloo", lambda: dist.new_group(backend="gloo"))
    own, replaced, given = torch.ones(1), torch.full((1,), 5.0), torch.ones(1)

    class Replacing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            dist.all_reduce(own, group=gloo)
            dist.all_reduce(own)
            return operator([replaced], *args[1:])

    with Replacing():
        dist.all_reduce(given)
    return own.item(), replaced.item(), given.item()


def test_a_mode_may_change_a_call_and_make_its_own(pools):
    assert pools(2).call(mode_that_replaces_a_tensor) == [[4, 10, 1]] * 2


def execution_trace(rank, folder):
    path = Path(folder, f"{_join(rank)[0]}.json")
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    dist.all_reduce(torch.ones(3))
    observer.stop()
    observer.unregister_callback()
    names = [node["name"] for node in json.loads(path.read_text())["nodes"]]
    return names.count("c10d::allreduce_")


def test_an_execution_trace_holds_the_all_reduce(pools, tmp_path):
    assert pools(2).call(execution_trace, str(tmp_path)) == [1, 1]
