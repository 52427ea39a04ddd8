"""Charts the time of a training step, and its parts."""

from collections.abc import Iterator

from gradwire.render.charts import Bars, Chart, ChartInput, Series, series_label, time_point
from gradwire.render.scaling_chart import scaling_chart
from gradwire.results.ranking import mean_parts
from gradwire.results.sections import is_search_trial


def step_charts(subject: str, group: ChartInput) -> Iterator[Chart]:
    rows = [
        (source, row)
        for source, section in group
        for row in sorted(section.timed, key=lambda row: time_point(row).y)
        if row.ranks == max(each.ranks for each in section.timed) and not is_search_trial(row)
    ]
    bars = [
        Series(series_label(source, row), row.backend, [time_point(row)]) for source, row in rows
    ]
    if bars:
        yield Bars(f"{subject}: time for a step", bars)
    if taken_apart := [(bar, row) for bar, (_, row) in zip(bars, rows, strict=True) if row.parts]:
        parts = [[*mean_parts(row).values()] for _, row in taken_apart]
        title = f"{subject}: a step's parts, as the mean over ranks"
        yield Bars(title, [bar for bar, _ in taken_apart], parts)


def training_charts(subject: str, group: ChartInput) -> Iterator[Chart]:
    """Yields the charts of a step, and then that of its scaling."""
    yield from step_charts(subject, group)
    yield from scaling_chart(subject, group)
