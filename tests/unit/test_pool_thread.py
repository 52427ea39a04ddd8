"""Tests the thread on which DistributedSGD calls its ranks."""

import contextlib
import sys
import time
from itertools import count
from types import SimpleNamespace

from gradwire.training.sgd.pool_thread import PoolThread


def interrupt_at(number):
    """Returns a profile function that raises at that call or return, as a signal handler could."""
    events = count()

    def profile(*_):
        if next(events) == number:
            raise TimeoutError

    return profile


def test_an_exception_anywhere_in_a_call_leaves_the_next_call_working():
    thread = PoolThread(contextlib.nullcontext(SimpleNamespace(ended=False)))
    interrupted = 0
    for number in range(40):
        try:
            sys.setprofile(interrupt_at(number))
            thread.run(lambda _: None)
            sys.setprofile(None)
        except TimeoutError:
            interrupted += 1
    assert 10 < interrupted < 40  # so every point was reached
    # This outlasts the interval at which the caller checks that the thread still runs.
    assert thread.run(lambda _: time.sleep(0.25) or "done") == "done"
    thread.close()
