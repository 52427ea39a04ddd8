"""Tests that local ranks get their cores, and that a failure is reported and leaves nothing."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import running

from gradwire.errors import GradwireError, RankError, UnavailableError, WaitTimeoutError
from gradwire.harness.timing import get_comm
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.mpiexec import Mpiexec, find_mpiexec
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.topology import describe_rank
from gradwire.system.cores import share_out


def connect_and_list_shared_files(rank, backend):
    """Returns the files in /dev/shm that this rank has mapped. Other tests have files there too."""
    get_comm(rank, backend).barrier()
    return [each.path for each in psutil.Process().memory_maps() if "/dev/shm/" in each.path]


def misbehave(rank, backend, failure):
    """Makes rank 1 raise, exit or send itself a signal between two barriers."""
    comm = get_comm(rank, backend)
    comm.barrier()
    if rank.group.rank == 1:
        if failure == "raise":
            raise KeyError("the first failure")
        if failure == "exit":
            print("last words", file=sys.stderr, flush=True)
            os._exit(3)
        os.kill(os.getpid(), getattr(signal, failure))
    comm.barrier()


def test_ranks_get_their_share_of_the_cores_and_idle_ones_use_none(pools):
    ranks = pools(2).call(describe_rank)
    shares = [(list(share.cores), share.threads) for share in share_out(2)]
    assert [(rank.affinity, rank.threads) for rank in ranks] == shares
    processes = [psutil.Process(rank.pid) for rank in ranks]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(0.5)
    assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.1


@pytest.mark.parametrize(
    ("backend", "failure", "kind", "text"),
    [
        ("gloo", "raise", RankError, r"(?s)^rank 1: KeyError: 'the first failure'.*in misbehave"),
        ("gloo", "SIGKILL", RankError, "^rank 1 was killed by signal 9"),
        ("gradwire", "exit", RankError, "(?s)^rank 1 exited with status 3.*last words"),
        ("gradwire", "SIGSTOP", WaitTimeoutError, "barrier waited 3 s for rank 1"),
        ("mpi", "SIGKILL", RankError, "^rank 1 died"),
        ("mpi", "SIGSTOP", WaitTimeoutError, "^rank 1 was stopped"),
    ],
)
def test_the_first_failure_is_shown_and_nothing_is_left(
    backend, failure, kind, text, warm_fork_server, cold
):
    mpi = find_mpiexec() if backend == "mpi" else None
    # The "exit" case also covers ranks that are started without a fork server.
    launch = LaunchConfig(
        ranks=2, timeout=3, fork_server=None if failure == "exit" else warm_fork_server
    )
    with LocalPool(launch, mpi, open_network=True) as pool:
        supervisor = psutil.Process(pool._supervisor._process.pid)
        processes = [supervisor, *supervisor.children(recursive=True)]
        shared_files = set().union(*pool.call(connect_and_list_shared_files, backend))
        assert shared_files or not mpi
        with pytest.raises(kind, match=text):
            pool.call(misbehave, backend, failure)
        assert len(processes) >= 3
        assert not any(map(running, processes))
        assert not pool._supervisor.folder.exists()
        assert not [file for file in shared_files if Path(file).exists()]


def raise_own_subclass(rank, unavailable):
    class OwnError(UnavailableError if unavailable else GradwireError):
        pass

    raise OwnError("the data is missing")


@pytest.mark.parametrize("kind", [GradwireError, UnavailableError])
def test_a_users_subclass_of_our_errors_is_reported_as_its_base(pools, kind):
    with pytest.raises(GradwireError, match=r"^rank 0: the data is missing") as caught:
        pools(1).call(raise_own_subclass, kind is UnavailableError)
    assert caught.type is kind


def die_while_writing_to_the_store(rank, file):
    if rank.group.rank == 1:
        with Path(file).open("ab") as store:
            store.write((5).to_bytes(4, "little"))  # the length of a key that never comes
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    while not rank.group.store.check(["never set"]):
        time.sleep(0.01)


def test_a_rank_that_spins_on_a_half_written_file_store_is_ended(warm_fork_server):
    with LocalPool(LaunchConfig(ranks=2, timeout=3, fork_server=warm_fork_server)) as pool:
        processes = pool._supervisor._process.children()
        with pytest.raises(RankError, match=r"^rank 1 was killed by signal 9"):
            pool.call(die_while_writing_to_the_store, str(pool._supervisor.folder / "store"))
        assert len(processes) == 2
        assert not any(map(running, processes))


def test_the_output_of_an_mpiexec_that_fails_at_once_is_shown(tmp_path):
    broken = tmp_path / "bin/mpiexec"
    broken.parent.mkdir()
    broken.write_text("#!/bin/sh\necho no licence >&2; exit 7")
    broken.chmod(0o755)
    with pytest.raises(RankError, match=r"(?s)mpiexec exited with status 7.*no licence"):
        LocalPool(
            LaunchConfig(ranks=2, timeout=3), Mpiexec(str(broken), "MPICH 1.0"), open_network=True
        )
