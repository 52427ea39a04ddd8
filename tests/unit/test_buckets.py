"""Tests how gradients are grouped into buckets."""

import pytest
import torch
import torch.distributed as dist
from support import run_ranks

from gradwire.harness.workload import model_workload
from gradwire.models.builtin import MODULES
from gradwire.training.buckets import Packing, assign_buckets, merge_small, repack


def _ddp_buckets(group, cap):
    dist.init_process_group("gloo", store=group.store, rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(MODULES["mlp"](), bucket_cap_mb=cap)
    sizes = []

    def record(_, bucket):
        sizes.append(bucket.buffer().nbytes)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    model.register_comm_hook(None, record)
    for _ in range(3):
        sizes.clear()
        model(torch.ones(1, 784)).sum().backward()
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("cap", [None, 25, 10])
def test_buckets_are_those_of_a_real_ddp(cap):
    (theirs,) = run_ranks(1, _ddp_buckets, cap)
    ours = model_workload("mlp", None, Packing(cap and cap * 2**20)).facts["bucket_bytes"]
    assert ours == theirs


def test_buckets_go_last_layer_first_and_split_no_tensor():
    assert assign_buckets([10, 10, 50, 5, 5], 10) == [[4, 3], [2], [1], [0]]
    assert assign_buckets([4, 4, 4], 0) == [[2], [1], [0]]
    assert assign_buckets([8, 2**20, 2**20 - 1, 1], None) == [[3, 2], [1, 0]]


def test_small_neighbours_merge_up_to_the_count_limit():
    sizes = [4, 4, 4, 4, 4, 9, 8, 9, 9, 1, 1]
    assert merge_small(sizes, 8, 3) == [[10, 9], [8], [7], [6], [5], [4, 3, 2], [1, 0]]


def test_repacking_cuts_through_tensors_into_equal_packs():
    assert repack([2, 7, 1], 3) == [[(2, 0, 1), (1, 0, 2)], [(1, 2, 5)], [(1, 5, 7), (0, 0, 2)]]
