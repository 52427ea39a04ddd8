"""Shows the replays of a job as a table."""

from rich.text import Text

from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table
from gradwire.results.schema import Measurement, Result
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_seconds, times

# A replay that misses the job's own step by more than this should not be trusted.
MOST_ERROR = 0.1


def _samples_per_second(row: Measurement) -> float:
    assert row.seconds
    return row.ranks * (settings_of(row).accumulate or 1) / row.seconds.median


def render_replays(result: Result) -> list[Part]:
    """Returns the heading, a row for each replay, and the assumptions behind them."""
    rows = [row for row in result.measurements if row.seconds and row.prediction]
    if not rows or not (first := rows[0].prediction):
        return [Text("Replayed job\nThe result has no replay.")]
    error = first.replay_error or 0
    titles = ["change", "step", "exposed\ntransfer", "relative\nthroughput"]
    table = new_table([*titles, "error of the\nreplay as it was"], left=1)
    for row in rows:
        assert row.seconds
        assert row.prediction
        exposed = row.prediction.exposed_seconds or 0
        speed = _samples_per_second(row) / _samples_per_second(rows[0])
        cells = [
            format_seconds(row.seconds.median),
            format_seconds(exposed) if exposed > 5e-6 else "-",
        ]
        add_row(table, [settings_of(row).change, *cells, times(speed), f"{error:+.1%}"])
    heading = (
        f"Replayed job: {counted(rows[0].ranks, 'rank')} on {counted(rows[0].hosts, 'host')}\n"
        f"Its measured step is {format_seconds(first.measured_seconds or 0)}.\n"
    )
    notes = [*result.workload.get("notes", [])]
    if abs(error) > MOST_ERROR:
        notes.insert(0, "The replay does not reproduce this job, so do not rely on these answers.")
    return [Text(heading), table, Text(), *map(Text, notes)]


REPORT = ReportSpec(kind="replay", tables=render_replays)
