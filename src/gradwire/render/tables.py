"""Builds the tables, cells and headings that the reports of all benchmarks share."""

from collections.abc import Callable

from rich import box
from rich.table import Table
from rich.text import Text

from gradwire.results.environment import environment_of
from gradwire.results.ranking import Entry, Ranking, name_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.settings import settings_of
from gradwire.results.statistics import is_informative
from gradwire.results.throughput import mean_differs, mean_step
from gradwire.units import counted, figures, format_rate, format_seconds, format_size, time_unit

# What a report is made of, on a terminal, on a page or in Markdown.
Part = Text | Table


def new_table(titles: list[str], left: int) -> Table:
    """Returns an empty table. The first `left` columns are for text, and the rest for numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, title in enumerate(titles):
        table.add_column(title, justify="left" if index < left else "right", no_wrap=True)
    return table


def add_row(table: Table, cells: list[str]) -> None:
    """Adds the cells as plain text, since Rich would read a name such as [red] as markup."""
    table.add_row(*map(Text, cells))


def case_name(row: Measurement) -> str:
    """Returns what tells a row from the others of its benchmark and backend, such as its size."""
    settings, size = settings_of(row), format_size(row.bytes)
    if settings.from_host:
        return f"{settings.from_host} to {settings.to_host}"
    words = [(settings.model or size), settings.placement, settings.stage]
    if not (settings.num_features or settings.strategy):
        words += [settings.dtype, settings.op]
    if settings.num_features:
        words.append(f"batch {settings.batch_size}")
    if settings.strategy or row.statistic == "mean_rank":
        words.append(counted(row.ranks, "rank"))
    if settings.run:
        words.append(f"run {settings.run}")
    return ", ".join(filter(None, words))


def full_name(row: Measurement) -> str:
    """Returns a phrase that names the row's benchmark, case and backend."""
    name = f"strategy {name_of(row)}" if settings_of(row).strategy else name_of(row)
    return f"{row.benchmark} of {case_name(row)} with {name}"


def interval(entry: Entry) -> str:
    """Formats the entry's 95% interval in the unit of its median, or returns "unknown"."""
    seconds = entry.seconds
    if seconds.low is None or seconds.high is None or not is_informative(seconds):
        return "unknown"
    _, scale = time_unit(seconds.median)
    return f"{figures(seconds.low / scale)}-{figures(seconds.high / scale)}"


def step_columns(rows: list[Measurement]) -> dict[str, Callable[[Entry], str]]:
    """Returns the columns of a step's time, with the mean if any differs from its median."""
    with_mean = any(mean_differs(row) for row in rows)
    columns: dict[str, Callable[[Entry], str]] = {
        "median\nstep" if with_mean else "step": lambda entry: format_seconds(entry.seconds.median),
        "95%\ninterval": interval,
    }
    if with_mean:
        columns["mean\nstep"] = lambda entry: format_seconds(mean_step(entry.measurement))
    return columns


def percent(share: float | None) -> str:
    """Formats a share as a percentage, and None as an empty cell."""
    return "" if share is None else "<1%" if share < 0.01 else f"{share:.0%}"


def of_limit(entry: Entry, ranking: Ranking) -> str:
    """Formats the entry's speed as a share of the hardware limit, with "!" if clearly above it."""
    return percent(ranking.share_of_limit(entry)) + ("!" if ranking.beats_limit(entry) else "")


def style_of(entry: Entry, ranking: Ranking) -> str:
    """Returns Rich's style for the entry's row: bold for a clear winner, and dim for the limit."""
    won = len(ranking.leaders) == 1 and entry is ranking.leaders[0]
    return "bold" if won else "dim" if entry is ranking.limit else ""


def where(result: Result) -> str:
    """Returns one line that says how many ranks ran, and on what hardware."""
    machine = environment_of(result)
    ranks, hosts = machine.ranks, counted(len(machine.hosts), "host")
    if not ranks:
        count, places = max(((row.ranks, row.hosts) for row in result.measurements), default=(0, 0))
        return counted(count, "rank") + f" on {counted(places, 'host')}" * bool(places)
    used = {core for facts in ranks for core in facts.affinity}
    cores = f"{counted(len(used), 'core')} of {machine.processor}"
    if machine.cpu_quota:
        cores += f", with a CPU quota of {machine.cpu_quota:g}"
    if machine.emulated:
        rates = [*dict.fromkeys(map(format_rate, sorted(machine.emulated.link_bytes_per_second)))]
        links = f"links of {rates[0]} to {rates[-1]}" if len(rates) > 1 else "".join(rates)
        hosts = counted(len(machine.hosts), "emulated host")
        place = f"{hosts} ({links or 'no rate limit'}), all on {cores}"
    elif len(machine.hosts) > 1:
        place = f"{hosts}, over {', '.join(dict.fromkeys(facts.interface for facts in ranks))}"
    else:
        place = ranks[0].gpu or (cores if machine.launcher != "ray" else hosts)
    launcher = "" if machine.launcher == "local" else f", under {machine.launcher}"
    return f"{counted(len(ranks), 'rank')} on {place}{launcher}"
