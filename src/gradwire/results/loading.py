"""Reads and validates a result file."""

import contextlib
import os
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
from msgspec.structs import replace

from gradwire.errors import UsageError
from gradwire.results.environment import WorkloadFacts, environment_of
from gradwire.results.job import Job
from gradwire.results.schema import FORMAT, WATCH, Interval, Measurement, Result
from gradwire.results.settings import Settings
from gradwire.system.files import LARGEST_JSON, read_versioned
from gradwire.units import printable

_MAX_DEPTH = 20


def _max_bytes(path: Path) -> int:
    """Returns the size up to which the file is read.

    A file that starts as Gradwire's results do may have any size, since the samples of many ranks
    can be very large, and whatever we wrote has to open.
    """
    with contextlib.suppress(OSError):
        if (size := path.stat().st_size) > LARGEST_JSON:
            with path.open("rb") as file:
                return size if file.read(10) == b'{"format":' else LARGEST_JSON
    return LARGEST_JSON


def load_result(path: str | os.PathLike[str]) -> Result:
    """Reads a file written with `--out`. The attributes are the file's fields."""
    fix = "give a file that gradwire wrote with --out"
    content = read_versioned(Path(path), FORMAT, "result", fix, _max_bytes(Path(path)))
    try:
        result = msgspec.convert(content, Result)
        # The untyped parts are checked too, so that no report meets a field of the wrong type.
        environment_of(result)
        msgspec.convert(result.workload, WorkloadFacts)
        msgspec.convert([row.settings for row in result.measurements], list[Settings])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path} is not a valid result: {printable(str(error))}; {fix}") from None
    return result


def _escaped(value: Any, depth: int = 0) -> Any:
    """Returns JSON data with control characters escaped, and very deep nesting cut off."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict | list) and depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, dict):
        return {printable(key): _escaped(each, depth + 1) for key, each in value.items()}
    return [_escaped(each, depth + 1) for each in value] if isinstance(value, list) else value


def _step_row(job: Job) -> Measurement:
    """Returns a watched job's step as a row, so that it is reported and compared like any other."""
    samples = [[[seconds] for seconds in job.timeline.step_seconds if 1e-15 <= seconds <= 1e15]]
    seconds = Interval(median(each for (each,) in samples[0])) if samples[0] else None
    return Measurement(
        benchmark=WATCH,
        backend="job",
        ranks=job.world_size,
        hosts=0,
        bytes=0,
        settings=Settings(model="one step", data="own").to_dict(),
        status="ok" if seconds else "skipped",
        reason=None if seconds else "too few steps",
        seconds=seconds,
        samples=samples if seconds else [],
    )


def for_display(result: Result) -> Result:
    """Returns the result as a report, a comparison or a prediction reads it.

    No name in it can move a terminal's cursor, or start a new line of a report. A setting that
    is null is left out, as it means the same as one that is absent.
    """
    rows = [replace(row) for row in result.measurements]
    for row in rows:
        for name in ("benchmark", "backend", "settings", "reason", "path", "ddp_options"):
            setattr(row, name, _escaped(getattr(row, name)))
        row.settings = {name: each for name, each in row.settings.items() if each is not None}
        if row.status != "ok":
            row.seconds = None
    # The steps that are kept for replays are many, and no text of theirs is shown.
    jobs = [job and replace(job, replay=[]) for job in (result.job, *result.earlier_attempts)]
    job, *earlier = msgspec.convert(_escaped(msgspec.to_builtins(jobs)), list[Job | None])
    if job and result.job:
        job.replay = result.job.replay
    return replace(
        result,
        environment=_escaped(result.environment),
        workload=_escaped(result.workload),
        measurements=[*rows, _step_row(job)] if job else rows,
        job=job,
        earlier_attempts=earlier,
    )


def load_for_display(path: Path) -> Result:
    return for_display(load_result(path))
