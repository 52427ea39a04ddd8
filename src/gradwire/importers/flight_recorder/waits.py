"""Works out from all ranks' dumps which rank waits for which, through all process groups.

A rank is taken to be in its oldest unfinished call. It waits for each other member of that group
that is not in the same call: one that never made it, that is still in an earlier one, or whose dump
is missing. The ranks at the root are those that are waited for, and that wait for nobody.
"""

from collections import Counter, defaultdict
from functools import cached_property

from gradwire.importers.flight_recorder.dumps import Call, Dump
from gradwire.tracing.trace import SAME_INPUT


def _signature(call: Call) -> tuple[str, str]:
    return call.op, call.what if call.op in SAME_INPUT else ""


class WaitGraph:
    """Holds the call that each rank is in, and the ranks that it waits for there."""

    def __init__(self, dumps: dict[int, Dump], members: dict[str, list[int]]) -> None:
        self.dumps, self.members = dumps, members
        self._last = {
            (rank, group): max((c.sequence for c in calls if c.peer is None), default=0)
            for rank, dump in dumps.items()
            for group, calls in dump.calls.items()
        }
        self._absent: dict[tuple[str, int], frozenset[int]] = {}
        self.current = {rank: call for rank in dumps if (call := self._oldest_unfinished(rank))}
        self.awaited = {rank: self._awaited_by(rank, call) for rank, call in self.current.items()}

    @cached_property
    def _lowest(self) -> dict[str, int]:
        """Returns for each group the number of the last call that all members have made."""
        return {
            group: min((self._last[r, group] for r in ranks if (r, group) in self._last), default=0)
            for group, ranks in self.members.items()
        }

    def _oldest_unfinished(self, rank: int) -> Call | None:
        dump = self.dumps[rank]
        # Gloo also retires a call that has timed out, which shows in that a member never made it.
        unfinished = (
            call
            for group, calls in dump.calls.items()
            for call in calls
            if not call.is_done or (dump.backend == "gloo" and call.sequence > self._lowest[group])
        )
        return min(unfinished, default=None)

    def has_passed(self, rank: int, call: Call) -> bool:
        """Returns whether a rank has completed another rank's collective."""
        if rank not in self.dumps:
            return False
        dump = self.dumps[rank]
        if call.group not in dump.calls:
            # A dump may hold only unfinished calls, and its counts do not name their groups.
            # One that has yet to make a group's first call has no count for that group at all.
            return call.sequence > 1 and dump.completed & {call.sequence - 1, call.sequence} == {
                call.sequence
            }
        same = [c for c in dump.calls[call.group] if c.sequence == call.sequence and c.peer is None]
        return self._last[rank, call.group] >= call.sequence and all(c.is_done for c in same)

    def _is_in(self, rank: int, call: Call) -> bool:
        own = self.current.get(rank)
        return bool(own and own.peer is None and own.key == call.key)

    def _awaited_by(self, rank: int, call: Call) -> frozenset[int]:
        members = self.members[call.group]
        if call.peer is not None:
            peer = members[call.peer] if call.peer < len(members) else rank
            other = self.current.get(peer)
            has_partner = (
                other
                and other.group == call.group
                and other.op != call.op
                and (other.peer is not None and members[other.peer : other.peer + 1] == [rank])
            )
            return frozenset(() if has_partner or peer == rank else [peer])
        key = call.key
        if key not in self._absent:
            self._absent[key] = frozenset(
                each
                for each in members
                if not (self._is_in(each, call) or self.has_passed(each, call))
            )
        return self._absent[key]

    @cached_property
    def _stuck(self) -> dict[int, Call]:
        """Returns by rank the unfinished collectives in which no other rank is awaited."""
        return {r: c for r, c in self.current.items() if not self.awaited[r] and c.peer is None}

    @cached_property
    def left_behind(self) -> set[int]:
        """Returns the ranks that wait for nobody, in a collective that another has completed."""
        calls = {call.key: call for call in self._stuck.values()}
        passed = {
            key
            for key, call in calls.items()
            if any(
                self.has_passed(other, call) and not self._is_in(other, call)
                for other in self.members[call.group]
            )
        }
        return {rank for rank, call in self._stuck.items() if call.key in passed}

    @cached_property
    def not_started(self) -> set[int]:
        """Returns the ranks whose GPU has not begun a collective that all have queued."""
        begun = {call.key for call in self._stuck.values() if call.has_started}
        return {
            rank for rank, call in self._stuck.items() if not call.has_started and call.key in begun
        }

    @cached_property
    def roots(self) -> list[int]:
        """Returns the ranks that hold the job up, and are in no call that waits for another."""
        awaited = frozenset().union(*{*self.awaited.values()})
        return sorted((awaited - self.current.keys()) | self.left_behind | self.not_started)

    @cached_property
    def deadlocked(self) -> list[int]:
        """Returns the ranks that wait for each other in a circle."""
        ranks = {rank for rank, others in self.awaited.items() if others}
        while True:
            sets = {self.awaited[rank] for rank in ranks}
            leads_on = {each for each in sets if not each.isdisjoint(ranks)}
            kept = {r for r in ranks & frozenset().union(*sets) if self.awaited[r] in leads_on}
            if kept == ranks:
                return sorted(ranks)
            ranks = kept

    def disagreement(self) -> tuple[dict[int, Call], list[int]] | None:
        """Returns each rank's call where the ranks first differ, and those in the minority."""
        made: defaultdict[tuple[str, int], dict[int, Call]] = defaultdict(dict)
        for rank, dump in self.dumps.items():
            for calls in dump.calls.values():
                for call in calls:
                    if call.peer is None:
                        made[call.key].setdefault(rank, call)
        for (group, sequence), calls_made in sorted(
            made.items(), key=lambda each: min(each[1].values())
        ):
            votes = Counter(map(_signature, calls_made.values()))
            # Calls that NCCL has completed did no harm. Gloo retires those that fail too.
            matters = any(
                not call.is_done
                or (self.dumps[rank].backend == "gloo" and sequence == self._lowest[group])
                for rank, call in calls_made.items()
            )
            if len(votes) > 1 and matters:
                most = max(votes.values())
                odd = [rank for rank, call in calls_made.items() if votes[_signature(call)] < most]
                return calls_made, odd or [*calls_made]
        return None
