"""Tests the check of the timed calls, which must pass a right sum and fail every wrong one."""

import pytest
import torch
from contract import DTYPES

from gradwire.harness.hardware_limit import limit_kernels
from gradwire.harness.pattern import Pattern

CPU = torch.device("cpu")


def _inputs(ranks, dtype, count, sample=3):
    tensors = [torch.empty(count, dtype=dtype) for _ in range(ranks)]
    for rank, tensor in enumerate(tensors):
        Pattern.of_ranks([rank], ranks, dtype, CPU).fill([tensor], sample)
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", [2, 5, 300])
def test_the_sum_is_exact_in_any_order(dtype, ranks):
    tensors = _inputs(ranks, dtype, 20_000)
    expected = Pattern.of_ranks([*range(ranks)], ranks, dtype, CPU)
    assert expected.validate([sum(tensors)], 3) is None
    assert expected.validate([sum(reversed(tensors))], 3) is None
    assert expected.validate([sum(tensors[1:])], 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_each_kind_of_wrong_sum_is_caught(dtype):
    first, second = _inputs(2, dtype, 2**18)
    expected, right = Pattern.of_ranks([0, 1], 2, dtype, CPU), first + second
    assert expected.validate([first], 3), "a skipped call"
    assert expected.validate([first + first], 3), "a rank taken twice"
    assert expected.validate([right], 4), "an earlier sample's answer"
    assert expected.validate([right.roll(2**16)], 3), "chunks out of place"
    for place in (0, 200_000, 2**18 - 1):
        wrong = right.clone()
        wrong[place] = 0
        assert expected.validate([wrong], 3).startswith(f"element {place} of tensor 0 is 0")


@pytest.mark.parametrize("count", [1, 63, 1000, 100_003])
def test_every_limit_kernel_rewrites_every_byte_and_no_other(count):
    for kernel in limit_kernels():
        memory = torch.full((count + 2,), 5, dtype=torch.uint8)
        kernel(memory[1:-1])
        assert memory.tolist() == [5, *[250] * count, 5]
