"""Tests the parsing and formatting of sizes, times, rates and dtypes."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.errors import UsageError
from gradwire.units import (
    figures,
    format_seconds,
    format_size,
    parse_dtype,
    parse_duration,
    parse_rate,
    parse_size,
    parse_sizes,
    spans_text,
)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("1KiB", 1024),
        ("1kb", 1000),
        (" 1.5 MiB ", 1572864),
        ("100MB", 10**8),
        ("128M", 2**27),
        ("1e6", 10**6),
        ("0.1GB", 10**8),
        ("0", 0),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_lists_and_ranges_of_sizes():
    assert parse_sizes("1KiB..256MiB") == [2**power for power in range(10, 29)]
    assert parse_sizes("1MB, 100..500,100") == [100, 200, 400, 500, 10**6]


@pytest.mark.parametrize("text", ["", "-1", "1.5", "big", "1MiB,", "4..2", "0", "0..8", "1..2..4"])
def test_bad_sizes_name_a_fix(text):
    with pytest.raises(UsageError, match="; "):
        parse_sizes(text)


def test_durations_and_types():
    assert [parse_duration(text) for text in ("30", "1.5s", "2m", "250ms")] == [30, 1.5, 120, 0.25]
    assert [parse_dtype(text) for text in ("bf16", "torch.int32")] == ["bfloat16", "int32"]
    for bad in ("0", "-1", "inf", "nan", "1e99", "3 days"):
        with pytest.raises(UsageError):
            parse_duration(bad)


def test_rates():
    assert [parse_rate(t) for t in ("1gbit", "200Mbit/s", "8x400Gbps")] == [125e6, 25e6, 4e11]
    for bad in ("10", "10gb", "0gbit", "0x1gbit", "2x2x1gbit", "fast"):
        with pytest.raises(UsageError, match="10gbit"):
            parse_rate(bad)


def test_formatting():
    assert spans_text([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
    assert format_size(10**400).endswith(" TB")
    sizes = [format_size(size) for size in (12, 1024, 2**28, 102228128, 1500)]
    assert sizes == ["12 B", "1 KiB", "256 MiB", "102.2 MB", "1.5 kB"]
    assert [figures(x) for x in (9.996, 0.01234, 1234.5, 0)] == ["10.0", "0.0123", "1,234", "0.00"]
    assert [format_seconds(x) for x in (3.21e-6, 0.0761, 12)] == ["3.21 us", "76.1 ms", "12.0 s"]


@given(st.text("0123456789.,eEkKmMiIbB -+", max_size=12) | st.text(max_size=8))
def test_any_text_is_parsed_or_refused(text):
    with contextlib.suppress(UsageError):
        sizes = parse_sizes(text)
        assert sizes == sorted(set(sizes))
        assert sizes[0] > 0
