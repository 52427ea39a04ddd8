"""Tests the readers on what real ranks write, and the profiles that `watch` takes on a GPU."""

import gzip

from made_traces import imported, named
from made_up import command
from support import ROOT
from watching import WARM_TORCHRUN, line_of, run, watch

from gradwire import load_result

PROFILED = ROOT / "tests/jobs/profiled.py"
GRADIENT_BYTES = 4 * (64 * 64 + 64 + 64 + 1)


def assert_finds_the_slow_loader(result):
    job = result.job
    assert ("straggler", [1]) in named(result)
    assert job.ranks[1].breakdown["data"] >= 0.1
    assert job.ranks[0].breakdown["waiting"] >= 0.05
    calls = {each.role: each for each in job.collectives if each.op == "allreduce"}
    assert (calls["ddp"].bytes_per_step, calls["other"].bytes_per_step) == (GRADIENT_BYTES, 4)
    assert calls["ddp"].duration_seconds > 0
    return calls


def test_a_job_keeps_its_own_profiler_and_its_traces_are_imported(tmp_path):
    # It makes its profiler while that of `watch` is running.
    job = [*WARM_TORCHRUN, PROFILED, "--profile-from", 6]
    process, watched = watch(tmp_path, "", *job, GRADWIRE_WATCH_PROFILE="always")
    assert (process.returncode, watched.job.steps, watched.job.profiled) == (0, 16, False)
    result, _ = imported(tmp_path, tmp_path / "traces")
    # The traces of torch 2.11 do not name their host.
    trace = gzip.decompress(next((tmp_path / "traces").iterdir()).read_bytes())
    hosts = int(b'"host_name"' in trace)
    assert (result.job.source, result.job.steps, result.job.host_count) == ("profiler", 6, hosts)
    assert_finds_the_slow_loader(result)
    for file in ("job.json", ".result.json"):
        words = ["--from", tmp_path / file, "--without-straggler", "--out", tmp_path / "p.json"]
        assert command("predict", *words)[0] == 0
        was, on_time = (row.seconds.median for row in load_result(tmp_path / "p.json").measurements)
        assert was - on_time >= 0.05


def test_watch_profiles_a_few_steps_and_changes_nothing(tmp_path):
    process, result = watch(tmp_path, "", *WARM_TORCHRUN, PROFILED, GRADWIRE_WATCH_PROFILE="always")
    job = result.job
    assert (job.source, job.profiled, job.steps, job.measured_steps) == ("watch", True, 14, 5)
    calls = assert_finds_the_slow_loader(result)
    assert calls["ddp"].site == line_of(PROFILED, "reduces the gradients")
    assert calls["other"].site == line_of(PROFILED, "reduces the loss")
    plain = run(tmp_path, *WARM_TORCHRUN, PROFILED)
    assert sorted(process.stdout.splitlines()) == sorted(plain.stdout.splitlines()) != []
    assert "profiler" not in process.stderr.partition("Watched job")[0].lower()


def test_no_profile_is_used_if_one_rank_has_its_own(tmp_path):
    job = [*WARM_TORCHRUN, PROFILED, "--legacy-profiler-on-rank-1"]
    process, result = watch(tmp_path, "", *job, GRADWIRE_WATCH_PROFILE="always")
    assert (process.returncode, result.job.profiled) == (0, False)
    assert ("straggler", [1]) in named(result)


def test_the_dumps_of_a_hung_job_name_the_rank_and_the_line(tmp_path):
    run(tmp_path, *WARM_TORCHRUN, PROFILED, "--hang")
    for folder in ("json", "pickled"):
        result, out = imported(tmp_path, tmp_path / folder, status=1)
        assert named(result) == [("hang", [1])]
    assert f"waits for rank 1 in barrier at {line_of(PROFILED, 'waits in vain')}" in out
    result, out = imported(tmp_path, tmp_path / "json/trace_0", "--ranks", 2, status=1)
    assert (named(result), "Rank 1 has no dump" in out) == ([("hang", [1])], True)
