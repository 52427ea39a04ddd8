"""Works out which ranks a stalled job waits for, and whether they are busy or disagree.

Every rank numbers the collectives that it starts in each group. A rank whose number is higher than
another member's waits for that member. Ranks whose calls differ at the same number disagree.
"""

from collections.abc import Iterator
from itertools import takewhile

from gradwire.results.job import Stall
from gradwire.tracing.stalls import UNEVEN_FIX, stall_of
from gradwire.tracing.trace import SAME_INPUT
from gradwire.units import counted, format_seconds
from gradwire.watch.attempt import Attempt
from gradwire.watch.messages import Call, Report

_MOST_FRAMES = 12

# Each rank's recent calls in one group, by their number.
_Calls = dict[int, dict[int, Call]]


def _describe(call: Call) -> str:
    return f"{call.op}{f' of {call.what}' * bool(call.what)}{f' at {call.site}' * bool(call.site)}"


def _calls_by_group(attempt: Attempt) -> dict[str, _Calls]:
    """Returns the calls of each member that has reported, in each group that has been used."""
    groups: dict[str, _Calls] = {}
    reports = {rank: each for rank, each in attempt.latest.items() if each.status != "lost"}
    for rank, report in reports.items():
        for call in report.calls:
            if call.group not in groups:
                known = filter(reports.__contains__, attempt.members(call.group))
                groups[call.group] = {member: {} for member in known}
            groups[call.group].setdefault(rank, {})[call.sequence] = call
    return groups


def _signature(call: Call) -> tuple[str, str]:
    """Returns what has to be the same in all ranks' calls."""
    inputs_must_match = call.op in (*SAME_INPUT, "send", "recv")
    return call.op.replace("recv", "send"), call.what if inputs_must_match else ""


def _first_disagreement(calls: _Calls) -> dict[int, Call] | None:
    """Returns each rank's call at the first number at which they differ."""
    for number in sorted({number for own in calls.values() for number in own}):
        made = {rank: own[number] for rank, own in calls.items() if number in own}
        if len({*map(_signature, made.values())}) > 1:
            return made
    return None


def _odd_ones_out(made: dict[int, Call], calls: _Calls) -> list[int]:
    """Returns the ranks in the minority, or at a tie those whose call is new to them."""

    def support(rank: int) -> tuple[int, int]:
        agreeing = sum(_signature(each) == _signature(made[rank]) for each in made.values())
        return agreeing, sum(each[2:] == made[rank][2:] for each in calls[rank].values())

    most = max(map(support, made))
    usual = {_signature(made[rank]) for rank in made if support(rank) == most}
    return [rank for rank in made if _signature(made[rank]) not in usual] or [*made]


def _who_waits(attempt: Attempt, groups: dict[str, _Calls]) -> tuple[dict[int, Call], set[int]]:
    """Returns the call that each waiting rank is in, and the ranks that have yet to make one."""
    waiting, awaited = {}, set()
    for calls in groups.values():
        latest = {rank: max(own, default=0) for rank, own in calls.items()}
        lowest = min(latest.values())
        for rank, own in calls.items():
            call = own[min(n for n in own if n > lowest)] if latest[rank] > lowest else None
            # A send or a receive is often started long before its partner.
            if call and (call.op not in ("send", "recv") or attempt.latest[rank].blocked):
                waiting[rank] = call
                awaited |= {other for other in calls if latest[other] == lowest}
    return waiting, awaited


def _doing(report: Report | None, waits_in: Call | None) -> str:
    """Returns what a rank is doing, as the end of a sentence that starts with the rank."""
    if report is None:
        return "has not reported: it was not started, has not imported torch, or its host is lost"
    at = f" at {report.site}" * bool(report.site)
    if report.status == "lost":
        return "no longer reports: its host is lost, or cannot reach the job's store"
    if report.status == "stopped":
        where = f"; it was last seen{at}" if at else ""
        return f"is stopped, as by SIGSTOP or a debugger{where}"
    if waits_in:
        return f"waits in {_describe(waits_in)}"
    if report.process.stage == "joining":
        return f"waits in init_process_group{at}"
    if report.process.leaving and report.can_hang:
        return f"waits in destroy_process_group{at}"
    if report.is_done:
        verb = "finished" if report.process.stage == "finished" else "ended"
        return f"has {verb}, after {counted(report.step_count, 'step')}"
    if report.blocked:
        return f"waits for a collective that all ranks have started{at}"
    return f"is stuck in native code{at}" if report.status == "silent" else f"is busy{at}"


def _stack_lines(report: Report | None) -> list[str]:
    """Returns the innermost frames, and then only the user's own, with the innermost last."""
    stack = report.stack if report and (report.can_hang or not report.is_done) else []
    stack = [frame for frame in stack if not frame.file.startswith("<frozen importlib")]
    inner = [*takewhile(lambda frame: not frame.is_user, stack)][: _MOST_FRAMES // 2]
    kept = inner + [frame for frame in stack if frame.is_user]
    return [f"{each.file}:{each.line} in {each.function}" for each in kept[:_MOST_FRAMES]][::-1]


def _states(
    attempt: Attempt, waiting: dict[int, Call], at_fault: list[int]
) -> Iterator[tuple[int, str, list[str]]]:
    """Yields each rank, what it is doing and its stack, with those at fault first."""
    for rank in sorted(range(attempt.world_size), key=lambda rank: rank not in at_fault):
        report = attempt.latest.get(rank)
        stack = [] if rank in waiting and rank not in at_fault else _stack_lines(report)
        yield rank, _doing(report, waiting.get(rank)), stack


def diagnose(attempt: Attempt, seconds: float) -> Stall:
    """Returns the diagnosis of a job that has made no progress for `seconds`."""
    reports, groups = attempt.latest, _calls_by_group(attempt)
    stalled = f"The job has made no progress for {format_seconds(seconds)}."

    def stall(opening: str, fix: str, at_fault: list[int], is_mismatch: bool = False) -> Stall:
        return stall_of(opening, fix, at_fault, _states(attempt, waiting, at_fault), is_mismatch)

    for calls in groups.values():
        if waiting := _first_disagreement(calls) or {}:
            opening = "The ranks disagree on which collective to call."
            return stall(opening, UNEVEN_FIX, _odd_ones_out(waiting, calls), is_mismatch=True)
    waiting, awaited = _who_waits(attempt, groups)
    absent = [rank for rank in range(attempt.world_size) if rank not in reports]
    absent += [rank for rank, each in reports.items() if each.status == "lost"]
    if stopped := [rank for rank, each in reports.items() if each.status == "stopped"]:
        return stall(stalled, "Continue it with SIGCONT, and find out what stopped it.", stopped)
    if any(each.process.stage == "joining" for each in reports.values()):
        late = [rank for rank, each in reports.items() if each.process.stage == "loading"]
        fix = (
            "Check that as many ranks were started as WORLD_SIZE says, and that all can reach "
            "MASTER_ADDR and each other. `gradwire doctor` tests that."
        )
        return stall(f"The job has not finished starting. {stalled}", fix, late or absent)
    at_fault = sorted(awaited - waiting.keys())
    if at_fault and all(reports[rank].process.stage == "finished" for rank in at_fault):
        opening = "Some ranks have finished, while the others call a collective."
        fix = f"If they printed an error, that is the cause. {UNEVEN_FIX}"
        return stall(opening, fix, at_fault, is_mismatch=True)
    if waiting and not at_fault:
        opening = "The ranks wait for each other in different process groups."
        fix = "Make all ranks call their collectives in the same order."
        return stall(opening, fix, sorted(waiting), is_mismatch=True)
    fix = (
        "See where in the stacks the time goes. If it is meant to take so long, raise --hang-after."
    )
    return stall(stalled, fix, at_fault or absent)
