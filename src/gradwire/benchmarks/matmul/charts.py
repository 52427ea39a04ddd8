"""Charts what fetching the weights adds to a multiplication, against the batch size."""

from collections.abc import Iterator

from gradwire.benchmarks.matmul.overhead import NEGLIGIBLE, by_shape, overheads
from gradwire.render.charts import Chart, ChartInput, Lines, Point, Series, series_label
from gradwire.results.comparison import compare
from gradwire.results.schema import LIMIT


def overhead_charts(subject: str, group: ChartInput) -> Iterator[Chart]:
    """Yields one chart for each shape of the weights, with a line for each backend."""
    by_weights: dict[tuple[int, int], list[Series]] = {}
    for source, section in group:
        for shape, batches in by_shape(section.timed).items():
            for each in overheads(batches).values():
                rows = [(one.batch, one.remote.measurement, one.local.measurement) for one in each]
                points = [
                    Point(batch, *compare(remote, local)[:3]) for batch, remote, local in rows
                ]
                series = Series(series_label(source, rows[0][1]), rows[0][1].backend, points)
                by_weights.setdefault(shape, []).append(series)
    for (features, hidden), found in by_weights.items():
        places = sorted({point.x for each in found for point in each.points})
        mark = Series(
            f"{NEGLIGIBLE:.0%} overhead", LIMIT, [Point(x, 1 + NEGLIGIBLE) for x in places]
        )
        title = f"{subject} of {features:,} x {hidden:,}: cost of fetching the weights"
        yield Lines(title, ("batch size", "count"), ("time vs local", "ratio"), [*found, mark])
