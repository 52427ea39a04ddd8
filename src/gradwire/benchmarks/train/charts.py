"""Charts the time of a training step, and its parts."""

from collections.abc import Iterator

from gradwire.render.charts import Bars, Chart, ChartInput, Series, series_label, time_point
from gradwire.render.scaling_chart import scaling_chart
from gradwire.results.ranking import mean_parts
from gradwire.results.sections import is_search_trial


def step_charts(subject: str, group: ChartInput) -> Iterator[Chart]:
    """Yields a bar chart of the step times on the most ranks, and one of their breakdown."""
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
    if with_parts := [(bar, row) for bar, (_, row) in zip(bars, rows, strict=True) if row.parts]:
        parts = [[*mean_parts(row).values()] for _, row in with_parts]
        title = f"{subject}: where a step's time goes, averaged over ranks"
        yield Bars(title, [bar for bar, _ in with_parts], parts)


def training_charts(subject: str, group: ChartInput) -> Iterator[Chart]:
    """Yields the charts of a step, and then that of its scaling."""
    yield from step_charts(subject, group)
    yield from scaling_chart(subject, group)
