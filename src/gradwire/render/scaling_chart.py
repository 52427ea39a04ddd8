"""Charts scaling efficiency against the number of ranks, for measured and predicted steps."""

from collections.abc import Iterator

from gradwire.render.charts import Chart, ChartInput, Lines, Point, Series, series_label, time_point
from gradwire.results.schema import LIMIT
from gradwire.training.strategies.registry import strategy_of

_Y_TITLE = "speed per rank, against the fewest ranks without synchronisation"


def scaling_chart(subject: str, group: ChartInput) -> Iterator[Chart]:
    """Yields the chart, if any strategy has times for more than one number of ranks.

    A step is set against the one that was predicted or measured without synchronisation on the
    fewest ranks. If there is none, it is set against the same strategy on the fewest ranks.
    """
    points: dict[tuple[str, str], list[Point]] = {}
    baselines: dict[str, float] = {}
    for source, section in group:
        fitting = (
            row for row in section.timed if not row.prediction or row.prediction.fits is not False
        )
        rows = sorted(fitting, key=lambda row: row.ranks)
        none = next((row for row in rows if strategy_of(row).is_unsynchronised_baseline), None)
        for row in rows:
            label = series_label(source, row, "predicted" * row.predicted)
            predicted = row.prediction and row.prediction.alone_seconds
            baseline = baselines.setdefault(label, predicted or time_point(none or row).y)
            if row.benchmark == "train" and not strategy_of(row).one_process:
                point = time_point(row, row.ranks).as_rate(baseline)
                points.setdefault((label, row.backend), []).append(point)
    series = [Series(*key, line) for key, line in points.items() if len({p.x for p in line}) > 1]
    if series:
        ranks = sorted({point.x for each in series for point in each.points})
        series.append(Series("perfect", LIMIT, [Point(x, 1) for x in ranks]))
        yield Lines(f"{subject}: scaling", ("ranks", "count"), (_Y_TITLE, "share"), series)
