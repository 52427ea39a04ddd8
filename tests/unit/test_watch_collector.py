"""Tests which processes `watch` takes for ranks, and where a new attempt begins."""

from gradwire.watch.collector import Collector
from gradwire.watch.messages import Process, Report


def report(name, rank, stage="running", size=2, **more):
    more.setdefault("backend", "gloo" if stage == "running" else "")
    return Report(
        process=Process(id=name, pid=1, host="a", rank=rank, world_size=size, stage=stage, **more)
    )


def ranks_after(*reports):
    """Returns the processes of the last attempt, and the number of earlier attempts."""
    collector = Collector({})
    for each in reports:
        collector.add(each)
    names = [each.process.id for _, each in sorted(collector.attempt.latest.items())]
    return names, len(collector.result(complete=True).earlier_attempts)


def test_a_launcher_that_slurm_started_is_no_rank_before_or_after_a_restart():
    agent = report("agent", 0, "loading", size=4)
    first = [report("a0", 0), report("a1", 1)]
    second = [report("b0", 0, "loading", restarts="1"), report("b1", 1, restarts="1")]
    assert ranks_after(agent, *first, agent) == (["a0", "a1"], 0)
    later = [agent, first[1], report("b0", 0, restarts="1")]
    assert ranks_after(agent, *first, *second, *later) == (["b0", "b1"], 1)


def test_a_ranks_child_that_trains_does_not_take_its_place():
    child = report("child", 0, backend="")
    finished = report("a0", 0, "finished", backend="gloo")
    assert ranks_after(report("a0", 0), report("a1", 1), child, finished, child) == (
        ["a0", "a1"],
        0,
    )


def test_a_second_job_without_a_process_group_is_a_new_attempt():
    first, second = report("a", 0, "finished", size=1), report("b", 0, size=1, backend="")
    assert ranks_after(first, second) == (["b"], 1)
