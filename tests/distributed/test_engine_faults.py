"""Tests what the other ranks do when one dies, stops, disagrees or runs out of memory."""

import os
import resource
import signal
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import eventually, raised, run_ranks

from gradwire.comm.backends.engine import join_host
from gradwire.comm.host_discovery import HostDiscovery
from gradwire.system.linux import create_memfd

KILLED = -signal.SIGKILL


def _signal_after(seconds, number):
    """Sends this process the signal `number` after `seconds`."""
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


def _die(death_file):
    """Writes the time to `death_file`, and kills this process."""
    Path(death_file).write_text(str(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)


def _killed_mid_call(group, how, death_file):
    comm, _ = join_host(group)
    tensor = comm.allocate(2**20, torch.float32) if how == "shared" else torch.zeros(2**20)
    if group.rank == 1:
        # Like a data loader, the child outlives the rank with copies of its descriptors.
        if os.fork() == 0:
            time.sleep(4)
            os._exit(0)
        threading.Timer(0.2, _die, [death_file]).start()

    def work():
        while True:
            if how != "recv":
                comm.all_reduce(tensor)
            elif group.rank != 1:
                comm.irecv(tensor, 1).wait()
            else:
                time.sleep(1)

    return raised(work), raised(comm.barrier)


@pytest.mark.parametrize("how", ["ordinary", "shared", "recv"])
def test_a_rank_killed_mid_call_is_named_within_2_s(how, tmp_path):
    first, dead, last = run_ranks(3, _killed_mid_call, how, tmp_path / "died")
    assert dead == KILLED
    for (kind, text, when), (_, afterwards, _) in (first, last):
        assert kind == "RankError"
        assert "rank 1 died" in text
        assert when - float((tmp_path / "died").read_text()) < 2
        assert "failed earlier" in afterwards


def _killed_in_set_up(group, victim, exchanges, death_file):
    """Kills `victim` after it has made that many `exchanges` through the store."""
    if group.rank == victim:
        exchange, done = HostDiscovery.exchange, []

        def fatal(self, value, kind):
            if len(done) == exchanges:
                _die(death_file)
            done.append(1)
            return exchange(self, value, kind)

        HostDiscovery.exchange = fatal
    return raised(join_host, group)


@pytest.mark.parametrize("exchanges", [1, 2, 3])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_during_set_up_is_named_within_2_s(victim, exchanges, tmp_path):
    outcomes = run_ranks(3, _killed_in_set_up, victim, exchanges, tmp_path / "died")
    assert outcomes.pop(victim) == KILLED
    for kind, text, when in outcomes:
        assert (kind, text) == ("RankError", f"setting up the group: rank {victim} died")
        assert when - float((tmp_path / "died").read_text()) < 2


def _one_missing(group):
    return raised(join_host, group)[:2] if group.rank != 1 else None


def test_a_rank_that_never_arrives_is_named():
    first, _, last = run_ranks(3, _one_missing, timeout=1)
    for kind, text in (first, last):
        assert kind == "WaitTimeoutError"
        assert "waited 1 s for rank 1" in text


def _paused(group, seconds):
    """Stops rank 2 for `seconds` before an all-reduce, and returns the sum or the error."""
    comm, _ = join_host(group)
    comm.all_gather(pids := torch.empty(3, dtype=torch.int64), torch.tensor([os.getpid()]))
    tensor = torch.ones(100_000)
    if group.rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    resume = threading.Timer(seconds, os.kill, (int(pids[2]), signal.SIGCONT))
    if group.rank == 0:
        resume.start()
    try:
        comm.all_reduce(tensor)
        return tensor.unique().tolist()
    except Exception as error:
        return type(error).__name__, str(error)
    finally:
        comm.close()


def test_a_short_pause_is_waited_out():
    assert run_ranks(3, _paused, 0.7) == [[3.0]] * 3


def test_a_long_pause_names_the_rank_and_the_operation():
    for kind, text in run_ranks(3, _paused, 4, timeout=2):
        assert kind == "WaitTimeoutError"
        assert "all_reduce waited 2 s for rank 2" in text


def _disagree(group):
    comm, _ = join_host(group)
    odd = group.rank == 2
    outcomes = [
        raised(comm.all_reduce, torch.ones(1_000_000 if odd else 5)),
        raised(comm.all_reduce, torch.ones(5, dtype=torch.int32 if odd else torch.float32)),
        raised(comm.all_reduce, torch.ones(50_000), "max" if odd else "sum"),
        raised(comm.barrier) if odd else raised(comm.all_reduce, torch.ones(0)),
        raised(comm.broadcast, torch.ones(5), 2 if odd else 0),
        raised(comm.allocate, 8 if odd else 9, torch.float32),
    ]
    comm.all_reduce(tensor := torch.ones(50_000))
    return outcomes, tensor.unique().tolist()


def test_every_rank_sees_both_sides_of_a_disagreement():
    sides = [
        ("1000000 x float32", "5 x float32"),
        ("5 x int32", "5 x float32"),
        ("max", "sum"),
        ("barrier", "all_reduce(0"),
        ("from rank 2", "from rank 0"),
        ("allocate(8", "allocate(9"),
    ]
    for outcomes, afterwards in run_ranks(3, _disagree):
        assert afterwards == [3.0]
        for (kind, text, _), words in zip(outcomes, sides, strict=True):
            assert kind == "MismatchError"
            assert all(word in text for word in (*words, "rank 2")), text


def _message_of_wrong_length(group):
    comm, _ = join_host(group)
    if group.rank:
        return raised(comm.isend(torch.ones(2**20), 0, 4).wait)
    return raised(comm.irecv(torch.ones(3), 1, 4).wait)


def test_a_message_of_another_length_is_refused_on_both_ends():
    for kind, text, _ in run_ranks(2, _message_of_wrong_length):
        assert kind == "MismatchError"
        assert "sent 1048576 x float32 with tag 4 but rank 0 expected 3 x float32" in text


def _timeout_then_close(group):
    comm, _ = join_host(group)
    for tag in range(50):
        comm.isend(torch.ones(200_000), 1 - group.rank, tag)
    handle = comm.irecv(torch.ones(3), 1 - group.rank, 99)
    comm.set_timeout(0.3)
    kind = raised(handle.wait)[0]
    comm.close()
    comm.close()
    return kind, raised(handle.wait)[:2]


def test_closing_after_a_timeout_with_messages_in_flight():
    outcomes = run_ranks(2, _timeout_then_close)
    assert "WaitTimeoutError" in [kind for kind, _ in outcomes]
    assert [later for _, later in outcomes] == [("UsageError", "the group is closed")] * 2


def _interrupted_wait(group, how):
    """Ends rank 0's wait by Ctrl-C or by closing the group, and returns each rank's error."""
    comm, _ = join_host(group)
    if group.rank == 1:
        time.sleep(1)
    elif how == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _signal_after(0.2, signal.SIGINT)
    else:
        threading.Timer(0.2, comm.close).start()
    return raised(comm.all_reduce, torch.ones(100_000))[:2]


def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it():
    assert run_ranks(2, _interrupted_wait, "interrupt") == [
        ("KeyboardInterrupt", ""),
        ("RankError", "all_reduce: rank 0 gave up (all_reduce was interrupted)"),
    ]


def test_closing_from_another_thread_ends_a_wait():
    assert run_ranks(2, _interrupted_wait, "close") == [
        ("UsageError", "the group is closed"),
        ("RankError", "all_reduce: rank 0 gave up (it closed the group during all_reduce)"),
    ]


def _closed_under_a_slow_peer(group):
    """Closes rank 0 and overwrites its buffer, while rank 1 is stopped inside an all-reduce."""
    comm, _ = join_host(group)
    comm.all_gather(pids := torch.empty(2, dtype=torch.int64), torch.tensor([os.getpid()]))
    buffer = comm.allocate(100_000, torch.float32).fill_(1)
    if group.rank == 1:
        _signal_after(0.3, signal.SIGSTOP)  # once it has announced the call, and before it sums
        return raised(comm.all_reduce, buffer)[:2]
    eventually(lambda: psutil.Process(int(pids[1])).status() == psutil.STATUS_STOPPED)
    threading.Timer(0.3, comm.close).start()
    outcome = raised(comm.all_reduce, buffer)[:2]
    buffer.zero_()
    os.kill(int(pids[1]), signal.SIGCONT)
    return outcome


def test_a_peer_never_sums_a_buffer_that_its_owner_has_taken_back():
    _, (kind, text) = run_ranks(2, _closed_under_a_slow_peer)
    assert (kind, "rank 0 gave up" in text) == ("RankError", True)


def _limit_files(nbytes):
    """Limits the size of this process's files, which include the engine's shared memory."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))


def _no_room_at_all(group):
    if group.rank == 2:  # the limit binds only the rank that makes the file longest
        _limit_files(100_000)
    return raised(join_host, group)[:2]


def test_all_ranks_fail_together_if_one_cannot_reserve_memory():
    for kind, text in run_ranks(3, _no_room_at_all):
        assert kind == "UnavailableError"
        assert "rank 2 cannot share memory: cannot reserve" in text


def _no_room_for_a_buffer(group):
    comm, _ = join_host(group)
    if group.rank == 1:
        _limit_files(20 * 2**20)
    outcomes = [raised(comm.allocate, count, torch.int8)[:2] for count in (2**24, 2**45)]
    comm.all_reduce(tensor := torch.ones(2**23))
    return outcomes, tensor.unique().tolist()


def test_a_buffer_that_does_not_fit_fails_everywhere_and_the_group_goes_on():
    for (reserve, absurd), afterwards in run_ranks(2, _no_room_for_a_buffer):
        assert reserve[0] == absurd[0] == "UnavailableError"
        assert "rank 1 cannot reserve" in reserve[1]
        assert "too little free memory" in absurd[1]
        assert afterwards == [2.0]


def _wrong_token(group):
    with (
        HostDiscovery(group) as discovery,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outsider,
    ):
        outsider.connect(discovery._endpoint.address)
        socket.send_fds(outsider, [b"not the token"], [create_memfd("other")])
        refusal = raised(discovery.receive_fd)[0]
        discovery.send_fd(create_memfd("ours"), 0)
        return refusal, str(Path(f"/proc/self/fd/{discovery.receive_fd()}").readlink())


def test_a_descriptor_without_the_token_is_not_taken():
    assert run_ranks(1, _wrong_token) == [("PermissionError", "/memfd:ours (deleted)")]


def _send_fd_to_400_sockets(group):
    with HostDiscovery(group) as discovery:
        fd = create_memfd("ours")
        receivers = [socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(400)]
        for rank, receiver in enumerate(receivers, start=1):
            receiver.bind(address := f"{discovery._endpoint.address}-{rank}")
            discovery._endpoints[rank] = type(discovery._endpoint)(address, b"token", "")
            discovery.send_fd(fd, rank)
        return {receiver.recv(10) for receiver in receivers}


def test_hundreds_of_ranks_can_be_given_the_memory():
    assert run_ranks(1, _send_fd_to_400_sockets) == [{b"token"}]
