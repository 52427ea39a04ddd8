"""Turns a job's dumps into a result that names the ranks at the root of a hang."""

import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path

import msgspec

from gradwire.errors import UsageError
from gradwire.importers.flight_recorder.dumps import Call, Dump
from gradwire.importers.flight_recorder.waits import WaitGraph
from gradwire.results.job import Job, Stall
from gradwire.results.numbers import Count
from gradwire.results.schema import Result
from gradwire.tracing.stalls import UNEVEN_FIX, stall_of
from gradwire.units import counted, name_ranks

_MOST_RANKS, _MOST_FRAMES = 10**6, 12
_LOOK_AT_THE_RANKS = "Look at the log of each of those ranks, and at its stack with `py-spy dump`."
_LIBRARY = re.compile(r"-packages/|/lib/python|^<|^\?|\.(?:cpp|c|h)$|^$")


def _by_rank(dumps: list[Dump]) -> dict[int, Dump]:
    """Returns the dumps by rank. A dump does not hold its rank, but torch ends its name with it."""
    found: dict[int, Dump] = {}
    for dump in dumps:
        name = Path(dump.name).name
        named = r"(?i)rank[-_]?(\d+)"
        numbers = (
            re.findall(named, name) or re.findall(r"\d+", name) or re.findall(named, dump.name)
        )
        if not numbers or int(numbers[-1]) >= _MOST_RANKS:
            raise UsageError(
                f"{dump.name} does not show its rank; end its name with the rank, as in trace_3"
            )
        if other := found.get(rank := int(numbers[-1])):
            raise UsageError(
                f"{other.name} and {dump.name} are both named for rank {rank}; give one dump for "
                "each rank, and end its name with the rank"
            )
        found[rank] = dump
    return dict(sorted(found.items()))


def _members(dumps: dict[int, Dump], given: int | None) -> tuple[int, dict[str, list[int]], bool]:
    """Returns the job's ranks, those of each group, and whether the number of ranks is certain."""
    listed: dict[str, list[int]] = {}
    texts = {(name, text): dump for dump in dumps.values() for name, text in dump.members.items()}
    for (name, text), dump in texts.items():
        try:
            ranks = msgspec.json.decode(text, type=list[Count])
        except (msgspec.DecodeError, UnicodeError):
            ranks = [_MOST_RANKS]
        if max(ranks, default=0) >= _MOST_RANKS:
            raise UsageError(f"{dump.name} lists ranks that no job can have; dump it again")
        listed[name] = max(listed.get(name, []), ranks, key=len)
    size = 1 + max([*dumps, *(rank for ranks in listed.values() for rank in ranks)])
    if given and given < size:
        raise UsageError(f"the dumps show {counted(size, 'rank')} at least; correct --ranks")
    size = given or size
    # Gloo does not list a group's ranks, so those that have used it have to do.
    users: defaultdict[str, list[int]] = defaultdict(list)
    for rank, dump in dumps.items():
        for name in dump.calls:
            users[name].append(rank)
    members = {
        name: listed.get(name) or ([*range(size)] if name == "0" else ranks)
        for name, ranks in users.items()
    }
    return size, members, bool(given or listed.get("0"))


def _describe(call: Call, graph: WaitGraph, rank: int) -> str:
    """Returns a call in words, as in `allreduce of 10 x float at train.py:41 (number 7 of ...)`."""
    lines = [
        f" at {Path(file).name}:{line}" for file, line, _ in call.stack if not _LIBRARY.search(file)
    ]
    description = graph.dumps[rank].descriptions[call.group]
    group = "the default group" if call.group == "0" else f"group {call.group}"
    group += f", {description}" * (call.group != "0" and description not in ("", "undefined"))
    number = f"call {call.sequence} of " * (call.peer is None)
    return (
        f"{call.op}{f' of {call.what}' * bool(call.what)}{next(iter(lines), '')} ({number}{group})"
    )


def _stack_lines(call: Call | None) -> list[str]:
    """Returns a few of the innermost frames and then the user's own, with the innermost last."""
    frames = [frame for frame in (call.stack if call else ()) if frame[0].endswith(".py")]
    inner = [*takewhile(lambda frame: _LIBRARY.search(frame[0]), frames)]
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])]
    kept = (inner[: _MOST_FRAMES // 2] + own if own else inner)[:_MOST_FRAMES]
    return [f"{file}:{line} in {function}" for file, line, function in reversed(kept)]


def _state(graph: WaitGraph, rank: int, differing: dict[int, Call]) -> tuple[str, Call | None]:
    """Returns what a rank is doing, as the end of a sentence, and the call whose stack shows it."""
    if rank not in graph.dumps:
        return "has no dump: it has crashed, is frozen, or its file was not given", None
    if call := differing.get(rank):
        return f"calls {_describe(call, graph, rank)}", call
    if not (call := graph.current.get(rank)):
        calls = (each for own in graph.dumps[rank].calls.values() for each in own)
        if not (last := max(calls, default=None)):
            return "has stopped calling collectives", None
        return f"has stopped calling collectives, after {_describe(last, graph, rank)}", last
    described = _describe(call, graph, rank)
    if rank in graph.left_behind:
        where = "" if graph.dumps[rank].backend == "gloo" else ", so its GPU has stopped"
        return f"never finished {described}, although other ranks did{where}", call
    if rank in graph.not_started:
        return f"has queued {described}, but its GPU has not begun it", call
    awaited = graph.awaited[rank]
    return f"waits{f' for {name_ranks([*awaited])}' * bool(awaited)} in {described}", call


def _diagnose(graph: WaitGraph, size: int, size_is_known: bool) -> Stall | None:
    """Returns what holds the job up, or None if no rank has an unfinished call."""
    differing: dict[int, Call] = {}

    def stall(opening: str, fix: str, at_fault: list[int], is_mismatch: bool = False) -> Stall:
        # After the ranks at fault come those that wait for them directly.
        blamed = {*at_fault}
        others = sorted(
            graph.dumps.keys() - blamed,
            key=lambda r: (r not in differing, blamed.isdisjoint(graph.awaited.get(r, ())), r),
        )
        states = []
        for rank in [*at_fault, *others]:
            doing, call = _state(graph, rank, differing)
            states.append((rank, doing, _stack_lines(call)))
        return stall_of(opening, fix, at_fault, states, is_mismatch)

    if found := graph.disagreement():
        differing, odd = found
        return stall("The ranks disagree on which collective to call.", UNEVEN_FIX, odd, True)
    if not graph.current:
        return None
    roots = graph.roots
    # Where most dumps are missing, that says little about any one of those ranks.
    if 2 * len(graph.dumps) < size:
        roots = [rank for rank in roots if rank in graph.dumps] or roots
    if roots:
        fix = _LOOK_AT_THE_RANKS
        if (
            graph.left_behind | graph.not_started
            and "gloo" not in graph.dumps[min(graph.current)].backend
        ):
            fix = "Look for Xid errors in dmesg on those hosts, and for a kernel that never ends."
        return stall(f"The job waits for {name_ranks(roots)}.", fix, roots)
    if graph.deadlocked:
        opening = "The ranks wait for each other in different calls."
        fix = "Make all ranks call their collectives in the same order."
        return stall(opening, fix, graph.deadlocked, True)
    # Gloo's dumps cannot show that a rank belongs to a group which it has never used.
    in_subgroup = any(call.group != "0" for call in graph.current.values())
    if in_subgroup and (elsewhere := [rank for rank in range(size) if rank not in graph.current]):
        opening = (
            f"The job seems to wait for {name_ranks(elsewhere)}, as no other rank is outside a "
            "collective."
        )
        return stall(opening, _LOOK_AT_THE_RANKS, elsewhere)
    opening = "Every rank that has a dump has reached the call that the others wait in."
    fix = "Check the network with `gradwire doctor`, and the ranks' logs for errors."
    if not size_is_known:
        fix = (
            f"If the job has more than {counted(size, 'rank')}, the others are the cause; give "
            f"--ranks. {fix}"
        )
    return stall(opening, fix, [])


def job_from_dumps(dumps: list[Dump], world_size: int | None) -> Result:
    """Returns the result for these dumps. `world_size` is what the user gave."""
    ranks = _by_rank(dumps)
    size, members, size_is_known = _members(ranks, world_size)
    stall = _diagnose(WaitGraph(ranks, members), size, size_is_known)
    notes = []
    if missing := [rank for rank in range(size) if rank not in ranks]:
        notes.append(
            f"There is no dump of {name_ranks(missing)}. A rank that has crashed writes none."
        )
    calls = [call for dump in dumps for own in dump.calls.values() for call in own]
    if not calls:
        notes.append("The dumps hold no calls. Set TORCH_FR_BUFFER_SIZE=2000 for the job.")
    elif stall and not any(call.stack for call in calls):
        notes.append(
            "The last calls have no stacks. Those of a backward pass on a GPU never do. Others "
            "can, in pickled dumps and with TORCH_INCLUDE_STACK_TRACE=1."
        )
    job = Job(
        source="flight-recorder",
        world_size=size,
        stall=stall,
        backend=max(d.backend for d in dumps),
    )
    workload = {"notes": notes}
    return Result(complete=stall is None, workload=workload, measurements=[], job=job)
