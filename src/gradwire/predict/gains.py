"""Adds to a job's findings what their fixes would gain, by replaying its steps."""

from msgspec.structs import replace

from gradwire.predict.replay import Change, Replay, can_replay
from gradwire.predict.replay_changes import can_be_narrowed, reduces_gradients
from gradwire.predict.replay_report import MOST_ERROR
from gradwire.results.environment import Environment
from gradwire.results.job import Job
from gradwire.results.schema import Finding
from gradwire.units import times

_WITH_REPLAYS = ("straggler", "missing-no-sync", "exposed-communication")


def _fixes(finding: Finding, replay: Replay) -> dict[str, Change]:
    """Returns the changes that would carry out a finding's fix, by the words for each."""
    calls = [call for step in replay.steps for call in step.calls]
    batches = (
        replay.micro_batches
        if any(c.role != "fsdp" for c in filter(reduces_gradients, calls))
        else 0
    )
    if finding.id == "straggler":
        return {"with no straggler": Change(without=finding.ranks)}
    if finding.id == "missing-no-sync":
        return {"with one reduction": Change(accumulate=batches)} if batches else {}
    fixes = {"with twice the micro-batches": Change(accumulate=2 * batches)} if batches else {}
    # The lossy option that the fix names, or of several the quantised hook.
    wire = "int8" if "quantized_hook" in finding.fix else "bfloat16" * ("bf16" in finding.fix)
    if wire and any(can_be_narrowed(call, wire) for call in calls):
        fixes[f"with {wire} gradients, which is lossy"] = Change(wire_dtype=wire)
    return fixes


def with_gains(findings: list[Finding], job: Job, machine: Environment) -> list[Finding]:
    """Returns the findings. Where a replay reproduces the job, their fixes say what they gain."""
    if not any(each.id in _WITH_REPLAYS for each in findings) or not can_replay(job):
        return findings
    replay = Replay(job, machine)
    was = replay.step_seconds(Change())
    if abs(was / job.step_seconds - 1) > MOST_ERROR:
        return findings

    def with_gain(finding: Finding) -> Finding:
        gains = []
        for words, change in (
            _fixes(finding, replay) if finding.id in _WITH_REPLAYS else {}
        ).items():
            work = change.accumulate / replay.micro_batches if change.accumulate else 1
            gains.append(f"{times(work * was / replay.step_seconds(change))} as fast {words}")
        sentence = f" A replay of these steps trains {'; and '.join(gains)}." * bool(gains)
        return replace(finding, fix=finding.fix + sentence)

    return [*map(with_gain, findings)]
