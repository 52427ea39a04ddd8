"""What is said about a transfer sweep and a matmul, from figures whose answers are known."""

import pytest
from msgspec.structs import replace
from test_report import printed_lines, row

from gradwire.benchmarks.transfer.sweeps import entries_by_backend, fit_costs
from gradwire.results.ranking import rankings

SWEEP = [2**power for power in range(10, 31, 4)]


def transfer(backend, seconds, sizes=SWEEP, **settings):
    rows = [row(backend, seconds(size), size, **settings) for size in sizes]
    return [replace(each, benchmark="transfer") for each in rows]


def line(size):
    return 1e-4 + size / 2e9


@pytest.mark.parametrize(
    ("sizes", "fixed", "per_byte"),
    [
        (SWEEP, 1e-4, 5e-10),
        (SWEEP[3:], None, 5e-10),
        (SWEEP[:2], 1e-4, None),
        ([8, 16], None, None),
    ],
)
def test_a_cost_is_given_only_where_the_sweep_reaches_it(sizes, fixed, per_byte):
    entries = entries_by_backend(rankings(transfer("tcp", line, sizes)))["tcp"]
    found_fixed, found_per_byte = fit_costs(entries)
    assert found_fixed == (fixed and pytest.approx(fixed, rel=0.01))
    assert found_per_byte == (per_byte and pytest.approx(per_byte, rel=0.01))


def test_each_rate_stands_beside_its_own_local_rate_and_the_limit():
    rows = [
        *transfer("local", lambda _: 0.01, [10**8]),
        *transfer("local", lambda _: 0.02, [10**8], library="TensorFlow"),
        *transfer("tcp", lambda _: 0.05, [10**8]),
        *transfer("tf-grpc", lambda _: 0.2, [10**8]),
        *transfer("limit", lambda _: 0.008, [10**8]),
    ]
    lines = printed_lines(*rows)
    assert "local 10.0 ms 9.90-10.1 10,000" in lines
    assert "tcp 50.0 ms 49.5-50.5 2,000 20% 16%" in lines
    assert "tf-grpc 200 ms 198-202 500 10% 4%" in lines
    assert lines[-1] == "tcp won: 4.0x as fast as tf-grpc."


def test_a_collapse_is_told_from_leaving_the_cache():
    def adding(size):
        return size / (4e10 if size < 2**24 else 1e10)

    def collapsing(size):
        return line(size) * (5 if size == 2**30 else 1)

    text = " ".join(
        printed_lines(
            *transfer("local", adding),
            *transfer("gradwire", lambda size: 1e-6 + 1.2 * adding(size)),
            *transfer("tcp", line),
            *transfer("grpc", collapsing),
        )
    )
    assert "tcp 100 us 500 us 200.0 kB" in text
    assert "grpc slows as the size grows: 1,994 MB/s at 64 MiB, but 400 at 1 GiB." in text
    assert "The rate of gradwire falls as the size grows, but so does the local one" in text
    assert "tcp slows" not in text


def matmul(backend, fetch, per_row=1e-4, **settings):
    shape = {"num_features": 100, "num_hidden": 10}
    return [
        replace(
            row(backend, fetch + batch * per_row, 4000, batch_size=batch, **shape, **settings),
            benchmark="matmul",
        )
        for batch in (1, 100, 1000)
    ]


def test_overhead_and_the_batch_from_which_it_is_negligible():
    lines = printed_lines(
        *matmul("local", 0),
        *matmul("local", 0, 2e-4, library="TensorFlow"),
        *matmul("gradwire", 2e-4),
        *matmul("grpc", 0.05),
        *matmul("tf-grpc", 0.004, 2e-4),
    )
    assert "gradwire 300 us 297-303 200 us 3.00x" in lines
    assert "gradwire 100 ms 99.2-101 unclear 1.00x" in lines
    assert "tf-grpc 4.20 ms 4.16-4.24 4.00 ms 21.00x" in lines
    assert {"gradwire 100 20", "tf-grpc 1,000 200", "grpc above 1,000 5,000"} <= set(lines)


def test_noise_at_the_largest_batch_does_not_move_the_break_even():
    def noisy(backend, fetch):
        *smaller, largest = matmul(backend, fetch)
        return [*smaller, replace(largest, seconds=row(backend, 0.112, spread=0.1).seconds)]

    lines = printed_lines(*matmul("local", 0), *noisy("gradwire", 2e-4), *noisy("tcp", 2e-3))
    assert {"gradwire 100 20", "tcp unclear 200"} <= set(lines)


def test_no_estimate_that_the_measurements_contradict_or_cannot_support():
    growing = [
        replace(each, seconds=row("tcp", seconds).seconds)
        for each, seconds in zip(matmul("tcp", 0), (3e-4, 0.014, 0.12), strict=True)
    ]
    assert "tcp above 1,000" in printed_lines(*matmul("local", 0), *growing)
    assert "tcp above 1,000" in printed_lines(
        *matmul("local", 2e-6, 1e-10), *matmul("tcp", 1e-4, 1e-10)
    )


def test_no_cost_from_a_difference_that_is_noise():
    rows = transfer("tcp", lambda size: 17e-6 + size * 3e-9, [1024, 8192], spread=0.6)
    found = fit_costs(entries_by_backend(rankings(rows))["tcp"])
    assert found == (None, None)
