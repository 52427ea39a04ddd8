"""Tests how the backends that have only messages fail, and that they require the run's token."""

import os
import resource
import socket
import time

import psutil
import pytest
import torch
from support import raised, run_ranks

from gradwire.comm.connect import connect
from gradwire.comm.fetch import Fetching

MESSAGE_BACKENDS = ["tcp", "grpc"]


def send_mismatched_dtype(comm):
    """Sends float32 from rank 0 while rank 1 expects int32, and returns rank 1's error."""
    if comm.rank == 0:
        comm.isend(torch.ones(5), 1)
        return comm.rank
    return raised(lambda: comm.irecv(torch.ones(5, dtype=torch.int32), 0).wait())[:2]


def send_mismatched_dtype_in_group(group, backend):
    with connect(backend, group) as comm:
        outcome = send_mismatched_dtype(comm)
        group.store.set(f"done{group.rank}", "")
        group.store.wait(["done0", "done1"])
    return outcome


def reduce_in_and_out_of_inference_mode(group):
    totals = []
    with connect("tcp", group) as comm:
        for count, wire in ((3, torch.float16), (3, torch.float32), (9, torch.float32)):
            for inference in (True, False):
                with torch.inference_mode(inference):
                    flat = torch.ones(count, dtype=torch.float64)
                    comm.all_reduce_as(flat, "sum", wire)
                totals += flat.tolist()
    return totals


def test_a_scratch_buffer_first_used_in_inference_mode_is_writable_outside_it():
    assert run_ranks(2, reduce_in_and_out_of_inference_mode) == [[2] * 30] * 2


MISMATCH_TEXT = "rank 0 sent 5 x torch.float32 but rank 1 expected 5 x torch.int32"


@pytest.mark.parametrize("backend", MESSAGE_BACKENDS)
def test_a_message_of_another_type_is_refused(backend):
    _, (kind, text) = run_ranks(2, send_mismatched_dtype_in_group, backend)
    assert (kind, MISMATCH_TEXT in text) == ("MismatchError", True)


def wait_for_missing_message(group, backend, dies):
    """Waits for a message from a rank that dies or stays silent, and returns the error."""
    with connect(backend, group) as comm:
        comm.barrier()
        if comm.rank == 1:
            time.sleep(0.2 if dies else 1.5)
            return os._exit(3) if dies else None
        if not dies:
            comm.timeout = 0.3
        return raised(comm.irecv(torch.ones(3), 1).wait)[:2]


@pytest.mark.parametrize("backend", MESSAGE_BACKENDS)
@pytest.mark.parametrize(("dies", "error"), [(True, "RankError"), (False, "WaitTimeoutError")])
def test_a_dead_or_silent_peer_is_named(backend, dies, error):
    (kind, text), _ = run_ranks(2, wait_for_missing_message, backend, dies)
    assert (kind, "rank 1" in text) == (error, True)


def ask_without_the_token(group):
    import grpc
    import msgspec

    with connect("grpc", group) as comm:
        if comm.rank == 0:
            comm.isend(torch.ones(2), 1).wait()
            return None
        codes = []
        claim = msgspec.msgpack.encode((1, 0, 0, "2 x torch.float32"))
        for request in (b"", claim, bytes(32) + claim):
            with pytest.raises(grpc.RpcError) as refusal:
                comm._peers[0].whole(request, timeout=10)
            codes.append(refusal.value.code().name)
        return codes, comm.borrow(torch.zeros(2), 0).tolist()


def test_grpc_serves_only_the_holders_of_the_token():
    assert run_ranks(2, ask_without_the_token)[1] == (["UNAUTHENTICATED"] * 3, [1, 1])


def call_without_the_token(group):
    import msgspec

    if group.rank == 1:  # gets to rank 0's listener before the real connection does
        address, port, token = msgspec.msgpack.decode(group.store.get("0/0"))
        with socket.create_connection((address, port), 10) as outsider:
            outsider.sendall(bytes(len(token)) + (1).to_bytes(8))
    with connect("tcp", group) as comm:
        comm.all_reduce(total := torch.ones(1))
        return total.item()


def test_tcp_accepts_only_the_holders_of_the_token():
    assert run_ranks(2, call_without_the_token) == [2, 2]


def fetch_over_2_gib(comm):
    """Fetches and adds a tensor of over 2 GiB, and returns its range and last element."""
    count = 2**29 + 3
    mine = torch.full([count], comm.rank + 1, dtype=torch.int32)
    endpoint = Fetching(comm, 1 - comm.rank)
    if comm.rank == 0:
        mine[-1] = 7
        return endpoint.prepare_replies([[mine]])()
    endpoint.add_to([mine])
    return [int(value) for value in (*mine[:-1].aminmax(), mine[-1])]


def fetch_over_2_gib_in_group(group, backend):
    with connect(backend, group) as comm:
        return fetch_over_2_gib(comm)


@pytest.mark.parametrize("backend", [*MESSAGE_BACKENDS, "gradwire"])
def test_one_message_past_two_gib(backend):
    assert run_ranks(2, fetch_over_2_gib_in_group, backend, timeout=200)[1] == [3, 3, 9]


def receive_with_no_memory_for_an_early_message(group):
    with connect("gradwire", group) as comm:
        if comm.rank == 0:
            group.store.wait(["limited"])
            return raised(lambda: comm.isend(torch.empty(2**29), 1, tag=1).wait())[:2]
        receiving = comm.irecv(torch.empty(1), 0, tag=2)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, -1))
        group.store.set("limited", "")
        time.sleep(1)  # so that the background thread meets the message
        return raised(receiving.wait)[:2]


def test_an_early_message_that_does_not_fit_in_memory_is_an_error_on_both_ranks():
    for kind, text in run_ranks(2, receive_with_no_memory_for_an_early_message):
        assert (kind, "no memory for an early message" in text) == ("RankError", True), text
