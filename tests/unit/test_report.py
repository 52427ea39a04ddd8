"""Tests the table and the closing sentences that a terminal shows for a result."""

import contextlib
import io

from made_up import made, render, trained

from gradwire.benchmarks.train.report import render_train
from gradwire.render.terminal import show
from gradwire.render.verdict import verdict
from gradwire.results.ranking import rankings
from gradwire.results.schema import Interval, Measurement, Result

MACHINE = {
    "processor": "a processor",
    "cpu_quota": None,
    "launcher": "local",
    "hosts": ["a"],
    "ranks": [{"affinity": [0, 1, 2, 3], "gpu": None}] * 4,
}


def row(backend, median, size=10**8, spread=0.01, **settings):
    """Returns an all-reduce row without samples, whose interval reaches `spread` to each side."""
    return Measurement(
        benchmark="allreduce",
        backend=backend,
        ranks=4,
        hosts=1,
        bytes=size,
        settings={"dtype": "float32", "buffers": "ordinary", **settings},
        status="ok",
        seconds=Interval(median, median * (1 - spread), median * (1 + spread)),
    )


def result(*rows):
    return Result(complete=True, environment=MACHINE, measurements=list(rows))


def printed_lines(*rows):
    """Returns the lines that a terminal shows for these rows, with single spaces."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        show(render(result(*rows)))
    return [" ".join(line.split()) for line in text.getvalue().splitlines()]


def test_a_narrow_terminal_cuts_no_number(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    assert "gloo 50.0 ms 49.5-50.5 2.00 3.00" in printed_lines(row("gloo", 0.05))


def test_bandwidths_follow_nccl_tests():
    lines = printed_lines(row("gloo", 0.05), row("limit", 0.01))
    assert "gloo 50.0 ms 49.5-50.5 2.00 3.00 20%" in lines


def test_a_figure_that_beats_its_limit_is_flagged():
    lines = printed_lines(row("gloo", 0.005), row("limit", 0.01))
    assert "gloo 5.00 ms 4.95-5.05 20.0 30.0 200%!" in lines
    assert any(line.startswith("! Faster than the measured limit") for line in lines)


def test_names_are_not_taken_for_markup():
    assert any("mpi ([red]x)" in line for line in printed_lines(row("mpi", 1, library="[red]x")))


def verdict_of(*rows):
    return verdict(rankings(list(rows)))


def test_the_winner_is_among_ordinary_tensors():
    rows = [row("gradwire", 1, buffers="shared"), row("gradwire", 2), row("limit", 0.5)]
    assert verdict_of(*rows, row("gloo", 9), row("mpi", 3)) == (
        "gradwire won: 1.50x as fast as mpi and 4.5x as fast as gloo."
    )
    assert verdict_of(*rows) == "gradwire had no other backend to be compared with: 2.00 s."


def test_no_winner_within_the_noise():
    rows = [row("gradwire", 1, spread=0.2), row("mpi", 1.1), row("gloo", 5)]
    assert verdict_of(*rows) == "No clear difference between gradwire and mpi."


def test_a_sweep_says_where_each_won():
    times = {1024: (2, 1), 2048: (1, 1), 4096: (1, 3), 8192: (1, 5)}
    rows = [
        row(backend, median, size)
        for size, medians in times.items()
        for backend, median in zip(("gradwire", "mpi"), medians, strict=True)
    ]
    assert verdict_of(*rows) == (
        "mpi won at 1 KiB: 2.0x as fast as gradwire. "
        "No clear difference between gradwire and mpi at 2 KiB. "
        "gradwire won from 4 KiB to 8 KiB: 3.0x to 5.0x as fast as the next best."
    )


def test_no_verdict_from_one_sample_or_one_rank():
    rows = [row("gradwire", 1), row("gloo", 900)]
    rows[0].seconds = Interval(1)
    assert verdict_of(*rows) == "Too few samples to tell gloo and gradwire apart."
    rows[0].ranks = rows[1].ranks = 1
    assert printed_lines(*rows)[-1].startswith("One rank has nothing to exchange")


def test_each_wire_type_has_its_own_limit_and_contest():
    rows = [row("gloo", 4), row("limit", 2)]
    rows += [row(name, time, wire_dtype="float16") for name, time in [("gloo", 3), ("limit", 1)]]
    assert [
        line.split()[-1] for line in printed_lines(*rows) if line[:4] == "gloo" and "%" in line
    ] == [
        "50%",
        "33%",
    ]
    assert verdict_of(*rows).count("no other backend") == 2


def test_a_lossy_wire_does_not_win_a_training_contest():
    rows = [trained("ps"), trained("ddp", transfer=0.1), trained("allreduce", compute=0.01)]
    rows[-1].settings["wire_dtype"] = "bfloat16"
    assert "ps (gradwire) won" in render_train(made(*rows))[-1].plain
