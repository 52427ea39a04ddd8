import pytest
import torch
from contract import CHECKS

from gradwire.bench.timing import comm_of
from gradwire.comm.engine import join_host


def run_check(rank, backend, name):
    if backend == "tiny":  # many chunks, and the kernels of other processors
        comm = rank.keep("tiny", lambda: join_host(rank.group.within("tiny"), 2048, True)[0])
    else:
        comm = comm_of(rank, backend)
    CHECKS[name](comm)
    return comm.rank


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("backend", ["gradwire", "tiny", "gloo", "mpi"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_cpu(pools, ranks, backend, name):
    pool = pools(ranks, mpi=backend == "mpi")
    assert pool.call(run_check, backend, name) == list(range(ranks))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_cuda(pools, backend):
    ranks = min(torch.cuda.device_count(), 3)
    for name in CHECKS:
        if (backend, name) != ("nccl", "tags_match_in_any_order"):
            assert pools(ranks, device="cuda").call(run_check, backend, name) == list(range(ranks))
