"""Decodes a trace's events a few megabytes at a time, so that its size does not matter."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from gradwire.errors import UsageError
from gradwire.importers.sources import Source
from gradwire.results.numbers import Count
from gradwire.units import format_size, printable

# No event is this long, and nor is all that stands before or after the events.
_LONGEST_PIECE = 64 * 2**20
_MOST_CUTS_TRIED = 8
_EVENTS_BEGIN = re.compile(r'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(r"\}\s*+,\s*+(?=\{)")
# Some versions of the profiler write values that JSON does not have, or none at all.
_NOT_JSON = re.compile(r'(?<=":) *+(?:-?inf|-?nan|NaN|-?Infinity|N/A|)(?=\s*+[,}])')
_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f]")
_NONE = msgspec.Raw(b"null")

T = TypeVar("T")


class Args(msgspec.Struct, gc=False):
    """Holds an event's arguments. Those that few events need are decoded later."""

    correlation: int | None = None
    dims: msgspec.Raw = msgspec.field(name="Input Dims", default=_NONE)
    types: msgspec.Raw = msgspec.field(name="Input type", default=_NONE)
    # NCCL's calls and kernels have these, from torch 2.2 on.
    collective: Any = msgspec.field(name="Collective name", default=None)
    elements: Any = msgspec.field(name="In msg nelems", default=None)
    dtype: Any = None
    group_size: Any = msgspec.field(name="Group size", default=None)
    group: Any = msgspec.field(name="Process Group Name", default=None)
    group_description: Any = msgspec.field(name="Process Group Description", default=None)


class Event(msgspec.Struct, gc=False):
    """Holds one event of Chrome's trace format. Its times are microseconds."""

    cat: str | None = ""
    name: str | None = ""
    tid: int | str | None = 0
    ts: float | None = None
    dur: float | None = None
    args: Args | None = None


class DistributedInfo(msgspec.Struct):
    """Holds what the profiler wrote about the process group. Any of it may be absent."""

    backend: str = ""
    rank: Count | None = None
    world_size: Count | None = None
    pg_config: list[dict[str, Any]] = []


class Header(msgspec.Struct, rename={"events": "traceEvents", "distributed": "distributedInfo"}):
    """Holds all of a trace but its events, and the last few of those."""

    events: list[Event]
    distributed: DistributedInfo | None = None
    host_name: str = ""


_decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_header = msgspec.json.Decoder(Header, strict=False).decode


def _decoded(decode: Callable[[str], T], text: str) -> T:
    """Decodes JSON. If that fails, it tries again without the profiler's invalid values."""
    try:
        return decode(text)
    except msgspec.DecodeError:
        return decode(_NOT_JSON.sub("null", _CONTROL.sub("", text)))


def _whole_events(text: str) -> tuple[list[Event], str]:
    """Returns the events that `text` begins with, and the rest of it.

    What looks like the gap between two events may be inside one, and then decoding fails.
    """
    gaps = [*_BETWEEN_EVENTS.finditer(text, max(len(text) - 2**13, 0))]
    for gap in (gaps or [*_BETWEEN_EVENTS.finditer(text)])[: -_MOST_CUTS_TRIED - 1 : -1]:
        try:
            return _decoded(_decode_events, f"[{text[: gap.start() + 1]}]"), text[gap.end() :]
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            continue
    return [], text


def _read(name: str, chunks: Iterator[str], take: Callable[[list[Event]], None]) -> Header:
    head, text, tried = "", "", 0
    for chunk in chunks:
        text += chunk
        if not head and (begin := _EVENTS_BEGIN.search(text)):
            head, text = text[: begin.end()], text[begin.end() :]
        # Damaged text is tried again only when it has doubled, which keeps a refusal quick.
        if head and len(text) > 2 * tried:
            events, text = _whole_events(text)
            tried = 0 if events else len(text)
            take(events)
        if len(text) > _LONGEST_PIECE:
            raise UsageError(
                f"{name} is damaged or is no profiler trace: it has {format_size(_LONGEST_PIECE)} "
                "with no event that can be read; export it again with export_chrome_trace()"
            )
    header = _decoded(_decode_header, head + text)
    take(header.events)
    return header


def read_trace_file(source: Source, take: Callable[[list[Event]], None]) -> Header:
    """Passes the file's events to `take` in batches, and returns the rest of the file."""
    try:
        return _read(source.name, source.text_chunks(), take)
    except msgspec.ValidationError as error:
        problem = f"is not a trace of torch.profiler: {printable(str(error)).partition(' - at')[0]}"
    except (msgspec.DecodeError, RecursionError):
        problem = "is truncated or damaged, as it is not valid JSON"
    raise UsageError(f"{source.name} {problem}; export it again with export_chrome_trace()")
