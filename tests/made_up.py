"""Makes results whose true answers are known, and runs commands inside the test's process."""

import contextlib
import io
import signal
import sys
from itertools import permutations
from unittest import mock

import numpy as np

from gradwire.cli.main import main
from gradwire.cli.reports import REPORTS
from gradwire.render import terminal
from gradwire.render.findings import findings as findings_of
from gradwire.results.schema import PARTS, Measurement, Result
from gradwire.results.statistics import summarise
from gradwire.system.files import save_json

GIGABIT = 125e6


def command(*arguments):
    """Runs `gradwire`, and returns its exit status, its output (single-spaced) and its errors."""
    out, errors = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["gradwire", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    text = "\n".join(" ".join(line.split()) for line in out.getvalue().splitlines())
    return status, text, errors.getvalue()


def findings(result):
    """Returns the text of each of the result's findings."""
    return [str(finding) for finding in findings_of(result, REPORTS)]


def render(result):
    """Returns the tables and sentences that a terminal would show for the result."""
    return terminal.render(result, REPORTS)


def timed(
    benchmark,
    backend,
    seconds,
    *,
    size=10**8,
    ranks=2,
    hosts=1,
    launches=1,
    noise=0.002,
    seed=0,
    **settings,
):
    """Returns a row whose samples scatter around `seconds`.

    `noise` is between launches if there are several, and otherwise between rounds.
    """
    rng = np.random.default_rng(seed)
    drift = rng.normal(0, noise, (launches, 1 if launches > 1 else 8, 1))
    samples = (seconds * np.exp(drift + rng.normal(0, 0.001, (launches, 8, 2)))).tolist()
    return Measurement(
        benchmark=benchmark,
        backend=backend,
        ranks=ranks,
        hosts=hosts,
        bytes=size,
        settings=settings,
        status="ok",
        seconds=summarise(samples),
        samples=samples,
    )


def trained(
    strategy, *, ranks=4, hosts=1, data=0.001, compute=0.1, transfer=0.002, late=None, whole=None
):
    """Returns a row of `train` whose step has these parts, in seconds.

    `late` is a rank, the part in which it is slow, and by how much. `whole` is the time of the
    step's communication alone.
    """
    rank, part, delay = late or (0, "data", 0)
    alone = strategy == "none"
    parts = []
    for each in range(ranks):
        own = dict(zip(PARTS, (data, compute, 0 if alone else transfer, 0, 0.01), strict=True))
        own[part if each == rank else "waiting"] += 0 if alone and each != rank else delay
        parts.append(own)
    totals = [sum(own.values()) for own in parts]
    backend = {"none": "local", "ddp": "gloo", "zero": "gloo"}.get(strategy, "gradwire")
    row = timed(
        "train",
        backend,
        max(totals),
        ranks=ranks,
        hosts=hosts,
        model="m",
        strategy=strategy,
        batch_size=8,
        data="synthetic",
    )
    row.parts, row.exchange_seconds = parts, None if alone else whole or transfer
    row.rank_samples = [[[totals, totals]] * 8]
    return row


def linked(names, rate=lambda a, b: GIGABIT):
    """Returns the rows of `doctor` for these hosts. `rate(a, b)` is a link's bytes a second."""
    rows = []
    for a, b in permutations(names, 2):
        ends = {"hosts": 2, "from": a, "to": b}
        rows.append(timed("bandwidth", "tcp", 10**7 / rate(a, b), size=10**7, **ends))
        rows += [timed("latency", "tcp", 5e-5, size=1, **ends)] * (a < b)
    return rows


def made(*rows, each_rank=None, **environment):
    """Returns a complete result of these rows. `each_rank` has facts that every rank reports."""
    ranks, hosts = max(row.ranks for row in rows), max(row.hosts for row in rows)
    facts = [
        {"rank": rank, "host": rank * hosts // ranks, "affinity": [rank], **(each_rank or {})}
        for rank in range(ranks)
    ]
    machine = {"processor": "a processor", "hosts": [f"node{n}" for n in range(hosts)]}
    return Result(
        complete=True,
        environment=machine | {"ranks": facts} | environment,
        workload={"parameters": 25_000_000, "tensors": 4, "bucket_bytes": [25_000_000] * 4},
        measurements=[*rows],
    )


def saved(result, path):
    """Writes the result to `path`, and returns the path."""
    save_json(result, path)
    return path


def everything():
    """Returns a result with a section of every kind that is measured."""
    costs = {"gradwire": (4e-6, 4e9), "gloo": (2e-4, 7e8), "mpi": (2e-5, 2e9), "limit": (1e-6, 8e9)}
    rows = [
        timed(benchmark, backend, fixed + size / rate, size=size, noise=0.1, dtype="float32")
        for benchmark in ("transfer", "allreduce")
        for backend, (fixed, rate) in costs.items()
        for size in (2**10, 2**15, 2**20, 2**25)
    ]
    shape = {"num_features": 64, "num_hidden": 64, "size": 2**14}
    rows += [
        timed("matmul", backend, 1e-5 * batch + fetch, batch_size=batch, **shape)
        for backend, fetch in (("local", 0), ("gloo", 1e-3), ("gradwire", 1e-4))
        for batch in (1, 16, 256)
    ]
    rows += [
        trained(strategy, ranks=ranks, transfer=transfer * ranks)
        for ranks in (2, 4)
        for strategy, transfer in (("ps", 0.002), ("ddp", 0.02), ("none", 0))
    ]
    return made(*rows, *linked("abc", lambda a, b: GIGABIT / (4 if "c" in (a, b) else 1)))
