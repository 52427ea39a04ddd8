"""Reads one rank's dump, pickled or JSON, and keeps what says where the rank is."""

import io
import json
import math
import pickle
import re
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec
import psutil

from gradwire.errors import UsageError
from gradwire.importers.sources import Source
from gradwire.importers.torch_names import operation_in
from gradwire.units import format_size, printable

# A dump of 2,000 calls with their stacks, which is torch's default, takes a few megabytes.
_MOST_BYTES = 256 * 2**20
# Ranks that disagree do so among their latest calls, so only this many are kept of each group.
_MOST_CALLS, _MOST_FRAMES = 64, 200
_FIX = "give the files that TORCH_FR_DUMP_TEMP_FILE names, or what _dump_fr_trace() returns"

_Name = Annotated[str, msgspec.Meta(max_length=10_000)]


class _Entry(msgspec.Struct):
    """Holds one call. A pickle can repeat a huge list cheaply, so lists are not checked here."""

    profiling_name: _Name
    process_group: tuple[_Name, _Name]
    collective_seq_id: int | None = None
    # Before torch 2.4, sends and collectives shared one count.
    seq_id: int = 0
    pg_id: int = -1
    state: str = ""
    retired: bool = False
    input_sizes: Any = None
    input_dtypes: Any = None
    frames: Any = None


class _Group(msgspec.Struct):
    """Holds a group's ranks, written as a JSON list."""

    ranks: str = "[]"


class _Status(msgspec.Struct):
    """Holds how far a rank has got in one group."""

    last_completed_collective: int = -1


class _File(msgspec.Struct):
    """Holds a whole dump. `pg_status` is by a number that differs between ranks."""

    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}
    pg_status: dict[str, _Status] = {}


class _Frame(msgspec.Struct):
    """Holds one frame of a call's stack."""

    filename: _Name = ""
    line: int = 0
    name: _Name = ""


class Call(NamedTuple):
    """Holds one call of a rank. `what` is its input, as in `10 x Float`."""

    # Its place among all of the rank's calls.
    order: int
    group: str
    sequence: int
    op: str
    what: str
    # The other end of a send or a receive, as a rank of the group.
    peer: int | None
    is_done: bool
    has_started: bool
    # Innermost first. Only the oldest unfinished calls and the latest ones have it.
    stack: tuple[tuple[str, int, str], ...]

    @property
    def key(self) -> tuple[str, int]:
        """Returns what identifies a collective on all ranks: its group and sequence number."""
        return self.group, self.sequence


@dataclass
class Dump:
    """Holds the latest calls of one rank, by group."""

    name: str
    backend: str
    calls: dict[str, list[Call]]
    descriptions: dict[str, str]
    # Each group's ranks as JSON. It is parsed only once for all ranks.
    members: dict[str, str]
    # The number of the last call that it completed in each of the other groups, which are unnamed.
    completed: set[int]


class _PlainUnpickler(pickle.Unpickler):
    """Loads lists, dictionaries, text and numbers. With no class or function, no code runs."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module[:80]}.{name[:80]}, which was not run")


@contextmanager
def _memory_capped(more_bytes: int) -> Iterator[None]:
    """Limits this process's growth, since a pickle of ten bytes can ask for gigabytes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + more_bytes
    if soft == resource.RLIM_INFINITY or cap < soft:
        with suppress(ValueError, OSError):  # macOS has no such limit
            resource.setrlimit(resource.RLIMIT_AS, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _load(source: Source) -> _File:
    data = source.stream.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UsageError(
            f"{source.name} is larger than {format_size(_MOST_BYTES)}, which is too much for a "
            f"flight-recorder dump; {_FIX}"
        )
    try:
        with _memory_capped(min(40 * len(data), 2**31) + 2**27):
            is_pickle = data.startswith(b"\x80")
            content = _PlainUnpickler(io.BytesIO(data)).load() if is_pickle else json.loads(data)
            return msgspec.convert(content, _File, strict=False)
    except Exception as error:  # a damaged pickle can raise anything
        reason = printable(str(error))[:300] or "it needs too much memory"
        raise UsageError(
            f"{source.name} is truncated, damaged or no flight-recorder dump: {reason}; {_FIX}"
        ) from None


def _describe_input(entry: _Entry) -> str:
    with suppress(msgspec.ValidationError, TypeError, KeyError, IndexError):
        shapes = msgspec.convert(
            [shape[:16] for shape in entry.input_sizes[:64]], list[list[int]], strict=False
        )
        dtype = f" x {entry.input_dtypes[0][:40].lower()}" if entry.input_dtypes else ""
        if shapes and all(0 <= length < 2**62 for shape in shapes for length in shape):
            return f"{sum(map(math.prod, shapes))}{dtype}"
    return ""


def _stack(entry: _Entry) -> tuple[tuple[str, int, str], ...]:
    with suppress(msgspec.ValidationError, TypeError, KeyError):
        frames = msgspec.convert(entry.frames[:_MOST_FRAMES], list[_Frame], strict=False)
        return tuple((each.filename, each.line, each.name) for each in frames)
    return ()


def _group_calls(name: str, entries: list[tuple[int, _Entry]]) -> list[Call]:
    """Returns a group's oldest unfinished calls, a few before them, and its last call."""
    done, batch_is_done, later_is_done = [], False, False
    for _, entry in reversed(entries):
        # Gloo marks a finished call only as retired. NCCL also retires one that has timed out.
        retired_means_done = later_is_done or not entry.profiling_name.startswith("nccl")
        is_done = entry.state == "completed" or (entry.retired and retired_means_done)
        later_is_done |= is_done
        # Only the entry that closes a batch of coalesced calls is ever marked as completed.
        batch_is_done |= is_done and entry.profiling_name.endswith("coalesced")
        done.append(is_done or batch_is_done)
    done.reverse()
    oldest = done.index(False) if False in done else len(done)
    kept = {
        *range(max(oldest - _MOST_CALLS, 0), min(oldest + _MOST_CALLS, len(done))),
        len(done) - 1,
    }
    calls: list[Call] = []
    for index in sorted(kept):
        order, entry = entries[index]
        ends = re.search(r"\d(?:->|<-)(\d{1,9})$", entry.profiling_name)
        number = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
        op = operation_in(entry.profiling_name) or "a batch of calls"
        if op == "a batch of calls" and calls and calls[-1].peer is not None:
            continue  # its sends and receives say more
        calls.append(
            Call(
                order=order,
                group=name,
                sequence=number,
                op=op,
                what=_describe_input(entry),
                peer=int(ends[1]) if ends else None,
                is_done=done[index],
                has_started=entry.state == "started",
                stack=_stack(entry)
                if oldest - 4 <= index <= oldest or index == len(done) - 1
                else (),
            )
        )
    return calls


def read_dump(source: Source) -> Dump:
    """Reads one dump. It runs no code from the file."""
    file = _load(source)
    by_group: defaultdict[str, list[tuple[int, _Entry]]] = defaultdict(list)
    for order, entry in enumerate(file.entries):
        # Gloo files the default group under both names.
        by_group[entry.process_group[0] or "0"].append((order, entry))
    named = {str(entries[0][1].pg_id) for entries in by_group.values()}
    return Dump(
        name=source.name,
        backend=file.entries[-1].profiling_name.partition(":")[0] if file.entries else "",
        calls={name: _group_calls(name, entries) for name, entries in by_group.items()},
        descriptions={name: entries[0][1].process_group[1] for name, entries in by_group.items()},
        members={name: sys.intern(group.ranks) for name, group in file.pg_config.items()},
        completed={
            each.last_completed_collective
            for key, each in file.pg_status.items()
            if key not in named
        },
    )
