"""Defines the checks that every backend must pass. Each runs on every rank, with its `Comm`."""

import math
import time

import pytest
import torch
from support import assert_same, random_tensor, reference

from gradwire.comm.base import OPS
from gradwire.comm.fetch import Fetching
from gradwire.errors import UsageError
from gradwire.units import DTYPE_BYTES

DTYPES = [getattr(torch, name) for name in DTYPE_BYTES]
CHECKS = {}


def check(function):
    """Adds `function` to `CHECKS`."""
    CHECKS[function.__name__] = function
    return function


def _inputs(comm, count, dtype=torch.float32):
    """Returns every rank's input, so that each rank can compute the expected result."""
    return [random_tensor(count + r, count, dtype).to(comm.device) for r in range(comm.size)]


def _lengths(comm):
    return [0, 1, comm.size - 1, 7, 1021, 32768, 32769, 300_007]


@check
def every_type_and_operation(comm):
    for dtype in DTYPES:
        for op in OPS:
            for count in (37, 9001):
                inputs = _inputs(comm, count, dtype)
                mine = inputs[comm.rank].clone()
                comm.all_reduce(mine, op)
                assert_same(mine, reference(inputs, op), (dtype, op, count))


@check
def every_length(comm):
    for count in _lengths(comm):
        inputs = _inputs(comm, count)
        for mine in (inputs[comm.rank].clone(), comm.allocate(count, torch.float32)):
            mine.copy_(inputs[comm.rank])
            comm.all_reduce(mine)
            assert_same(mine, reference(inputs, "sum"), count)
    scalar = torch.tensor(comm.rank + 1.0, device=comm.device)
    comm.all_reduce(scalar)
    assert scalar.item() == comm.size * (comm.size + 1) / 2


@check
def views_leave_their_neighbours_alone(comm):
    views = [lambda t: t[:, ::2], lambda t: t.t(), lambda t: t[3:50], lambda t: t[5:6, 7]]
    for view in views:
        inputs = [tensor.view(100, 101) for tensor in _inputs(comm, 10100)]
        mine, expected = inputs[comm.rank].clone(), inputs[comm.rank].clone()
        view(expected).copy_(reference([view(tensor) for tensor in inputs], "sum"))
        comm.all_reduce(view(mine))
        assert_same(mine, expected)
        view(expected).copy_(reference([view(tensor) for tensor in inputs], "sum"))
        view(mine).mul_(comm.rank == 0)
        comm.broadcast(view(mine), 0)
        assert_same(mine, expected)


@check
def parameters_are_reduced_in_place(comm):
    weight = torch.nn.Parameter(torch.full((4, 5), comm.rank * 2.0, device=comm.device))
    comm.all_reduce(weight, "avg")
    comm.all_reduce(weight.t())
    assert (weight == (comm.size - 1) * comm.size).all()


@check
def extreme_float16_values_survive_an_average(comm):
    values = torch.tensor([65504, -65504, 2**-24, 3 * 2**-24, 1], dtype=torch.float16)
    for repeats in (1, 5000):
        mine = values.repeat(repeats).to(comm.device)
        comm.all_reduce(mine, "avg")
        assert_same(mine.cpu(), values.repeat(repeats))


@check
def inf_and_nan_reach_everyone(comm):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        mine = torch.ones(3, dtype=dtype, device=comm.device)
        if comm.rank == comm.size - 1:
            mine[0], mine[1] = math.inf, math.nan
        comm.all_reduce(mine, "avg")
        assert_same(mine.cpu(), torch.tensor([math.inf, math.nan, 1], dtype=dtype))


@check
def same_bits_on_every_rank(comm):
    for count in (100, 100_003):
        noise = torch.randn(count, generator=torch.Generator().manual_seed(comm.rank))
        first, second = noise.clone().to(comm.device), noise.clone().to(comm.device)
        comm.all_reduce(first)
        comm.all_reduce(second)
        everyone = torch.empty(comm.size, count, device=comm.device)
        comm.all_gather(everyone, first)
        assert_same(everyone, second.expand(comm.size, count))


@check
def broadcast(comm):
    for index, count in enumerate(_lengths(comm)):
        inputs, root = _inputs(comm, count, DTYPES[index]), index % comm.size
        mine = inputs[comm.rank].clone()
        comm.broadcast(mine, root)
        assert_same(mine, inputs[root], count)


@check
def reduce_scatter_and_all_gather(comm):
    for index, count in enumerate(_lengths(comm)):
        dtype, op = DTYPES[index], OPS[index % len(OPS)]
        inputs = _inputs(comm, count * comm.size, dtype)
        expected = reference(inputs, op)
        own = slice(comm.rank * count, (comm.rank + 1) * count)
        whole = inputs[comm.rank].clone()
        share = torch.empty(count, dtype=dtype, device=comm.device)
        comm.reduce_scatter(share, whole, op)
        assert_same(share, expected[own], count)
        assert_same(whole, inputs[comm.rank], "the input must stay as it was")
        gathered = torch.empty_like(whole)
        comm.all_gather(gathered, share)
        assert_same(gathered, expected, count)
        comm.reduce_scatter(whole[own], whole, op)
        comm.all_gather(whole, whole[own])
        assert_same(whole, expected, "in place")


@check
def reduce(comm):
    for index, count in enumerate([*_lengths(comm), 2**20 + 5]):
        dtype, op, root = DTYPES[index % len(DTYPES)], OPS[index % len(OPS)], index % comm.size
        inputs = _inputs(comm, count, dtype)
        comm.reduce(mine := inputs[comm.rank].clone(), root, op)
        if comm.rank == root:
            assert_same(mine, reference(inputs, op), count)


@check
def gather_scatter_and_all_to_all(comm):
    for index, count in enumerate(_lengths(comm)):
        inputs, root = _inputs(comm, count * comm.size, DTYPES[index]), index % comm.size
        mine, rows = inputs[comm.rank], torch.stack(inputs).view(comm.size, comm.size, count)
        comm.all_to_all(whole := torch.zeros_like(mine), mine)
        assert_same(whole, rows[:, comm.rank].flatten(), count)
        comm.scatter(share := mine.new_zeros(count), mine, root)
        assert_same(share, rows[root, comm.rank], count)
        comm.gather(whole := torch.zeros_like(mine), share, root)
        assert_same(whole, inputs[root] if comm.rank == root else torch.zeros_like(mine), count)


@check
def all_to_all_with_uneven_parts(comm):
    lengths, ranks = _lengths(comm), range(comm.size)

    def part(shift, sender, receiver):
        count = lengths[(shift + 3 * sender + 5 * receiver**2) % len(lengths)]
        return random_tensor(10 * sender + receiver, count, DTYPES[shift]).to(comm.device)

    for shift in range(len(lengths)):
        expected = [part(shift, peer, comm.rank) for peer in ranks]
        outputs = [each.new_zeros(len(each), 2)[:, 0] for each in expected]
        comm.all_to_all_parts(outputs, [part(shift, comm.rank, peer) for peer in ranks])
        assert_same(outputs, expected, shift)


@check
def shards_are_averaged_and_gathered_while_others_are_under_way(comm):
    inputs = [_inputs(comm, count * comm.size) for count in (1, 70_000, 9)]
    parts = [[*each[comm.rank].clone().chunk(comm.size)] for each in inputs]
    means = [torch.zeros_like(each[0]) for each in parts]
    finishes = [comm.start_averaging(means[slot], parts[slot], slot) for slot in (0, 1)]
    finishes.pop(0)()
    for finish in [*finishes, comm.start_averaging(means[2], parts[2], 2)]:
        finish()
    for each, mean in zip(parts, means, strict=True):
        each[comm.rank].copy_(mean)
    for finish in [*map(comm.start_gathering, parts)]:
        finish()
    assert_same([*map(torch.cat, parts)], [reference(each, "avg") for each in inputs])


@check
def barrier_waits_for_the_last(comm):
    comm.barrier()
    if comm.rank == comm.size - 1:
        time.sleep(0.1)
    times = [time.monotonic()]
    comm.barrier()
    times.append(time.monotonic())
    everyone = torch.empty(comm.size, 2, dtype=torch.float64, device=comm.device)
    comm.all_gather(everyone, torch.tensor(times, dtype=torch.float64, device=comm.device))
    assert everyone[:, 0].max() <= everyone[:, 1].min()


@check
def messages_pass_along_a_chain(comm):
    for index, count in enumerate(_lengths(comm)):
        inputs = _inputs(comm, count, DTYPES[index])
        if comm.rank > 0:
            strided = torch.zeros(count, 2, dtype=DTYPES[index], device=comm.device)
            handle = comm.irecv(strided[:, 0], comm.rank - 1)
            handle.wait()
            handle.wait()
            assert_same(strided[:, 0], inputs[comm.rank - 1], count)
            assert not strided[:, 1].any()
        if comm.rank < comm.size - 1:
            comm.isend(inputs[comm.rank], comm.rank + 1).wait()


@check
def a_fetch_adds_or_borrows_the_servers_tensor(comm):
    server, fetcher = 0, comm.size - 1
    if server == fetcher or comm.rank not in (server, fetcher):
        return
    endpoint = Fetching(comm, fetcher - comm.rank)
    for index, count in enumerate(_lengths(comm)):
        inputs = _inputs(comm, count, DTYPES[index])
        mine = inputs[comm.rank].clone()
        pieces = mine.split(max(1, count // 70))
        if comm.rank == server:
            endpoint.prepare_replies([pieces, [mine], [mine]])()
            continue
        endpoint.add_to(pieces)
        endpoint.add_to([mine])
        assert_same(endpoint.borrow(mine), inputs[server], count)
        assert_same(mine, inputs[fetcher] + 2 * inputs[server], count)


@check
def tags_match_in_any_order(comm):
    """Receives messages in another order than they were sent.

    NCCL has no tags, so it skips this.
    """
    peers = [peer for peer in range(comm.size) if peer != comm.rank]
    messages = [(5, 200_000), (1, 3), (5, 17), (9, 70_000)]

    def payload(sender, receiver, index):
        seed = 100 * sender + 10 * receiver + index
        return random_tensor(seed, messages[index][1], torch.float32).to(comm.device)

    sends = [
        comm.isend(payload(comm.rank, peer, index), peer, tag)
        for peer in peers
        for index, (tag, _) in enumerate(messages)
    ]
    for peer in peers:
        for index in (3, 1, 0, 2):
            tag, count = messages[index]
            received = torch.empty(count, device=comm.device)
            comm.irecv(received, peer, tag).wait()
            assert_same(received, payload(peer, comm.rank, index), index)
    for send in sends:
        send.wait()


@check
def bad_arguments_are_refused(comm):
    tensor = torch.ones(4, device=comm.device)
    for call, text in [
        (lambda: comm.all_reduce(tensor, "mean"), "use sum, avg"),
        (lambda: comm.all_reduce(tensor.to_sparse()), "sparse"),
        (lambda: comm.broadcast(tensor, comm.size), "no rank"),
        (lambda: comm.isend(tensor, comm.rank), "itself"),
        (lambda: comm.irecv(tensor, -1), "no rank"),
        (lambda: comm.borrow(tensor, comm.rank), "itself"),
        (lambda: comm.all_gather(tensor, tensor[:3]), "must hold"),
        (lambda: comm.reduce_scatter(tensor, tensor.repeat(comm.size).double()), "must hold"),
    ]:
        with pytest.raises(UsageError, match=text):
            call()
    comm.barrier()
