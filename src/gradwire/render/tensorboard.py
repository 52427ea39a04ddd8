"""Writes a result's samples as TensorBoard events, with a run per row and a step per sample."""

import io
import re
import secrets
import time
from importlib import import_module
from pathlib import Path

from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.settings import measures_bandwidth, settings_of
from gradwire.results.throughput import step_times
from gradwire.system.files import write_in_folder


def _run_folder(row: Measurement) -> Path:
    """Returns the folder of the row's run, relative to the log directory."""
    settings = settings_of(row)
    size = f"{row.bytes}B"
    if settings.num_features:
        size = f"{settings.batch_size}x{settings.num_features}x{settings.num_hidden}"
    elif settings.strategy:
        size = f"{row.ranks}-ranks"
    name = name_of(row) + (" profiled" if settings.profiled else "")
    return Path(row.benchmark, re.sub(r"[^\w.#+]+", "-", name).strip("-"), size)


def _events(row: Measurement) -> bytes:
    """Returns the content of the row's event file."""
    # TensorBoard's own writers would load TensorFlow wherever it is installed.
    event = import_module("tensorboard.compat.proto.event_pb2").Event
    file, now = io.BytesIO(), time.time()
    records = import_module("tensorboard.summary.writer.record_writer").RecordWriter(file)
    records.write(event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for step, seconds in enumerate(step_times(row)):
        scalars = {"seconds": seconds}
        if measures_bandwidth(row):
            scalars["rate"] = row.bytes / seconds / 1e6
        summary = {"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]}
        records.write(event(wall_time=now, step=step, summary=summary).SerializeToString())
    return file.getvalue()


def write_events(result: Result, logdir: Path) -> None:
    """Writes a new event file for each row that has samples, and keeps the files already there."""
    name = f"events.out.tfevents.{int(time.time())}.gradwire.{secrets.token_hex(4)}"
    for row in result.measurements:
        if row.status == "ok" and any(row.samples):
            write_in_folder(logdir / _run_folder(row) / name, _events(row))
