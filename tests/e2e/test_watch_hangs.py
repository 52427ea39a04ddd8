"""Tests how `watch` diagnoses a job that hangs, disagrees or dies."""

import pytest
from watching import PYTHON, STALLS, WARM_PYTHON, WARM_TORCHRUN, line_of, named, watch

WAITS = f"Rank 0 waits in allreduce of 10 x float32 at {line_of(STALLS, '# reduces')}."


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("native", f"Rank 1 is stuck in native code at {line_of(STALLS, '# holds')}. {WAITS}"),
        ("stopped", f"it was last seen at {line_of(STALLS, '# stops')}. {WAITS}"),
        ("never-joins", f"Rank 1 is busy at {line_of(STALLS, '# never')}. Rank 0 waits in init"),
    ],
)
def test_a_hang_is_diagnosed_once_and_ends_the_job(fault, said, tmp_path):
    flags = "--ranks 2 --hang-after 4s --exit-on-hang"
    process, result = watch(tmp_path, flags, WARM_PYTHON, STALLS, fault)
    assert (process.returncode, result.complete) == (1, False)
    (hang,) = [each for each in result.findings if each.id == "hang"]
    assert (hang.ranks, hang.severity) == ((1,), "error")
    assert said in hang.message
    assert process.stderr.count(said) == 1


def test_a_job_that_goes_on_after_a_pause_keeps_its_status(tmp_path):
    process, result = watch(tmp_path, "--ranks 2 --hang-after 3s", WARM_PYTHON, STALLS, "pause")
    assert (process.returncode, result.findings[0].severity) == (0, "warning")
    assert named(result.findings)[0] == ("hang", [1])
    assert "The job went on after" in result.findings[0].message
    assert process.stderr.index("Rank 1 is busy") < process.stderr.index("Watched job")


def test_a_job_that_dies_of_its_own_timeout_is_diagnosed(tmp_path):
    process, result = watch(tmp_path, "", *WARM_TORCHRUN, STALLS, "timeout")
    assert process.returncode == 1
    assert ("hang", [1]) in named(result.findings), process.stderr
    assert f"Rank 1 is busy at {line_of(STALLS, '# sleeps')}. {WAITS}" in process.stderr


@pytest.mark.parametrize(
    ("fault", "said"),
    [("size", "Rank 1 waits in allreduce of 1000 x float32"), ("finishes", "Rank 1 has finished")],
)
def test_a_mismatch_is_named_although_the_job_dies_at_once(fault, said, tmp_path):
    process, result = watch(tmp_path, "--ranks 2", PYTHON, STALLS, fault)
    assert process.returncode != 0
    assert ("mismatch", [1]) in named(result.findings), process.stderr
    assert said in process.stderr


def test_a_rank_that_exits_with_an_error_is_no_mismatch(tmp_path):
    process, result = watch(tmp_path, "--ranks 2", PYTHON, STALLS, "exits")
    assert (process.returncode != 0, result.job.stall) == (True, None)


def test_a_rank_that_raises_is_neither_a_hang_nor_a_mismatch(tmp_path):
    process, result = watch(tmp_path, "--ranks 2", PYTHON, STALLS, "raises")
    assert "ValueError: a bad batch" in process.stderr
    assert process.returncode == 1, process.stderr
    assert {each.id for each in result.findings} == {"incomplete-run", "inconclusive"}
