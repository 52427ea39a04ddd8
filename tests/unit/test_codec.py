"""Tests the codec of quantised gradients, and how `diloco` cuts a model into fragments."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradwire import Plan, UsageError, _core
from gradwire.comm.quantization import codec
from gradwire.comm.wire import BLOCK, WIRE_BYTES
from gradwire.training.outer.fragments import cut_into_fragments


def _blocks():
    """Returns blocks of every magnitude, with ties, zeros, and values that are not finite."""
    generator = torch.Generator().manual_seed(0)
    magnitudes = 2.0 ** torch.arange(-149.0, 126).unsqueeze(1)
    blocks = torch.randn(len(magnitudes), BLOCK, generator=generator).clamp(-3, 3) * magnitudes
    ties = [torch.linspace(-top, top, 4 * top + 1).repeat(9)[-BLOCK:] for top in (7, 127)]
    special = torch.ones(6, BLOCK)
    special[:, 77] = torch.tensor([math.inf, -math.inf, math.nan, 3e38, -1e30, 0])
    return torch.cat([blocks, torch.stack(ties), torch.zeros(1, BLOCK), special])


def _same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_the_core_gives_the_bits_of_the_plain_version(bits, portable):
    plain, fast = _blocks(), _blocks()
    expected = codec.plain_quantize_(plain, bits)
    encoded = torch.full_like(expected, -1)
    _core.quantize(bits, fast.data_ptr(), encoded.data_ptr(), len(fast), portable)
    assert torch.equal(encoded, expected)
    assert torch.equal(fast, plain)
    for add in (True, False):
        codec.plain_dequantize(encoded, plain, bits, add)
        _core.dequantize(bits, encoded.data_ptr(), fast.data_ptr(), len(fast), add, portable)
        assert _same_bits(fast.nan_to_num(), plain.nan_to_num())
        assert torch.equal(fast.isnan(), plain.isnan())


@pytest.mark.parametrize("bits", [8, 4])
def test_a_value_is_within_half_a_step_and_the_rest_is_kept(bits):
    values = torch.randn(3, 5, BLOCK) * torch.logspace(-20, 20, 15).view(3, 5, 1)
    lost, decoded = values.clone(), torch.empty_like(values)
    encoded = codec.quantize_(lost, bits)
    codec.dequantize(encoded, decoded, bits)
    assert encoded.nbytes == values.numel() * WIRE_BYTES[f"int{bits}"]
    step = values.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert ((decoded - values).abs() <= 0.5001 * step).all()
    assert torch.equal(values - decoded, lost)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflow_spoils_only_its_block_and_leaves_no_error(bad):
    values = torch.randn(3, BLOCK)
    values[1, 200] = bad
    codec.dequantize(codec.quantize_(values, 4), decoded := torch.empty(3, BLOCK), 4)
    assert decoded.isnan().sum(1).tolist() == [0, BLOCK, 0]
    assert not values[1].any()


def test_the_plain_version_never_reads_a_value_back_from_its_device():
    values = torch.empty(2, 3, BLOCK, device="meta")
    encoded = codec.quantize_(values, 4)
    codec.dequantize(encoded, values, 4, add=True)
    assert (encoded.shape, encoded.dtype) == ((2, 3, 33), torch.int32)


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=6), st.integers(1, 40)
)
def test_fragments_cover_each_element_once_and_in_order(shapes, count):
    lengths = [*map(math.prod, shapes)]
    whole = torch.arange(sum(lengths))
    tensors = [part.view(shape) for part, shape in zip(whole.split(lengths), shapes, strict=True)]
    fragments = cut_into_fragments(shapes, count)
    held = [torch.cat([view.flatten() for view in each.views(tensors)]) for each in fragments]
    assert len(fragments) <= count
    assert torch.equal(torch.cat(held), whole)
    assert all(torch.equal(a, whole[b.elements]) for a, b in zip(held, fragments, strict=True))
    widest = max(math.prod(shape[1:]) for shape in shapes)
    assert max(map(len, held)) <= len(whole) / count + widest


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"wire_dtype": "int16"}, "use float16, bfloat16, int8, int4"),
        ({"wire_dtype": "int2"}, "use float16, bfloat16, int8, int4"),
        ({"wire_dtype": "int8", "algorithm": "ring"}, "its own algorithm"),
        ({"sync_every": 5}, "use strategy='diloco'"),
        ({"strategy": "diloco", "sync_every": 0}, "from 1 to"),
        ({"strategy": "diloco", "sync_every": 2.0}, "whole number"),
        ({"strategy": "diloco", "overlap_steps": 30}, "from 0 to 29"),
        ({"strategy": "diloco", "outer_lr": math.nan}, "above 0"),
        ({"strategy": "diloco", "outer_momentum": 1}, "less than 1"),
    ],
)
def test_a_plan_refuses_what_cannot_work(fields, message):
    with pytest.raises(UsageError, match=message):
        Plan(**fields)


def test_only_a_plan_of_diloco_saves_its_fields(tmp_path):
    for plan in (Plan(wire_dtype=torch.int8), Plan(strategy="diloco", outer_lr=1, overlap_steps=2)):
        plan.save(tmp_path / "plan.json")
        assert Plan.load(tmp_path / "plan.json") == plan
        assert ("sync_every" in (tmp_path / "plan.json").read_text()) == (plan.strategy == "diloco")
