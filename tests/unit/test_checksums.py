"""Tests the checksums by which ranks compare their weights and gradients."""

import pytest
import torch

from gradwire.training.checks.checksums import full_checksum, sample_checksum


class Subclass(torch.Tensor):
    """It is sampled through torch, as a tensor on a GPU is."""


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (0,), (64,), (65,), (256, 256), (3, 5, 7, 9)])
def test_both_ways_of_sampling_agree_and_see_a_scaling(shape, dtype):
    tensor = (torch.rand(shape) + 1).to(dtype)
    checksum = sample_checksum([tensor])
    assert checksum == sample_checksum([tensor.clone().as_subclass(Subclass)])
    assert (checksum != sample_checksum([tensor.mul_(2)])) == bool(tensor.numel())


def test_views_with_gaps_and_sparse_tensors_are_read_by_their_values():
    expanded = torch.arange(3.0).expand(1000, 3)
    for each in (expanded, expanded.to_sparse()):
        assert sample_checksum([each]) == sample_checksum([expanded.contiguous()])
        assert full_checksum([each]) == full_checksum([expanded.contiguous()])


def test_the_full_checksum_sees_one_element():
    tensor = torch.ones(100_000)
    before = sample_checksum([tensor]), full_checksum([tensor])
    tensor[1] += 1e-6
    assert sample_checksum([tensor]) == before[0]
    assert full_checksum([tensor]) != before[1]
