"""Shows the doctor's result as tables."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.benchmarks.doctor.findings import faults, link_findings
from gradwire.render.charts import Chart, ChartInput, Matrix
from gradwire.render.ranks import render_ranks
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table, where
from gradwire.results.environment import environment_of
from gradwire.results.schema import Result
from gradwire.results.settings import settings_of
from gradwire.units import format_rate, format_seconds, spans_text

# Beyond this many pairs only the slowest are listed. The file has all.
_MOST_PAIRS = 28


def link_rates(result: Result) -> dict[tuple[str, str], float]:
    """Returns the bytes a second of each link, by sender and receiver."""
    return {
        (settings_of(row).from_host, settings_of(row).to_host): row.bytes / row.seconds.median
        for row in result.measurements
        if row.seconds and row.benchmark == "bandwidth"
    }


def _links(result: Result) -> Iterator[Part]:
    """Yields the table of the links, or of the slowest ones if there are many."""
    rates = link_rates(result)
    latencies = {
        frozenset((settings_of(row).from_host, settings_of(row).to_host)): format_seconds(
            row.seconds.median
        )
        for row in result.measurements
        if row.seconds and row.benchmark == "latency"
    }
    # Pairs are ordered by their slower direction.
    pairs = [*dict.fromkeys(tuple(sorted(pair)) for pair in sorted(rates, key=rates.__getitem__))]
    table = new_table(["host A", "host B", "latency", "A to B", "B to A"], left=2)
    for a, b in sorted(pairs[:_MOST_PAIRS]):
        ways = [format_rate(rates[way]) if way in rates else "" for way in ((a, b), (b, a))]
        add_row(table, [a, b, latencies.get(frozenset((a, b)), ""), *ways])
    if pairs:
        yield from (table, Text())
    if len(pairs) > _MOST_PAIRS:
        yield Text(f"These are the slowest {_MOST_PAIRS} of {len(pairs)} pairs.")


def render_links(result: Result) -> list[Part]:
    """Returns the table of the links, as a report shows it."""
    return [Text("Links between hosts\n"), *_links(result)]


def render_doctor(result: Result) -> list[Part]:
    """Returns what the command prints: the ranks, the links, and the faults."""
    machine = environment_of(result)
    parts = [Text(where(result) + "\n"), *render_ranks(result), *_links(result)]
    hosts = [
        spans_text([facts.rank for facts in machine.ranks if facts.host == host])
        for host in range(len(machine.hosts))
    ]
    parts.append(Text(f"Ranks that share memory, host by host: {' | '.join(hosts)}."))
    if problem := machine.ranks[0].engine_problem:
        parts.append(Text(f"The gradwire backend cannot run: {problem}."))
    if len(hosts) == 1:
        parts.append(Text("There is one host, so no link was tested."))
    elif not result.complete and any(row.seconds for row in result.measurements):
        parts.append(Text("The run did not finish; these are the rounds that it completed."))
    elif not result.complete:
        parts.append(Text("Links are timed only once every host can be reached."))
    elif len(hosts) == 2 and not machine.link_bytes_per_second:
        parts.append(Text("To check the only link, give the rate that you expect with --link."))
    found = [f"FAULT: {fault}" for fault in faults(result)] or ["No fault found."] * result.complete
    return parts + [Text(line, style="bold") for line in found]


def _link_charts(title: str, group: ChartInput) -> Iterator[Chart]:
    for source, section in group:
        if rates := link_rates(section.result):
            yield Matrix(", ".join(filter(None, [title, source])), rates)


REPORT = ReportSpec(
    kind="links",
    tables=render_links,
    charts=_link_charts,
    chart_title="Host to host",
    findings=link_findings,
)
