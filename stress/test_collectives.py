"""A million mixed collectives with random delays, every result checked."""

import random
import time

import pytest
import torch
from support import random_tensor, reference

from gradwire.comm.backends import tcp_mesh
from gradwire.comm.backends.engine import join_host
from gradwire.comm.base import OPS
from gradwire.comm.connect import join_engine
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.pool import LocalPool

CALLS, LONGEST = 1_000_000, 6000
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.uint8]


def mixed(rank, calls):
    """Inputs are windows into fixed data, so a stale or misplaced chunk gives another answer."""
    group = rank.group.with_prefix("mixed")
    if len(rank.hosts) == 1:
        comm, _ = join_host(group, chunk_bytes=2048)
    else:  # so that even these short tensors take every path, and fill the pipeline
        tcp_mesh._ONE_STEP_BYTES, tcp_mesh._MESSAGE_BYTES = 512, 1024
        comm = join_engine(group)
    ranks, own = comm.size, comm.rank
    length = LONGEST * (ranks + 4)
    data = {dtype: [random_tensor(r, length, dtype) for r in range(ranks)] for dtype in DTYPES}
    sums = {(dtype, op): reference(data[dtype], op) for dtype in DTYPES for op in OPS}
    arenas = {dtype: comm.allocate(LONGEST, dtype) for dtype in DTYPES}
    shared_rng, own_rng = random.Random(0), random.Random(own + 1)
    for call in range(calls):
        dtype, op, root = (
            shared_rng.choice(DTYPES),
            shared_rng.choice(OPS),
            shared_rng.randrange(ranks),
        )
        count = shared_rng.randrange(LONGEST if shared_rng.random() < 0.1 else 70)
        start, kind = shared_rng.randrange(4 * LONGEST), shared_rng.randrange(8)
        window, inputs = slice(start, start + count), data[dtype]
        mine = inputs[own][window].clone()
        if own_rng.random() < 0.001:
            time.sleep(own_rng.random() * 0.002)
        if kind <= 1:
            mine = arenas[dtype][:count].copy_(mine) if kind else mine
            comm.all_reduce(mine, op)
            expected = sums[dtype, op][window]
        elif kind == 2:
            comm.broadcast(mine, root)
            expected = inputs[root][window]
        elif kind == 3:
            share, mine = mine, mine.new_empty(count * ranks)
            comm.all_gather(mine, share)
            expected = torch.cat([each[window] for each in inputs])
        elif kind == 4:
            comm.reduce_scatter(mine, inputs[own][start : start + count * ranks], op)
            expected = sums[dtype, op][start + own * count : start + (own + 1) * count]
        elif kind == 5:
            comm.reduce(mine, root, op)
            expected = (sums[dtype, op] if own == root else inputs[own])[window]
        elif kind == 6:
            mine = mine.new_empty(count * ranks)
            comm.all_to_all(mine, inputs[own][start : start + count * ranks])
            expected = torch.cat([each[start + own * count :][:count] for each in inputs])
        else:
            send = comm.isend(inputs[own][window], (own + 1) % ranks, root)
            comm.irecv(mine, (own - 1) % ranks, root).wait()
            send.wait()
            expected = inputs[own - 1][window]
        assert torch.equal(mine, expected), (call, kind, dtype, op, count)
        if call % 10_000 == 0:
            rank.heartbeat()
    return call + 1


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_a_million_collectives(ranks):
    with LocalPool(LaunchConfig(ranks=ranks, timeout=60)) as pool:
        assert pool.call(mixed, CALLS) == [CALLS] * ranks


@pytest.mark.parametrize("hosts", [(1, 1), (1, 1, 1), (2, 1, 2)])
def test_collectives_between_hosts(hosts):
    with LocalPool(LaunchConfig(ranks=sum(hosts), timeout=60, emulated=hosts)) as pool:
        assert pool.call(mixed, CALLS // 10) == [CALLS // 10] * sum(hosts)
