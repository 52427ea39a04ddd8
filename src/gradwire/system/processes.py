"""Ends processes that Gradwire has started, without letting their handlers run."""

import contextlib
import signal
from collections.abc import Iterable

import psutil


def kill_trees(pids: Iterable[int]) -> None:
    """Kills these processes and all of their descendants."""
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes += [root := psutil.Process(pid), *root.children(recursive=True)]
    # All are stopped first, or a rank could see another's death and save a checkpoint.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
