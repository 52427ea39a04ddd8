"""Charts scaling efficiency against the number of ranks, for measured and predicted steps."""

from collections.abc import Iterator

from gradwire.render.charts import (
    Chart,
    ChartInput,
    Lines,
    Point,
    Series,
    rate_point,
    series_label,
    time_point,
)
from gradwire.results.schema import LIMIT, Measurement
from gradwire.training.strategies.registry import strategy_of


def scaling_chart(subject: str, group: ChartInput) -> Iterator[Chart]:
    found: dict[tuple[str, str], list[Measurement]] = {}
    alone: dict[str, float] = {}
    for source, section in group:
        rows = sorted(section.timed, key=lambda row: row.ranks)
        none = next((row for row in rows if strategy_of(row).is_unsynchronised_baseline), None)
        for row in rows:
            label = series_label(source, row, "predicted" * row.predicted)
            told = row.prediction and row.prediction.alone_seconds
            alone.setdefault(label, told or time_point(none or row).y)
            if row.benchmark == "train" and not strategy_of(row).one_process:
                found.setdefault((label, row.backend), []).append(row)
    series = []
    for key, rows in found.items():
        base = alone[key[0]]
        if len({row.ranks for row in rows}) > 1:
            series.append(
                Series(*key, [rate_point(base, time_point(row, row.ranks)) for row in rows])
            )
    if series:
        places = sorted({point.x for each in series for point in each.points})
        series.append(Series("perfect", LIMIT, [Point(x, 1) for x in places]))
        yield Lines(
            f"{subject}: scaling",
            ("ranks", "count"),
            ("of the speed of the fewest ranks, unsynchronised", "share"),
            series,
        )
