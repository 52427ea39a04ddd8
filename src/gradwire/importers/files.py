"""Tells what kind of file `import` was given, and passes it to the reader for that kind."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

import msgspec

from gradwire.errors import UsageError
from gradwire.importers.flight_recorder.diagnosis import job_from_dumps
from gradwire.importers.flight_recorder.dumps import Dump, read_dump
from gradwire.importers.logs import MOST_LOG_BYTES, NoRowsError, parse_log, too_large_for_a_log
from gradwire.importers.nccl_info.reading import NcclLogReader, has_nccl_lines
from gradwire.importers.profiler.job import job_from_traces
from gradwire.importers.profiler.steps import RankTrace, read_rank_trace
from gradwire.importers.sources import DamagedFileError, Source, files_in, open_sources
from gradwire.results.schema import Result
from gradwire.units import counted, format_size, listed

_Kind = Literal["profiler trace", "flight-recorder dump", "log", "execution trace"]
# A file is known by the first of these keys that it has.
_TRACE_KEYS = "traceEvents|deviceProperties|distributedInfo"
_DUMP_KEYS = "pg_config|pg_status|comm_lib_version|nccl_comm_state|profiling_name|p2p_seq_id"
_KEY = re.compile(rf'"(?:(?P<trace>{_TRACE_KEYS})|{_DUMP_KEYS})"\s*:')
_KINDS_READ = "profiler traces, flight-recorder dumps or logs of NCCL"


def _kind_of(source: Source) -> _Kind:
    """Returns a file's kind, from its first bytes. Any file of no other kind counts as a log."""
    if re.match(rb"\x80[\2-\5]", source.head):
        # A folder may hold other pickles, such as checkpoints.
        is_dump = source.is_named or re.search(_DUMP_KEYS.encode(), source.head)
        return "flight-recorder dump" if is_dump else "log"
    # A file in a code fence is then refused by the reader of its own kind.
    text = source.head_text.lstrip().lstrip("`").removeprefix("json").lstrip()
    if not text.startswith("{"):
        return "log"
    if key := _KEY.search(text):
        return "profiler trace" if key["trace"] else "flight-recorder dump"
    return (
        "execution trace" if re.search(r'"schema"\s*:.*"nodes"\s*:', text[:2000], re.S) else "log"
    )


@dataclass
class _Found:
    """Holds what is kept of the files that have been read."""

    ranks: int | None
    hosts: int | None
    traces: list[RankTrace] = field(default_factory=list)
    dumps: list[Dump] = field(default_factory=list)
    nccl: NcclLogReader = field(default_factory=NcclLogReader)
    # The benchmarks' tables, by the name of their log.
    tables: dict[str, Result] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    # For each damaged file that was left out, what is wrong with it.
    damaged: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_file(self, path: Path | None, is_named: bool) -> None:
        """Reads a file or an archive.

        A damaged one is left out, unless the user named it or it is seen to hold a trace, a dump or
        NCCL's lines. Without those, the diagnosis could blame the wrong rank.
        """
        is_needed = is_named
        try:
            for source in open_sources(path, is_named):
                kind = _kind_of(source)
                is_needed |= kind in ("profiler trace", "flight-recorder dump")
                is_needed = is_needed or has_nccl_lines(source.head_text)
                self._add(source, kind)
        except DamagedFileError as error:
            if is_needed:
                raise
            self.damaged.append(str(error))

    def _add(self, source: Source, kind: _Kind) -> None:
        if kind == "profiler trace":
            self.traces.append(read_rank_trace(source))
        elif kind == "flight-recorder dump":
            self.dumps.append(read_dump(source))
        elif kind == "execution trace" and source.is_named:
            raise UsageError(
                f"{source.name} is an execution trace, which has no times; give the trace that "
                "torch.profiler's export_chrome_trace() writes"
            )
        elif source.is_named or (kind == "log" and "\0" not in source.head_text.lstrip("\0")):
            self._add_log(source)
        else:
            self.skipped.append(source.name)

    def _add_log(self, source: Source) -> None:
        """Reads NCCL's lines from a log of any size, and a benchmark's table from a small one."""
        data = source.stream.read(MOST_LOG_BYTES + 1)
        chunks = source.text_chunks(already_read=data)
        first = next(chunks, "")
        is_of_nccl = has_nccl_lines(first)
        if not (is_of_nccl or source.is_named):
            self.skipped.append(source.name)
            return
        if len(data) > MOST_LOG_BYTES and not is_of_nccl:
            raise too_large_for_a_log(source.name)
        if is_of_nccl:
            self.nccl.add_file(_pieces(chain([first], chunks)))
        if len(data) > MOST_LOG_BYTES:
            size = format_size(MOST_LOG_BYTES)
            self.notes.append(f"{source.name} is over {size}, so only NCCL's own lines were read.")
            return
        try:
            self.tables[source.name] = parse_log(data, source.name, self.ranks, self.hosts)
        except UsageError as error:
            # A job's output need have no table, and may well begin with a line of JSON.
            has_no_table = isinstance(error, NoRowsError) or first.lstrip().startswith(("{", "["))
            if not (has_no_table and is_of_nccl and (self.nccl.has_lines or not source.is_named)):
                raise


def _pieces(chunks: Iterator[str], size: int = 2**21) -> Iterator[str]:
    return (chunk[at : at + size] for chunk in chunks for at in range(0, len(chunk), size))


def _log_result(found: _Found) -> Result:
    """Returns the result of one benchmark's log, or of any number of NCCL's."""
    with_rows = [name for name, result in found.tables.items() if result.measurements]
    if len(with_rows) > 1:
        raise UsageError(
            f"{with_rows[0]} and {with_rows[1]} both have a benchmark's table; import one log at a "
            "time"
        )
    names = with_rows or [*found.tables]
    result = found.tables[names[0]] if names else Result(complete=True, measurements=[])
    if log := found.nccl.as_log():
        result.environment["nccl"] = msgspec.to_builtins(log)
        result.environment["hosts"] = result.environment.get("hosts") or [h.name for h in log.hosts]
        if found.nccl.failure and result.complete:
            result.complete = False
            result.workload["failures"] = [
                f"The job ends in a failure. The log says: {found.nccl.failure}."
            ]
    return result


def import_files(
    paths: list[Path | None], ranks: int | None, hosts: int | None, has_link: bool
) -> Result:
    """Reads files, folders and archives into one result. None is standard input."""
    found = _Found(ranks, hosts)
    for path in dict.fromkeys(paths):
        is_folder = path is not None and os.path.isdir(path)  # noqa: PTH112
        for file in files_in(path) if path and is_folder else [path]:
            found.add_file(file, is_named=not is_folder)
    kinds = {"profiler traces": found.traces, "flight-recorder dumps": found.dumps}
    given = [name for name, files in kinds.items() if files]
    if len(given) > 1:
        raise UsageError(
            f"{found.traces[0].name} is a profiler trace, and {found.dumps[0].name} a "
            "flight-recorder dump; import one kind at a time"
        )
    has_logs = bool(found.tables or found.nccl.has_lines)
    if not (given or has_logs):
        if found.damaged:
            raise UsageError(found.damaged[0])
        places = listed([str(path or "standard input") for path in paths[:3]])
        raise UsageError(f"there are no {_KINDS_READ} in {places}; name a benchmark's log itself")
    if found.traces:
        result = job_from_traces(found.traces, ranks, hosts, has_link)
    else:
        result = job_from_dumps(found.dumps, ranks) if found.dumps else _log_result(found)
    if given and has_logs:
        found.notes.append(f"Only the {given[0]} were used. Import the logs by themselves.")
    if found.skipped:
        found.notes.append(
            f"Left out {counted(len(found.skipped), 'file')} of another kind, such as "
            f"{Path(found.skipped[0]).name}."
        )
    if found.damaged:
        files = counted(len(found.damaged), "damaged file")
        found.notes.append(f"Left out {files} of unknown kind. {found.damaged[0]}.")
    result.workload["notes"] = [*result.workload.get("notes", []), *found.notes]
    return result
