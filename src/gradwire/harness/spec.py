"""Defines how a benchmark makes itself known to the command line and to the reports."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class BenchmarkSpec:
    """Names a benchmark's command and its report. Loading one must not import torch."""

    name: str
    # Its parameters are the flags, its docstring is the help, and it returns the exit status.
    command: Callable[..., int]
    # Its `ReportSpec`, as "module:name", so that --help need not load it. Without one, the
    # benchmark's rows are shown in a plain table.
    report: str | None = None
