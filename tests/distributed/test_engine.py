"""Tests what the engine promises beyond the contract: exact bits, bounded memory, no races."""

import os
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from contract import DTYPES
from support import assert_same, random_tensor, reference, run_ranks

from gradwire.comm.backends.engine import join_host
from gradwire.comm.base import OPS
from gradwire.errors import UsageError
from gradwire.system.linux import enter_private_network


def _random_bits(seed, count, dtype):
    """Returns random bits, which include subnormals, infinities, NaN and integers that overflow."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.itemsize == 2:
        return torch.randperm(65536, generator=generator).to(torch.int16).view(dtype)[:count]
    shape = (count * dtype.itemsize,)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(dtype)


def _reduce_random_bits(group, portable):
    comm, _ = join_host(group, portable=portable)
    for dtype in DTYPES:
        for count in (65536, 1001):
            inputs = [_random_bits(rank, count, dtype) for rank in range(comm.size)]
            shared = comm.allocate(count + 1, dtype)[1:]
            for op in OPS:
                for mine in (inputs[comm.rank].clone(), shared.copy_(inputs[comm.rank])):
                    comm.all_reduce(mine, op)
                    assert_same(mine, reference(inputs, op), (dtype, op))
    return comm.path(torch.float32)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("ranks", [2, 3])
def test_sums_run_in_rank_order_and_round_once(ranks, portable):
    paths = run_ranks(ranks, _reduce_random_bits, portable)
    assert len(set(paths)) == 1
    assert not portable or paths[0] == "shared memory, portable"


def _move_long_tensors(group):
    """Moves tensors so long that both kinds of store take turns, at an odd alignment."""
    comm, count = join_host(group)[0], 20 * 2**20 + 3
    inputs = [_random_bits(rank, count, torch.uint8) for rank in range(2)]
    mine, theirs, peer = inputs[comm.rank], inputs[1 - comm.rank], 1 - comm.rank
    got = torch.zeros(count + 1, dtype=torch.uint8)[1:]
    for handle in comm.exchange([(mine, peer)], [(got, peer)], 0):
        handle.wait()
    right = [torch.equal(got, theirs)]
    comm.broadcast(got.copy_(mine), 1)
    right.append(torch.equal(got, inputs[1]))
    comm.reduce(got.copy_(mine), 1)
    right.append(torch.equal(got, mine + theirs * comm.rank))
    comm.scatter_parts(got.zero_(), inputs, 0)
    return [*right, torch.equal(got, mine)]


def test_long_tensors_are_right_whichever_stores_copy_them():
    assert run_ranks(2, _move_long_tensors) == [[True] * 4] * 2


def _random_operations(group, steps):
    """Runs `steps` random operations on ordinary and shared memory, and checks each result."""
    comm, _ = join_host(group, chunk_bytes=512)
    plan, own = random.Random(1), random.Random(comm.rank)
    arenas = [comm.allocate(8 * 5000, torch.uint8) for _ in range(2)]
    for step in range(steps):
        dtype, op = plan.choice(DTYPES), plan.choice(OPS)
        count = plan.choice([0, 1, 127, 128, 129, plan.randrange(4000)])
        kind, root = plan.randrange(6), plan.randrange(comm.size)
        inputs = [random_tensor(step * 7 + rank, count, dtype) for rank in range(comm.size)]
        mine = inputs[comm.rank].clone()
        # Ranks agree on a place, or each picks its own: ordinary, or anywhere in either buffer.
        chooser = plan if plan.random() < 0.5 else own
        if chooser.random() < 0.6:
            mine = chooser.choice(arenas).view(dtype)[chooser.randrange(2) :][:count].copy_(mine)
        if own.random() < 0.02:
            time.sleep(own.random() * 0.003)
        if kind <= 1:
            comm.all_reduce(mine, op)
            expected = reference(inputs, op)
        elif kind == 2:
            comm.broadcast(mine, root)
            expected = inputs[root]
        elif kind == 3:
            share, mine = mine, torch.empty(count * comm.size, dtype=dtype)
            comm.all_gather(mine, share)
            expected = torch.cat(inputs)
        elif kind == 4:
            comm.reduce_scatter(mine, mine.repeat(comm.size), op)
            expected = reference(inputs, op)
        else:
            send = comm.isend(inputs[comm.rank], (comm.rank + 1) % comm.size, root)
            comm.irecv(mine, (comm.rank - 1) % comm.size, root).wait()
            send.wait()
            expected = inputs[comm.rank - 1]
        assert torch.equal(mine, expected), (step, kind, dtype, op, count)
    return step + 1


@pytest.mark.parametrize("ranks", [2, 3])  # and 5 under `make stress`
def test_thousands_of_mixed_operations_with_random_delays(ranks):
    assert run_ranks(ranks, _random_operations, 3000) == [3000] * ranks


def _two_groups(group):
    comms = [join_host(group.with_prefix(name), chunk_bytes=4096)[0] for name in "ab"]
    peer = 1 - group.rank
    inboxes = [[torch.empty(50_000) for _ in range(20)] for _ in comms]
    handles = [
        handle
        for index, (comm, inbox) in enumerate(zip(comms, inboxes, strict=True))
        for tag, tensor in enumerate(inbox)
        for handle in (
            comm.isend(torch.full((50_000,), 100.0 * index + tag), peer, tag),
            comm.irecv(tensor, peer, tag),
        )
    ]
    # Each rank waits on the other group first, so this ends only if both move unattended.
    for handle in handles if group.rank else reversed(handles):
        handle.wait()

    def count_up(comm):
        return [comm.all_reduce(t := torch.full((9000,), i)) or int(t.min()) for i in range(200)]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(count_up, comms)) == [list(range(0, 400, 2))] * 2
    return [[tensor.unique().tolist() for tensor in inbox] for inbox in inboxes]


def test_many_calls_in_flight_on_two_groups():
    expected = [[[100.0 * index + tag] for tag in range(20)] for index in range(2)]
    assert run_ranks(2, _two_groups) == [expected] * 2


def _reduce_over_2_gib(group):
    comm, _ = join_host(group)
    count = 2**31 + 70
    tensor = torch.full((count,), group.rank + 1, dtype=torch.int8)
    tensor[-1] = 20
    before = psutil.Process().memory_full_info().pss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    comm.all_reduce(tensor)
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak)
    grown = max(grown, psutil.Process().memory_full_info().pss - before)
    low, high = torch.aminmax(tensor[:-1])
    return int(low), int(high), int(tensor[-1]), grown < 8 * 2**20


def test_over_2_gib_is_right_and_takes_no_more_memory():
    assert run_ranks(2, _reduce_over_2_gib) == [(3, 3, 40, True)] * 2


def _memfds():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if "memfd:gradwire" in str(link.readlink())]


def _footprint(group):
    """Returns the engine's shared memory at the start, with a buffer, and after freeing it."""
    comm, _ = join_host(group)
    (memfd,) = _memfds()
    base = memfd.stat().st_blocks * 512
    comm.barrier()
    buffer = comm.allocate(2**20, torch.float32)
    held = memfd.stat().st_blocks * 512 - base
    comm.barrier()
    del buffer
    comm.barrier()
    left = memfd.stat().st_blocks * 512 - base
    comm.barrier()
    kept = comm.allocate(5, torch.int64).fill_(7)
    comm.close()
    with pytest.raises(UsageError, match="closed"):
        comm.barrier()
    return base / comm.size, held / comm.size, left, kept.sum().item(), _memfds()


@pytest.mark.parametrize("ranks", [2, 12])
def test_memory_is_small_and_buffers_are_given_back(ranks):
    for base, held, left, kept, descriptors in run_ranks(ranks, _footprint):
        assert base < 2.5 * 2**20
        assert (held, left, kept, descriptors) == (4 * 2**20, 0, 35, [])


def _close_in_a_child(group):
    comm, _ = join_host(group)
    buffer = comm.allocate(10_000, torch.float32).fill_(1)
    if (child := os.fork()) == 0:
        comm.close()
        del comm, buffer
        os._exit(0)
    os.waitpid(child, 0)
    comm.all_reduce(buffer)
    return buffer.unique().tolist()


def test_a_forked_child_leaves_the_group_and_its_buffers_alone():
    assert run_ranks(2, _close_in_a_child) == [[2.0]] * 2


def _one_rank_in_another_namespace(group):
    """Puts rank 1 in a network namespace of its own, and returns the hosts found and a sum."""
    if group.rank == 1:
        enter_private_network()
    comm, hosts = join_host(group)
    comm.all_reduce(tensor := torch.tensor([10.0**group.rank]))
    return hosts, tensor.item()


def test_hosts_are_found_by_reachability_and_not_by_host_name():
    hosts = [[0, 2], [1]]
    assert run_ranks(3, _one_rank_in_another_namespace) == [(hosts, 101), (hosts, 10), (hosts, 101)]


def _cpu_time_of_a_wait(group):
    comm, _ = join_host(group)
    if group.rank:
        time.sleep(1)
    before = time.process_time()
    comm.barrier()
    return time.process_time() - before


def test_a_waiting_rank_uses_little_cpu():
    assert run_ranks(2, _cpu_time_of_a_wait)[0] < 0.25


def _reduce_unsupported_tensors(group):
    comm, _ = join_host(group)
    for tensor in (torch.ones(3, dtype=torch.complex64), torch.ones(3, device="meta")):
        with pytest.raises(UsageError, match="takes CPU tensors of float32"):
            comm.all_reduce(tensor)
    return "refused"


def test_tensors_that_the_core_cannot_address_are_refused():
    assert run_ranks(1, _reduce_unsupported_tensors) == ["refused"]
