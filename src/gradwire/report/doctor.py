"""The doctor's result as tables."""

from collections.abc import Iterator
from itertools import groupby

from rich.table import Table
from rich.text import Text

from gradwire.analysis.health import Facts, faults
from gradwire.report.tables import new_table, where
from gradwire.results.schema import Result
from gradwire.units import format_rate, format_seconds, spans_text

# Beyond this many pairs only the slowest are listed. The file has all.
_MOST_PAIRS = 28


def _about(facts: Facts, names: list[str]) -> list[str]:
    versions = facts["versions"]
    cells = [
        names[facts["host"]],
        f"{facts['interface']} {facts['address']}",
        spans_text(facts["affinity"]),
        str(facts["threads"]),
        f"{facts['cpu_quota']:g}" if facts["cpu_quota"] else "none",
        versions.get("python", ""),
        versions.get("torch", ""),
    ]
    return cells + ([facts["gpu"], facts.get("nccl_transport", "")] if facts["gpu"] else [])


def _ranks(result: Result) -> Table:
    names, ranks = result.environment["hosts"], result.environment["ranks"]
    titles = ["rank", "host", "interface", "cores", "threads", "quota", "python", "torch"]
    titles += ["GPU", "NCCL transport"] if ranks[0]["gpu"] else []
    table = new_table(titles, left=len(titles))
    for cells, alike in groupby(ranks, lambda facts: _about(facts, names)):
        table.add_row(*map(Text, [spans_text([facts["rank"] for facts in alike]), *cells]))
    return table


def _links(result: Result) -> Iterator[Text | Table]:
    times = {
        (row.benchmark, row.settings["from"], row.settings["to"]): (row.bytes, row.seconds.median)
        for row in result.measurements
        if row.seconds
    }
    rates = {key[1:]: size / time for key, (size, time) in times.items() if key[0] == "bandwidth"}
    pairs = [key[1:] for key in times if key[0] == "latency"]
    slowest = sorted(pairs, key=lambda pair: min(rates[pair], rates[pair[::-1]]))[:_MOST_PAIRS]
    table = new_table(["host A", "host B", "latency", "A to B", "B to A"], left=2)
    for a, b in sorted(slowest):
        latency = format_seconds(times["latency", a, b][1])
        table.add_row(
            *map(Text, [a, b, latency, format_rate(rates[a, b]), format_rate(rates[b, a])])
        )
    if pairs:
        yield from (table, Text())
    if len(pairs) > len(slowest):
        yield Text(f"These are the slowest {len(slowest)} of {len(pairs)} pairs.")


def render_doctor(result: Result) -> list[Text | Table]:
    environment = result.environment
    parts: list[Text | Table] = [Text(where(result) + "\n"), _ranks(result), Text()]
    parts += _links(result)
    hosts = [
        spans_text([facts["rank"] for facts in environment["ranks"] if facts["host"] == host])
        for host in range(len(environment["hosts"]))
    ]
    parts.append(Text(f"Ranks that share memory: {' | '.join(hosts)}."))
    if problem := environment["ranks"][0]["engine_problem"]:
        parts.append(Text(f"The gradwire backend cannot run: {problem}."))
    if len(hosts) == 1:
        parts.append(Text("There is one host, so no link was tested."))
    elif not result.complete:
        parts.append(Text("Links are timed only once every host can be reached."))
    elif len(hosts) == 2 and not environment.get("link_bytes_per_second"):
        parts.append(Text("One link has no other to be judged by; give its rate with --link."))
    found = [f"FAULT: {fault}" for fault in faults(result)] or ["No fault found."]
    return parts + [Text(line, style="bold") for line in found]
