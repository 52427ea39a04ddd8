"""Runs the checks of `contract.py` on every backend and algorithm, and counts the bytes sent."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from contract import CHECKS
from support import assert_same, random_tensor, reference
from test_messages import MISMATCH_TEXT, send_mismatched_dtype

from gradwire.comm.algorithms.spec import FLAT, HIERARCHICAL, PAIRS, parse_spec
from gradwire.comm.backends.engine import join_host
from gradwire.comm.backends.registry import BACKENDS
from gradwire.comm.connect import connect
from gradwire.comm.group import Group
from gradwire.comm.reducer import Reducer
from gradwire.harness.timing import get_comm


def run_check(rank, backend, name):
    if backend == "tiny":  # many chunks, and the kernels of other processors
        comm = rank.cached("tiny", lambda: join_host(rank.group.with_prefix("tiny"), 2048, True)[0])
    else:
        comm = get_comm(rank, backend)
    CHECKS[name](comm)
    return comm.rank


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("backend", ["tiny", *sorted(BACKENDS.keys() - {"nccl", "ray"})])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_cpu(pools, ranks, backend, name):
    pool = pools(ranks, mpi=backend == "mpi")
    assert pool.call(run_check, backend, name) == list(range(ranks))


def in_tiny_pieces(rank, dtype_name, count):
    """Returns the length of each share that MPI was given, after checking both results."""
    comm, dtype = get_comm(rank, "mpi"), getattr(torch, dtype_name)
    inputs = [random_tensor(seed, comm.size * count, dtype) for seed in range(comm.size)]
    total = reference(inputs, "sum")
    with (
        mock.patch.multiple(
            "gradwire.comm.backends.mpi", _MAX_ELEMENTS=8, _STAGED_ELEMENTS=4 * comm.size
        ),
        mock.patch.object(comm, "_comm", mock.Mock(wraps=comm._comm)) as library,
    ):
        for in_place in (False, True):
            whole = inputs[comm.rank].clone()
            share = whole.view(comm.size, count)[comm.rank]
            share = share if in_place else torch.empty_like(share)
            comm.reduce_scatter(share, whole)
            assert_same(share, total.view(comm.size, count)[comm.rank])
            comm.all_gather(whole, share)
            assert_same(whole, total)
    sent = [call.args[1][0] for call in library.Reduce_scatter_block.call_args_list]
    gathered = [call.args[1][0] for call in library.Allgather.call_args_list]
    return (
        [len(buffer) // dtype.itemsize for buffer in sent],
        [len(buffer) // dtype.itemsize // comm.size for buffer in gathered],
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
@pytest.mark.parametrize(("count", "pieces"), [(8, [8]), (9, [4, 4, 1]), (12, [4, 4, 4])])
def test_mpi_cuts_long_shares_into_pieces(pools, dtype, count, pieces):
    assert pools(3, mpi=True).call(in_tiny_pieces, dtype, count) == [[pieces * 2, pieces * 2]] * 3


def test_subsets_with_different_members_share_no_keys():
    store = torch.distributed.HashStore()
    group = Group(0, 100_000, store, 1, torch.device("cpu"))
    for ranks in ([0, 1], [0, 2], [0, 1, 2], [0, 2, 1], [0, 12], [*range(100_000)]):
        assert group.subset(ranks).store.add("visits", 1) == 1
    assert replace(group, rank=2).subset([0, 2]).store.add("visits", 1) == 2
    assert max(map(len, store.list_keys())) < 100


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ray(ray_pools, ranks, name):
    assert ray_pools(ranks).call(run_check, "ray", name) == list(range(ranks))


def send_mismatched_dtype_on_ray(rank):
    return send_mismatched_dtype(get_comm(rank, "ray"))


def test_a_message_of_another_type_is_refused_on_ray(ray_pools):
    pool = ray_pools(2)
    _, (kind, text) = pool.call(send_mismatched_dtype_on_ray)
    pool.close()  # a message is still under way
    assert (kind, MISMATCH_TEXT in text) == ("MismatchError", True)


@pytest.mark.parametrize("name", CHECKS)
def test_gradwire_across_unequal_hosts(pools, name):
    assert pools(5, emulated=(2, 1, 2)).call(run_check, "gradwire", name) == list(range(5))


class ReducerComm:
    """Wraps a `Comm`, and replaces its all-reduce with that of a `Reducer`."""

    def __init__(self, reducer):
        self.all_reduce, self._comm = reducer.all_reduce, reducer.comm

    def __getattr__(self, name):
        return getattr(self._comm, name)


def run_algorithm(rank, backend, text, names):
    """Runs the checks `names` with the algorithm that the spec `text` picks."""
    group = rank.group
    # Unequal hosts whose ranks are not neighbours.
    hosts = [[r for r in host if r < group.size] for host in ([0, 2, 3], [1], [4])]
    hosts = [host for host in hosts if host]
    own = group.with_prefix(f"inside {backend}").subset(next(h for h in hosts if group.rank in h))
    host_comm = partial(rank.cached, ("inside", backend), lambda: connect(backend, own))
    algorithm = parse_spec(text.replace("#2", f"#{min(2, group.size)}"), group.size).pick(0)
    comm = ReducerComm(Reducer(get_comm(rank, backend), algorithm, hosts, host_comm, None, 1))
    with mock.patch("gradwire.comm.two_level._MESSAGE_BYTES", 30_000):  # a full pipeline
        for name in names:
            CHECKS[name](comm)
    return group.rank


ALGORITHMS = [*FLAT, *PAIRS, HIERARCHICAL, "ring#2", "ps#2"]
ALL_REDUCE_CHECKS = [
    "every_type_and_operation",
    "every_length",
    "views_leave_their_neighbours_alone",
    "parameters_are_reduced_in_place",
    "extreme_float16_values_survive_an_average",
    "inf_and_nan_reach_everyone",
    "same_bits_on_every_rank",
]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("ranks", "backend"),
    [*((n, "gradwire") for n in (1, 2, 3, 5)), (2, "grpc"), (3, "mpi"), (3, "tcp"), (5, "gloo")],
)
def test_algorithms(pools, ranks, backend, algorithm):
    # An algorithm sees only the interface, so the other backends need not repeat every check.
    names = ALL_REDUCE_CHECKS if backend == "gradwire" else ["every_length"]
    pool = pools(ranks, mpi=backend == "mpi")
    assert pool.call(run_algorithm, backend, algorithm, names) == list(range(ranks))


def bytes_sent(rank, text, index, wire):
    """Returns the peer and the size of each message that this rank sends in one all-reduce."""
    comm = get_comm(rank, "gradwire")
    algorithm = parse_spec(text, comm.size).pick(0)
    reducer = Reducer(comm, algorithm, [[0, 1, 2], [3, 4]], None, wire and torch.float16, index)
    with mock.patch.object(comm, "_isend", wraps=comm._isend) as sends:
        reducer.all_reduce(tensor := torch.ones(6000))
    assert (tensor == comm.size).all()
    return [(peer, piece.nbytes) for piece, peer, _ in (call.args for call in sends.call_args_list)]


@pytest.mark.parametrize(
    ("algorithm", "index", "tensors"),
    [
        ("ring", 0, [1.6] * 5),  # 2(n-1)/n
        ("ring#2", 0, [1.6] * 5),
        ("halving", 0, [2.5, 1.5, 1.5, 1.5, 1]),  # 2(p-1)/p, and one more each way for rank 4
        ("ps", 0, [1.6] * 5),
        ("ps#2", 0, [2.5, 2.5, 1, 1, 1]),  # a server: 1 - 1/s + (n-1)/s
        ("ps#2", 1, [1, 1, 2.5, 2.5, 1]),
        ("pscpu", 3, [1, 1, 1, 4, 1]),
        ("simple", 3, [4, 1, 1, 1, 1]),
        ("ps/ps", 0, [3, 1, 1, 2, 1]),  # a host's root: its other ranks, and 2(h-1)/h
        ("hierarchical", 0, [2, 1, 3, 1, 1]),
    ],
)
def test_the_bytes_sent_match_the_formula(pools, algorithm, index, tensors):
    sent = pools(5).call(bytes_sent, algorithm, index, None)
    assert [sum(size for _, size in sends) / 24000 for sends in sent] == tensors


def test_16_bits_halve_the_bytes_and_a_pair_crosses_once_per_host(pools):
    sent = pools(5).call(bytes_sent, "ring", 0, True)
    assert [sum(size for _, size in sends) / 24000 for sends in sent] == [0.8] * 5
    sent = pools(5).call(bytes_sent, "ps/ps", 0, True)
    crossing = [
        sum(size for peer, size in sends if (peer < 3) != (r < 3)) for r, sends in enumerate(sent)
    ]
    assert crossing == [12000, 0, 0, 12000, 0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_cuda(pools, backend):
    ranks = min(torch.cuda.device_count(), 3)
    for name in CHECKS:
        if (backend, name) != ("nccl", "tags_match_in_any_order"):
            assert pools(ranks, device="cuda").call(run_check, backend, name) == list(range(ranks))
    for algorithm in ALGORITHMS:
        pool = pools(ranks, device="cuda")
        assert pool.call(run_algorithm, backend, algorithm, ["every_length"]) == list(range(ranks))


def connect_and_close(rank):
    for number in range(25):
        connect("gloo", rank.group.with_prefix(f"brief {number}")).close()
    return rank.group.rank


def test_closing_gloo_at_once_does_not_fail_a_rank_that_is_still_connecting(pools):
    assert pools(5).call(connect_and_close) == [*range(5)]
