"""Adds the programs that test `Work` objects, futures and calls in flight to `PROGRAMS`."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from drop_in import program
from torch.distributed import ReduceOp


@program
def works_and_futures(rank, size):
    work = dist.all_reduce(tensor := torch.ones(5), async_op=True)
    doubled = work.get_future().then(lambda done: done.value()[0] * 2)
    assert doubled.wait().tolist() == [2 * size] * 5
    assert (work.wait(), work.is_completed(), work.result()[0] is tensor) == (True, True, True)
    with dist._coalescing_manager(async_ops=True) as manager:
        for addend in (tensors := [torch.ones(2), torch.ones(70_000)]):
            dist.all_reduce(addend)
    manager.wait()
    assert torch.cat(tensors).unique().tolist() == [size]
    world = dist.group.WORLD
    for form in ([[tensor]], [tensor], [[tensor], ReduceOp.MAX], [tensor, ReduceOp.MAX]):
        tensor.fill_(1)
        world.allreduce(*form).wait()
        assert tensor[0] == (size if len(form) == 1 else 1)
    world.broadcast(tensor.fill_(rank), size - 1).wait()
    world.allgather(rows := [torch.zeros(5) for _ in range(size)], tensor).wait()
    world.reduce_scatter(tensor, rows).wait()
    world.barrier().wait()
    assert tensor[0] == size * (size - 1)
    assert (dist.get_backend(), world.name(), world.rank()) == ("gradwire", "gradwire", rank)
    dist.monitored_barrier(timeout=timedelta(seconds=30))


@program
def a_blocking_calls_work_has_its_result(rank, size):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    tensors = [torch.ones(2), torch.full((3,), 2.0)]
    works = [dist.group.WORLD.allreduce([tensor], options) for tensor in tensors]
    for work, tensor in zip(works, tensors, strict=True):
        assert work.result()[0] is work.get_future().wait()[0] is tensor
    assert (tensors[0][0], tensors[1][0]) == (size, 2 * size)


@program
def a_future_has_its_value_once_its_work_was_waited_for(rank, size):
    time.sleep(0.3 * (rank == 1))
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(20)]
    for work, future in [(work, work.get_future()) for work in works]:
        work.wait()
        assert future.value()[0] == size


@program
def a_work_that_only_cpp_holds_still_finishes(rank, size):
    time.sleep(0.3 * (rank == 1))
    calls = [
        lambda: dist.all_reduce(torch.ones(3), async_op=True),
        lambda: dist.all_reduce(torch.tensor([1 << rank]), ReduceOp.BOR, async_op=True),
    ]
    works = [dist.Work.unbox(call().boxed()) for call in calls]
    assert all(work.wait() for work in works)
    assert [work.get_future().value()[0][0] for work in works] == [size, 2**size - 1]


@program
def every_alias_of_a_method_returns_a_full_work(rank, size):
    world, share, whole = dist.group.WORLD, torch.ones(2), torch.ones(2 * size)
    works = [
        world._allgather_base(whole, share),
        world.allgather_into_tensor_coalesced([whole], [share]),
        world.alltoall_base(whole, whole.clone(), [], []),
        world._reduce_scatter_base(share, whole),
        world.reduce_scatter_tensor_coalesced([share], [whole], dist.ReduceScatterOptions()),
        world.broadcast(tensor=share, root=0),
        world.allreduce(tensor=share, op=ReduceOp.MAX),
        world.allreduce(tensors=[share]),
        world.barrier(timeout=timedelta(seconds=30)),
    ]
    assert all(work.wait() and work.is_completed() for work in works)
    assert share.tolist() == [size**2] * 2


@program
def an_operator_called_directly_may_overtake_a_queued_call(rank, size):
    """Calls an operator as compiled code does. Ranks must still agree on which calls match."""
    time.sleep(0.3 * (rank == 1))
    first = dist.all_reduce(torch.ones(3), async_op=True)
    second = dist.all_reduce(bits := torch.tensor([1 << rank]), ReduceOp.BOR, async_op=True)
    share, whole = torch.full((2,), float(rank)), torch.empty(2 * size)
    _, work = torch.ops.c10d._allgather_base_(whole, share, dist.group.WORLD.boxed())
    assert all(pending.wait() for pending in (dist.Work.unbox(work), first, second))
    assert (whole[::2].tolist(), bits.item()) == ([*range(size)], 2**size - 1)


@program
def the_sequence_number_counts_collectives_and_not_messages(rank, size):
    world, whole = dist.group.WORLD, torch.ones(size)
    sparse = torch.sparse_coo_tensor([[0]], [1.0], (2,), check_invariants=True)
    calls = [
        lambda: dist.all_reduce(torch.ones(3)),
        lambda: dist.all_reduce(torch.ones(3, 3).t()),
        lambda: dist.all_reduce(torch.ones(3), async_op=True),
        lambda: dist.all_reduce(sparse),
        lambda: dist.reduce(torch.ones(3), 0),
        lambda: dist.broadcast(torch.ones(3), 0),
        lambda: dist.Work.unbox(
            torch.ops.c10d._allgather_base_(whole, torch.ones(1), world.boxed())[1]
        ).wait(),
        dist.monitored_barrier,
        dist.barrier,
    ]
    for call in calls:
        before = world._get_sequence_number_for_group()
        if size > 1 and rank < 2:
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        call()
        assert world._get_sequence_number_for_group() == before + 1


@program
def an_asynchronous_call_does_not_wait_for_a_peer_that_waits_for_us(rank, size):
    other = dist.new_group()
    for _ in range(3 * (size > 1)):
        first, second = torch.ones(50_000), torch.ones(7)
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        calls = [(first, None), (second, other)][:: -1 if rank % 2 else 1]
        works = [dist.all_reduce(t, group=group, async_op=True) for t, group in calls]
        if rank == 0:
            assert not works[0].is_completed()
            with pytest.raises(TimeoutError):
                works[0].wait(timedelta(milliseconds=5))
            dist.send(torch.zeros(1), 1)
        assert all(work.wait() for work in works)
        assert (first[-1], second[0]) == (size, size)
    dist.destroy_process_group(other)


@program
def a_callback_may_wait_for_a_later_collective(rank, size):
    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    time.sleep(0.4 * (rank == 1))
    chained = dist.all_reduce(torch.ones(3), async_op=True).get_future().then(reduce_again)
    assert chained.wait().tolist() == [size**2] * 3


@program
def a_gloo_work_survives_a_short_wait_and_its_callback_may_block(rank, size):
    def reduce_again(done):
        dist.all_reduce(done.value()[0])
        return done.value()[0]

    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(torch.tensor([1 << rank]), ReduceOp.BOR, async_op=True)
    later = dist.all_reduce(torch.ones(1), async_op=True)
    chained = work.get_future().then(reduce_again)
    if rank == 0 and size > 1:
        time.sleep(0.05)  # until the later call waits for it too
        with pytest.raises(RuntimeError, match=r"(?i)timed out|did not finish"):
            work.wait(timedelta(milliseconds=5))
        dist.send(torch.zeros(1), 1)
    assert (chained.wait().item(), later.result()[0].item()) == (size * (2**size - 1), size)
