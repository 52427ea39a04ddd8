"""Timing the user's own training step: varying batches, and the garbage collector's pauses."""

import csv
import gc
import json
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from made_up import command, findings, made, render, saved
from simulated import margin, row_of
from support import gradwire

from gradwire import load_result
from gradwire.benchmarks.train.batches import batch_size
from gradwire.harness.timing import Operation, RankSamples, time_operation
from gradwire.predict.fitting import fit_to
from gradwire.render.charts import time_point
from gradwire.render.csv import as_csv
from gradwire.render.terminal import show
from gradwire.results.comparison import compare
from gradwire.results.throughput import step_batches, throughput


def own_row(strategy, sizes, fixed, noise=None, per_sample=1e-5):
    """A row whose steps take `fixed` seconds more than their samples do. A round is one step."""
    sizes = np.array(sizes)
    seconds = fixed + per_sample * sizes
    seconds = seconds * (1 if noise is None else np.exp(noise))
    backend = "local" if strategy == "none" else "gloo"
    row = row_of(seconds.max(axis=1).reshape(1, -1, 1).tolist(), backend, data="own", model="m")
    row.settings["strategy"] = strategy
    row.rank_samples = [[[step] for step in seconds.tolist()]]
    row.batch_sizes = [[[step] for step in sizes.tolist()]]
    return row


# Each rank has a long batch in one step of eight, so the median step has none.
RAGGED = ([[4100, 100], [100, 4100]] + [[100, 100]] * 6) * 3


def screen(result, capsys):
    show(render(result))
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_throughput_is_the_samples_used_over_the_time_taken(capsys):
    lines = screen(made(own_row("ddp", RAGGED, 0.004), own_row("none", RAGGED, 0)), capsys)
    assert lines[0].endswith("batch 600 per rank on average, from 100 to 4100")
    # 1,200 samples a step, in a mean of 15 ms against 11 ms. The medians would give 20%.
    (line,) = [line for line in lines if line.startswith("ddp (gloo)")]
    assert line.startswith("ddp (gloo) 5.00 ms")
    assert line.endswith("15.0 ms 80,000 73%")
    assert "Throughput: 80,000 samples a second, over all timed steps" in lines
    assert not any(line.startswith("Median throughput") for line in lines)


def test_predictions_charts_and_spreadsheets_use_the_mean_step():
    result = made(row := own_row("none", RAGGED, 0))
    assert row.seconds.median == pytest.approx(0.001)
    ((compute,),) = fit_to([result]).computes.values()
    assert compute.work.compute == pytest.approx(0.011)
    assert time_point(row).y == pytest.approx(0.011)
    (line,) = csv.DictReader(as_csv({"file": result}).splitlines())
    assert float(line["mean_seconds"]) == pytest.approx(0.011)


def test_the_mean_is_left_out_where_it_is_the_median(capsys):
    assert "mean" not in " ".join(screen(made(own_row("ddp", [[8, 8]] * 9, 0.004)), capsys))


def test_the_winner_is_the_strategy_with_the_shorter_mean_step(capsys):
    quick_median, quick_mean = own_row("ddp", RAGGED * 9, 0), own_row("zero", RAGGED * 9, 0.004)
    quick_mean.samples = [[[0.005] for _ in RAGGED * 9]]
    assert quick_median.seconds.median < quick_mean.seconds.median
    lines = screen(made(quick_median, quick_mean), capsys)
    assert "zero (gloo) won: 2.2x as fast as ddp (gloo)." in lines


def test_the_interval_covers_the_ratio_of_the_mean_steps():
    rng, misses, count = np.random.default_rng(0), 0, 300
    truth = (0.004 + 1e-5 * 1120) / (1e-5 * 1120)
    for _ in range(count):
        sizes = rng.choice([128, 128, 128, 4096], (40, 1)).repeat(2, axis=1)
        rows = [own_row("ddp", sizes, fixed, rng.normal(0, 0.05, (40, 1))) for fixed in (0.004, 0)]
        ratio = compare(*rows)
        misses += not ratio.low <= truth <= ratio.high
    assert misses / count <= 0.05 + margin(0.05, count)


def test_runs_that_met_different_batches_are_compared_per_sample(tmp_path):
    old, new = own_row("ddp", [[10, 10], [30, 30]] * 5, 0), own_row("ddp", [[90, 90]] * 9, 0)
    assert compare(new, old, paired=False).ratio == pytest.approx(1)
    files = saved(made(old), tmp_path / "old.json"), saved(made(new), tmp_path / "new.json")
    status, out, _ = command("compare", *files)
    assert (status, "slower" in out, "time per sample" in out) == (0, False, True)


def test_uneven_work_is_named_and_no_rank_or_machine_is_blamed():
    (said,) = findings(made(own_row("ddp", RAGGED, 0.001), own_row("none", RAGGED, 0)))
    assert said.startswith(
        "The work per step varies, with batches of 100 to 4,100 samples, so the ranks take turns "
        "at being late. Waiting for the slowest costs about 5.00 ms of a 11.0 ms step."
    )


def test_lengths_that_vary_in_batches_of_one_size_are_told_from_noise():
    def said(ddp_lengths):
        rng = np.random.default_rng(0)
        rows = [
            own_row(strategy, lengths, 0, rng.normal(0, 0.01, (len(lengths), 2)))
            for strategy, lengths in (("ddp", ddp_lengths), ("none", RAGGED))
        ]
        for row in rows:
            row.batch_sizes = [[[[8, 8]] for _ in RAGGED]]
        return " ".join(findings(made(*rows)))

    assert said(RAGGED).startswith("The work per step varies, so the ranks take turns")
    assert said(RAGGED[3:] + RAGGED[:3]) == ""


def test_batches_that_vary_alike_on_all_ranks_cost_no_waiting():
    sizes = [[100, 100], [4000, 4000]] * 9
    assert findings(made(own_row("ddp", sizes, 0.001), own_row("none", sizes, 0))) == []


def test_batch_sizes_that_do_not_fit_the_samples_are_ignored():
    row = own_row("ddp", RAGGED, 0)
    row.batch_sizes[0].pop()
    assert (step_batches(row), throughput(row, None)) == ([], None)


def test_the_size_of_a_batch_of_any_usual_kind():
    @dataclass
    class Batch:
        name: str
        tokens: torch.Tensor

    five = torch.ones(5, 2)
    kinds = [five, (torch.tensor(1), five), UserDict(x=five), Batch("a", five), [[five.numpy()]]]
    assert [*map(batch_size, kinds)] == [5] * 5
    assert batch_size(["text", 3]) == 0


RANDOM_BATCHES = """
import gc, random, time
import numpy, torch, gradwire
from torch.utils.data import DataLoader

def create(worker, device):
    def cut(rows):
        extra = random.randrange(3) + 3 * numpy.random.randint(3) + 9 * int(torch.randint(3, ()))
        return {"x": torch.ones(1 + rows[0] + extra, 4)}

    def loss(module, batch):
        assert gc.isenabled() and not gc.get_freeze_count()
        rows = batch.pop("x")
        time.sleep(len(rows) * 1e-4)
        return module(rows).square().mean()

    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    batches = DataLoader(range(7), shuffle=True, collate_fn=cut)
    return gradwire.Replica(module, torch.optim.SGD(module.parameters(), 0.01), batches, loss)
"""


def test_all_strategies_step_through_the_same_random_batches(tmp_path):
    (tmp_path / "own.py").write_text(RANDOM_BATCHES)
    flags = "--model own.py:create --strategy ps,ddp --iters 24 --out a.json"
    run = gradwire("train", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    result = load_result(tmp_path / "a.json")
    first, *others = map(step_batches, result.measurements)
    assert others == [first, first]
    assert len(first) == 24
    assert len({size for size, _ in first}) > 5
    assert any(ours != theirs for ours, theirs in first)
    assert result.workload["batch_size"] == round(np.mean(first))
    for row in result.measurements:
        # A step sleeps for each of its rows, so no size was recorded beside another step's time.
        seconds = np.concatenate(row.samples[0])
        assert (seconds >= np.max(first, axis=1) * 1e-4).all()
        assert f" {np.sum(first) / seconds.sum():,.0f} " in run.stdout


class Collecting(Operation):
    path = ""

    def __init__(self, collects_garbage):
        self.collects_garbage, self.seen = collects_garbage, None

    def calls(self):
        return [(lambda _: setattr(self, "seen", gc.isenabled()), None)]

    def validate(self, sample):
        return json.dumps([self.seen, gc.isenabled()])


def collector_during_and_after(rank, collects_garbage, enabled) -> RankSamples:
    (gc.enable if enabled else gc.disable)()
    try:
        return time_operation(rank, Collecting(collects_garbage), 0, 1)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("training", "enabled", "during"),
    [(True, True, True), (False, True, False), (True, False, False)],
)
def test_the_collector_is_left_as_the_user_set_it_in_training(pools, training, enabled, during):
    for timed in pools(2).call(collector_during_and_after, training, enabled):
        assert json.loads(timed.fault) == [during, enabled]
