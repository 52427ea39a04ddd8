"""Defines programs that check our backend through torch.distributed's interface alone.

Each runs on every rank, after the default process group has been initialised.
"""

import itertools
import random
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import assert_same, random_tensor, reference
from torch.distributed import ReduceOp

PROGRAMS = {}
OPS = {"sum": ReduceOp.SUM, "min": ReduceOp.MIN, "max": ReduceOp.MAX, "product": ReduceOp.PRODUCT}
NUMERIC_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NUMERIC_DTYPES += [torch.int8, torch.uint8, torch.int32, torch.int64]
# Newer names, where this torch has them.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def program(function):
    """Adds `function` to `PROGRAMS`."""
    PROGRAMS[function.__name__] = function
    return function


def _inputs(size, count, dtype=torch.float32):
    return [random_tensor(count + r, count, dtype) for r in range(size)]


def _every_collective(group, rank, size, dtype, asynchronous):
    """Runs every collective on `group`, and returns this rank's results by name."""
    first, last = dist.get_global_rank(group, 0), dist.get_global_rank(group, size - 1)
    out = {}

    def fresh(count=6):
        values = random_tensor(rank + count, 2 * count, torch.float32)
        return (
            torch.view_as_complex(values.view(-1, 2))
            if dtype.is_complex
            else values[:count].to(dtype)
        )

    def blanks(count=6):
        return [torch.zeros(count, dtype=dtype) for _ in range(size)]

    def run(name, result, function, *args, **options):
        work = function(*args, group=group, async_op=asynchronous, **options)
        if asynchronous:
            work.wait()
        out[name] = result

    ops = {"sum": ReduceOp.SUM} if dtype.is_complex else dict(OPS)
    if dtype in (torch.int32, torch.int64, torch.uint8):
        ops |= {"and": ReduceOp.BAND, "or": ReduceOp.BOR, "xor": ReduceOp.BXOR}
    for name, op in ops.items():
        run(f"all_reduce {name}", t := fresh(), dist.all_reduce, t, op)
        run(f"coalesced {name}", ts := [fresh(), fresh(3)], dist.all_reduce_coalesced, ts, op)
        t = fresh()
        run(f"reduce {name}", t if rank == 0 else None, dist.reduce, t, first, op)
        if not dtype.is_complex:
            parts = [*fresh(6 * size).split(6)]
            run(f"reduce_scatter {name}", t := fresh(), dist.reduce_scatter, t, parts, op)
            run(f"flat scatter {name}", t := fresh(), reduce_scatter_single, t, fresh(6 * size), op)
    run("broadcast", t := fresh(), dist.broadcast, t, last)
    run("all_gather", ts := blanks(), dist.all_gather, ts, fresh())
    run("flat gather", t := torch.cat(blanks()), all_gather_single, t, fresh())
    lists = [[*pair] for pair in zip(blanks(), blanks(3), strict=True)]
    run("gather coalesced", lists, dist.all_gather_coalesced, lists, [fresh(), fresh(3)])
    scattered = [*fresh(6 * size).split(6)] if rank == 0 else None
    run("scatter", t := fresh(), dist.scatter, t, scattered, first)
    run("all_to_all", t := torch.cat(blanks()), dist.all_to_all_single, t, fresh(6 * size))
    if not dtype.is_complex:
        run("gather", ts := blanks() if rank == 0 else None, dist.gather, fresh(), ts, first)
    run("barrier", None, dist.barrier)
    return out


@program
def the_same_answers_as_gloo(rank, size):
    gloo = dist.new_group(backend="gloo")
    for index, dtype in enumerate([*NUMERIC_DTYPES, torch.bool, torch.complex64]):
        theirs = _every_collective(gloo, rank, size, dtype, False)
        ours = _every_collective(dist.group.WORLD, rank, size, dtype, index % 2 == 0)
        assert_same(ours, theirs, dtype)
    dist.destroy_process_group(gloo)


@program
def layouts_and_odd_types(rank, size):
    views = [lambda t: t[:, ::2], lambda t: t.t(), lambda t: t[5:6, 7], lambda t: t[3, 4]]
    for view, asynchronous in itertools.product(views, (False, True)):
        inputs = [tensor.view(100, 101) for tensor in _inputs(size, 10100)]
        mine, expected = inputs[rank].clone(), inputs[rank].clone()
        view(expected).copy_(reference([view(tensor) for tensor in inputs], "avg"))
        work = dist.all_reduce(view(mine), ReduceOp.AVG, async_op=asynchronous)
        assert work is None or work.wait()
        assert_same(mine, expected)
        outputs = [torch.zeros(100, 101) for _ in range(size)]
        dist.all_gather([*map(view, outputs)], view(inputs[rank]))
        assert_same([*map(view, outputs)], [*map(view, inputs)])
    for dtype in (torch.float8_e4m3fn, torch.int16, torch.complex128):
        mine = torch.full((3,), rank + 1.0).to(dtype)
        dist.broadcast(mine, size - 1)
        assert mine.to(torch.complex128).tolist() == [size] * 3
    sparse = torch.sparse_coo_tensor([[rank]], [1.0], (size + 1,), check_invariants=True)
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1] * size + [0]
    weight = torch.nn.Parameter(torch.ones(4, 4))
    dist.all_reduce(weight)
    with torch.inference_mode():
        dist.all_reduce(inference := torch.ones(300, 2).t(), async_op=True).wait()
    dist.all_reduce(afterwards := torch.ones(600))
    values = {*weight.flatten().tolist(), *inference.flatten().tolist(), *afterwards.tolist()}
    assert values == {size}
    halves = torch.tensor([65504, 2**-24, float("inf") if rank == 0 else 1], dtype=torch.float16)
    dist.all_reduce(halves, ReduceOp.AVG)
    assert halves.tolist() == [65504, 2**-24, float("inf")]


@program
def object_collectives(rank, size):
    everyone = [None] * size
    dist.all_gather_object(everyone, {"rank": rank, "text": "x" * rank})
    assert everyone == [{"rank": r, "text": "x" * r} for r in range(size)]
    dist.broadcast_object_list(box := [rank, "a" * (rank + 1)], size - 1)
    assert box == [size - 1, "a" * size]
    dist.gather_object(rank, everyone if rank == 0 else None)
    assert rank or everyone == [*range(size)]
    dist.scatter_object_list(box := [None], [-r for r in range(size)])
    assert box == [-rank]
    if size > 1 and rank == 0:
        dist.send_object_list(["hello"], 1)
    elif rank == 1:
        dist.recv_object_list(box, 0)
        assert box == ["hello"]


@program
def sends_and_receives(rank, size):
    if size == 1:
        return
    after, before = (rank + 1) % size, (rank - 1) % size
    sends = [dist.isend(torch.full((3,), 10.0 * rank + tag), after, tag=tag) for tag in (1, 2**20)]
    for tag in (2**20, 1):
        assert dist.recv(got := torch.zeros(3), before if tag == 1 else None, tag=tag) == before
        assert got[0] == 10 * before + tag
    both = [dist.P2POp(dist.isend, torch.tensor([rank]), after)]
    both.append(dist.P2POp(dist.irecv, got := torch.tensor([-1]), before))
    for work in sends + dist.batch_isend_irecv(both):
        work.wait()
    assert got == before


@program
def all_to_all_with_uneven_splits(rank, size):
    def rows(sender, receiver):
        count = (0, 3, 20_001, 1)[(sender + 2 * receiver) % 4]
        return random_tensor(10 * sender + receiver, 3 * count, torch.float32).view(count, 3)

    sent, expected = [rows(rank, r) for r in range(size)], [rows(r, rank) for r in range(size)]
    splits = [*map(len, expected)], [*map(len, sent)]
    got = torch.zeros(sum(splits[0]), 3)
    work = dist.all_to_all_single(got, torch.cat(sent), *splits, async_op=True)
    assert_same(work.get_future().wait(), [torch.cat(expected)])
    dist.all_to_all(outputs := [*map(torch.zeros_like, expected)], sent)
    assert_same(outputs, expected)
    both = torch.arange(size).repeat_interleave(50_000) + 10 * rank
    dist.all_to_all_single(both, both)
    assert_same(both, 10 * torch.arange(size).repeat_interleave(50_000) + rank)
    dist.all_to_all_single(got := torch.zeros(size), torch.ones((1, size) if rank else size))
    assert got.tolist() == [1] * size
    with pytest.raises(RuntimeError, match="Split sizes"):
        dist.all_to_all_single(torch.ones(size), torch.ones(size), [2] * size, [1] * size)


@program
def a_reduce_leaves_the_other_ranks_tensors_alone(rank, size):
    for root, op in itertools.product(range(size), (ReduceOp.SUM, ReduceOp.AVG)):
        dist.reduce(tensor := torch.ones(100_000), root, op)
        assert tensor.unique().tolist() == [size if (rank, op) == (root, ReduceOp.SUM) else 1]


@program
def a_message_is_bytes_and_may_be_shorter_than_its_receive(rank, size):
    if rank == 0 < size - 1:
        dist.send(torch.ones(2).view(torch.int16), size - 1)
        with pytest.raises(ValueError, match="name another rank"):
            dist.group.WORLD.send([torch.ones(1)], 0, 0)
        with pytest.raises(ValueError, match="contiguous"):
            dist.send(torch.ones(2, 2).t(), 1)
    elif rank == size - 1 > 0:
        dist.recv(got := torch.zeros(3), 0)
        assert got.tolist() == [1, 1, 0]


@program
def receives_from_any_rank_take_each_message_once_and_in_order(rank, size):
    # Every rank sends first, so these long messages have to arrive while no thread waits for them.
    others = [peer for peer in range(size) if peer != rank]
    tensors = [torch.zeros(10**6) for _ in 3 * others]
    works = [dist.irecv(tensor, tag=7) for tensor in tensors]
    for number, peer in itertools.product(range(3), others):
        dist.send(torch.full((10**6,), 10.0 * rank + number), peer, tag=7)
    got = {peer: [] for peer in others}
    for work, tensor in zip(works, tensors, strict=True):
        assert work.wait()
        assert work.is_completed()
        got[work._source_rank()] += tensor.unique().tolist()
    assert got == {peer: [10 * peer + number for number in range(3)] for peer in others}


@program
def a_busy_server_takes_its_clients_in_turn(rank, size):
    for _ in range(3 * bool(rank)):
        dist.send(torch.ones(1), 0, tag=8)
    dist.barrier()
    time.sleep(0.1 * (not rank))
    for _ in range(3 * (not rank)):
        assert {dist.recv(torch.ones(1), tag=8) for _ in range(1, size)} == {*range(1, size)}


@program
def messages_that_nobody_waits_for_let_go_of_their_tensors(rank, size):
    storages = []
    for _ in range(30 * (rank < 2 <= size)):
        storages.append(weakref.ref((tensor := torch.ones(10**6)).untyped_storage()))
        (dist.recv if rank else dist.isend)(tensor, 1 - rank)
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
    assert sum(each() is not None for each in storages) <= 10


@program
def inference_tensors_are_reduced_outside_that_mode(rank, size):
    with torch.inference_mode():
        total, share, whole = torch.ones(3), torch.zeros(1), torch.ones(size)
    dist.reduce(total, 0)
    reduce_scatter_single(share, whole)
    assert (total[0], share[0]) == (1 if rank else size, size)


@program
def aliased_tensors_in_one_call_are_summed_once(rank, size):
    whole = torch.ones(4, 3)
    dist.all_reduce_coalesced([whole[:, 0], whole[2:, 0] if rank else torch.ones(2)])
    assert whole.tolist() == [[size, 1, 1]] * 4
    dist.all_reduce_coalesced([tied := torch.nn.Parameter(torch.ones(3)), tied])
    assert tied.tolist() == [size] * 3


@program
def calls_keep_their_order_across_the_engine_and_gloo(rank, size):
    for late in range(min(size, 2)):
        time.sleep(0.3 * (rank == late))
        tensor = torch.full((100_000,), 1 << rank)
        dist.all_reduce(tensor, ReduceOp.BOR, async_op=True)
        dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(tensor, ReduceOp.BAND, async_op=True)
        dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        assert tensor.unique().tolist() == [(2**size - 1) * size**2]


@program
def an_input_may_overlap_the_output_anywhere(rank, size):
    count = 100_000
    for start, as_list in itertools.product((0, 1000), (False, True)):
        inputs = _inputs(size, count * size + 1000)
        mine = inputs[rank].clone()
        whole, share = mine[: count * size], mine[start:][:count]
        if as_list:
            dist.reduce_scatter(share, [*whole.chunk(size)])
        else:
            reduce_scatter_single(share, whole)
        assert_same(share, reference(inputs, "sum")[rank * count :][:count])
        mine.copy_(inputs[rank])
        if as_list:
            dist.all_gather([*whole.chunk(size)], share)
        else:
            all_gather_single(whole, share)
        assert_same(whole, torch.cat([each[start:][:count] for each in inputs]))
    dist.all_gather([last := torch.zeros(3)] * size, torch.full((3,), float(rank)))
    assert last.tolist() == [size - 1] * 3


@program
def calls_on_gloo_are_safe_between_calls_on_the_engine(rank, size):
    reduce_scatter_single(
        share := torch.zeros(2, dtype=int), torch.ones(2 * size, dtype=int), ReduceOp.BOR
    )
    share *= 100
    dist.barrier()
    assert share.tolist() == [100] * 2

    time.sleep(0.4 * (rank == 1))  # so that the next calls are queued on some ranks only
    dist.all_reduce(torch.ones(3), async_op=True)
    passed = [torch.zeros(1) for _ in range(size)]
    reused = [*passed]
    works = [dist.gather(torch.ones(1), reused if rank == 0 else None, 0, async_op=True)]
    reused[:] = [torch.zeros(1) for _ in range(size)]
    ones = torch.ones(2 * size, dtype=int)
    works.append(reduce_scatter_single(share, ones, ReduceOp.BOR, async_op=True))
    dist.monitored_barrier(timeout=timedelta(seconds=30))
    assert all(work.wait() for work in works)
    assert (share.tolist(), torch.cat(passed).tolist()) == ([1, 1], [rank == 0] * size)


@program
def a_tensor_subclass_on_one_rank_does_not_change_the_call(rank, size):
    from torch.distributed import _functional_collectives as functional

    summed = functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD)
    dist.broadcast(mine := summed if rank == 0 else torch.zeros(3), 0)
    assert mine.tolist() == [size] * 3
    strided = torch.ones(4, 5).t()
    dist.broadcast(strided, 0)
    dist.all_reduce(strided, ReduceOp.AVG)
    assert strided._version == 0


@program
def a_random_mix_on_three_groups(rank, size, rounds=250):
    """Makes random calls, which every rank draws from the same seed, with delays of its own."""
    draw, delays = random.Random(size), random.Random(rank)
    members = [[*range(size)], [*range(0, size, 2)], [*range(size // 2, size)]]
    groups = [dist.new_group(each) for each in members]
    pending = []
    for _ in range(rounds):
        index, dtype, op = draw.randrange(3), draw.choice(NUMERIC_DTYPES), draw.choice([*OPS])
        count = draw.choice([0, 1, size - 1, 1021, 32769, draw.randrange(200_000)])
        kind, root, drain = draw.randrange(7), draw.choice(members[index]), draw.random() < 0.1
        if rank in (ranks := members[index]):
            time.sleep(delays.choice([0] * 20 + [0.001, 0.01]))
            call = {"group": groups[index], "async_op": delays.random() < 0.6}
            pending.append(_random_call(kind, ranks, rank, count, dtype, op, root, call))
        if drain:
            _wait_and_check(pending)
    _wait_and_check(pending)
    for group in groups:
        dist.destroy_process_group(group)


def _random_call(kind, ranks, rank, count, dtype, op, root, call):
    """Starts the collective numbered `kind`, and returns its work, output and expected output."""
    size, group_rank = len(ranks), ranks.index(rank)
    inputs = _inputs(size, count * (size if kind in (3, 5) else 1), dtype)
    mine = inputs[group_rank].clone()
    if kind == 0:
        return dist.all_reduce(mine, OPS[op], **call), mine, reference(inputs, op)
    if kind == 1:
        return dist.broadcast(mine, root, **call), mine, inputs[ranks.index(root)]
    if kind == 2:
        whole = torch.empty(size * count, dtype=dtype)
        return all_gather_single(whole, mine, **call), whole, torch.cat(inputs)
    if kind == 3:
        share = torch.empty(count, dtype=dtype)
        work = reduce_scatter_single(share, mine, OPS[op], **call)
        return work, share, reference(inputs, op).view(size, count)[group_rank]
    if kind == 4:
        work = dist.reduce(mine, root, OPS[op], **call)
        return (work, mine, reference(inputs, op)) if rank == root else (work, None, None)
    if kind == 5:
        work = dist.all_to_all_single(whole := torch.empty_like(mine), mine, **call)
        return work, whole, torch.cat([each.view(size, count)[group_rank] for each in inputs])
    return dist.barrier(**call), None, None


def _wait_and_check(pending):
    """Waits for each pending call, newest first, and checks its output."""
    while pending:
        work, actual, expected = pending.pop()
        assert work is None or work.wait()
        assert_same(actual, expected)


@program
def disagreement_shows_both_sides_and_the_group_goes_on(rank, size):
    odd, doubles = rank == size - 1, torch.ones(size, 1).double()
    cases = [
        (lambda: dist.all_reduce(torch.ones(900_000 if odd else 5)), "900000 x float32", "5 x"),
        (lambda: dist.all_reduce(torch.ones(5).to(int if odd else float)), "int64", "float64"),
        (lambda: dist.all_reduce(torch.ones(5), OPS["max" if odd else "sum"]), "max", "sum"),
        (lambda: dist.barrier() if odd else dist.broadcast(torch.ones(1), 0), "barrier", "broadc"),
        (lambda: dist.reduce(torch.ones(1), odd * rank), "reduce(1 x float32, sum, to rank 0)"),
        (
            lambda: dist.all_to_all([*torch.ones(size, 2)], [*torch.ones(size, 2 + odd)]),
            f"in all_to_all, rank {size - 1} sends 3 x float32 to rank 0, which expects 2",
        ),
        (
            lambda: dist.scatter(torch.ones(2 + odd), None if rank else [*torch.ones(size, 2)]),
            f"in scatter, rank 0 sends 2 x float32 to rank {size - 1}, which expects 3",
        ),
        (
            lambda: dist.gather(torch.ones(1).to(int if odd else float), [*doubles] * (not rank)),
            "gather(int64, to rank 0)",
            "gather(float64, to rank 0)",
        ),
    ]
    for call, *words in cases * (size > 1):
        with pytest.raises(RuntimeError, match="the ranks disagree") as raised:
            call()
        assert all(word in str(raised.value) for word in (*words, f"rank {size - 1}"))
    if size > 1:
        failed = dist.all_reduce(torch.ones(2 + odd), async_op=True)
        for wait in (failed.wait, failed.get_future().wait):
            with pytest.raises(RuntimeError, match="the ranks disagree"):
                wait()
    dist.all_reduce(tensor := torch.ones(3))
    assert tensor[0] == size
