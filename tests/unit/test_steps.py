"""Simulates the algorithms' steps, for more rank counts than could be run as processes."""

from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.benchmarks.doctor.pairs import disjoint_rounds
from gradwire.comm.algorithms.steps import steps_of


@given(
    name=st.sampled_from(["ring", "halving", "ps", "simple"]),
    size=st.integers(1, 19),
    count=st.integers(0, 45),
    shards=st.integers(0, 19),
    index=st.integers(0, 30),
)
def test_every_rank_gets_every_element_once_for_the_least_bytes(name, size, count, shards, index):
    plans = [steps_of(name, r, size, count, min(shards, size) or None, index) for r in range(size)]
    held = [[Counter({(rank, at): 1}) for at in range(count)] for rank in range(size)]
    sent = 0
    for steps in zip(*plans, strict=True):
        in_flight = {
            (rank, peer, start, stop): held[rank][start:stop]
            for rank, step in enumerate(steps)
            for peer, start, stop in step.sends
        }
        sent += sum(map(len, in_flight.values()))
        for rank, step in enumerate(steps):
            for peer, start, stop in step.adds:
                for at, value in enumerate(in_flight.pop((peer, rank, start, stop)), start):
                    held[rank][at] = held[rank][at] + value
            for peer, start, stop in step.overwrites:
                held[rank][start:stop] = in_flight.pop((peer, rank, start, stop))
        assert not in_flight
    assert held == [[Counter((rank, at) for rank in range(size)) for at in range(count)]] * size
    assert sent == 2 * (size - 1) * count


@pytest.mark.parametrize("count", range(1, 10))
def test_every_pair_meets_once_and_never_two_at_a_time(count):
    rounds = disjoint_rounds(count)
    assert sorted(pair for pairs in rounds for pair in pairs) == list(combinations(range(count), 2))
    assert all(len({host for pair in pairs for host in pair}) == 2 * len(pairs) for pairs in rounds)
    assert len(rounds) <= count
