"""Tests `gradwire compare` on runs whose true difference is known."""

import pytest
from made_up import command, made, saved, timed

from gradwire.results.comparison import compare
from gradwire.results.diff import diff_results, differences
from gradwire.results.statistics import t_quantile


def noisy_run(seed, slower=1, rows=3, launches=5, noise=0.02, link=125e6, **environment):
    """Returns a result of all-reduces on emulated hosts, each of which takes `slower` seconds."""
    shaped = {"ranks": [1, 1], "link_bytes_per_second": [link] * 2}
    options = {"launches": launches, "noise": noise, "emulated": shaped}
    cases = [
        timed("allreduce", "gloo", slower, size=2**n, seed=1000 * seed + n, **options)
        for n in range(rows)
    ]
    return made(*cases, emulated=shaped, **environment)


def run_compare(old, new, tmp_path, *flags):
    """Runs `gradwire compare` on the two results, by default with `--fail-slower 10%`."""
    files = saved(old, tmp_path / "old.json"), saved(new, tmp_path / "new.json")
    return command("compare", *files, *(flags or ("--fail-slower", "10%")))


@pytest.mark.parametrize(
    ("tail", "freedom", "point"),
    [(0.025, 1, 12.706), (0.025, 4, 2.776), (0.0005, 8, 5.041), (0.05, 120, 1.658)],
)
def test_students_t_matches_its_tables(tail, freedom, point):
    assert t_quantile(tail, freedom) == pytest.approx(point, rel=1e-3)


def test_the_interval_covers_the_true_ratio():
    def one(seed, time):
        return timed("allreduce", "gloo", time, launches=5, noise=0.1, seed=seed)

    ratios = [compare(one(2 * n, 1.2), one(2 * n + 1, 1), paired=False) for n in range(200)]
    assert 0.92 <= sum(each.low <= 1.2 <= each.high for each in ratios) / 200 <= 0.99


@pytest.mark.slow
def test_many_noisy_rows_raise_few_false_alarms():
    pairs = [
        diff_results(noisy_run(2 * n, rows=30, noise=0.2), noisy_run(2 * n + 1, rows=30, noise=0.2))
        for n in range(20)
    ]
    assert sum(bool(each.slower_than(0.1)) for each in pairs) <= 1


def test_a_slowed_link_fails_the_gate_and_is_named_as_the_difference(tmp_path):
    new = noisy_run(2, 1 / 0.75, link=93.75e6, versions={"torch": "2.14"})
    status, out, _ = run_compare(noisy_run(1, versions={"torch": "2.13"}), new, tmp_path)
    assert (status, out.count("SLOWER: allreduce")) == (1, 3)
    assert "link 1.00 Gbit/s (emulated) 750 Mbit/s (emulated)\ntorch 2.13 2.14" in out
    assert (
        run_compare(new, noisy_run(1), tmp_path)[0]
        == run_compare(noisy_run(1), noisy_run(2, 1.05), tmp_path)[0]
        == 0
    )
    assert run_compare(noisy_run(1), new, tmp_path, "--")[0] == 0


def test_one_very_slow_launch_does_not_hide_that_all_are_slow():
    new = noisy_run(2, 2)
    for row in new.measurements:
        row.samples[0] = [[4 * time for time in turn] for turn in row.samples[0]]
    assert len(diff_results(noisy_run(1), new).slower_than(0.1)) == 3


def test_a_row_that_may_be_slower_is_pointed_out(tmp_path):
    status, out, _ = run_compare(noisy_run(1, noise=0.5), noisy_run(2, 1.5, noise=0.5), tmp_path)
    assert (status, "Too noisy to tell" in out) == (0, True)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda r: setattr(r.measurements[0], "status", "failed"), "FAILED: allreduce of 1 B"),
        (
            lambda r: setattr(r.measurements[0], "status", "skipped"),
            "Missing from the new file: allreduce of 1 B",
        ),
        (lambda r: r.measurements.pop(), "Missing from the new file: allreduce of 4 B"),
        (lambda r: setattr(r, "complete", False), "Incomplete: the new run"),
        (lambda r: [setattr(row, "ranks", 9) for row in r.measurements], "No row of one file"),
    ],
)
def test_the_gate_fails_on_what_it_cannot_compare(damage, expected, tmp_path):
    damage(new := noisy_run(2))
    status, out, errors = run_compare(noisy_run(1), new, tmp_path)
    assert (status, expected in out, "the gate fails" in errors) == (1, True, True)


def test_the_gate_asks_for_five_launches_and_a_percentage(tmp_path):
    status, _, errors = run_compare(noisy_run(1), noisy_run(2, launches=4), tmp_path)
    assert (status, "--launches 5" in errors) == (2, True)
    status, _, errors = run_compare(noisy_run(1), noisy_run(2), tmp_path, "--fail-slower", "0.1")
    assert (status, "like 10%" in errors) == (2, True)


def test_an_upgraded_library_still_matches_and_two_libraries_stay_apart():
    def result_with(*libraries):
        return made(*(timed("allreduce", "mpi", 1, library=each) for each in libraries))

    found = diff_results(
        result_with("MPICH 4.3", "Open MPI 5.0"), result_with("Open MPI 5.1", "MPICH 5.0.2")
    )
    assert [each.new.settings["library"] for each in found.matches] == [
        "MPICH 5.0.2",
        "Open MPI 5.1",
    ]


def test_a_changed_batch_is_named_and_search_trials_are_left_out():
    old, new = (
        made(timed("train", "gloo", 1, stage=stage)) for stage in ("2 buckets", "3 buckets")
    )
    old.workload["batch_size"], new.workload["batch_size"] = 8, 16
    assert [*differences(old, new)] == [("batch size", "8", "16")]
    assert diff_results(old, new).missing == []


def test_noise_between_launches_is_not_taken_for_a_difference():
    rows = [
        [timed("train", "x", 1, launches=3, noise=0.2, seed=2 * n + i) for i in (0, 1)]
        for n in range(200)
    ]
    assert sum(compare(*pair).low > 1 for pair in rows) <= 12


@pytest.mark.parametrize(
    ("seconds", "threshold", "verdict"),
    [
        (1, 0, "same"),
        (0.8, 0, "faster"),
        (1.25, 0, "slower"),
        (1.25, 0.3, "same"),
        (0.8, 0.3, "same"),
    ],
)
def test_a_verdict_needs_a_difference_beyond_the_noise_and_the_threshold(
    seconds, threshold, verdict
):
    a, b = (timed("allreduce", "gloo", x, launches=5, seed=n) for n, x in enumerate((seconds, 1)))
    found = compare(a, b, threshold=threshold)
    assert (found.verdict, found.ratio) == (verdict, pytest.approx(seconds, rel=0.01))
    a.samples = [a.samples[0][:1]]
    assert compare(a, b, threshold=threshold).verdict == "unknown"
