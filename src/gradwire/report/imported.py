"""One run of an imported log as a table, with the verdict on its plateau."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.analysis.plateau import NORMAL, bus_rate, kind_of, plateau
from gradwire.analysis.sections import Section
from gradwire.report.tables import Part, add_row, new_table
from gradwire.results.schema import Measurement, Result
from gradwire.units import counted, format_gigabytes, format_seconds, format_size


def _cells(row: Measurement | None) -> list[str]:
    if not (row and row.seconds):
        return ["FAILED" if row else "", "", ""]
    rates = row.bytes / row.seconds.median, bus_rate(row)
    return [format_seconds(row.seconds.median), *map(format_gigabytes, rates)]


def _table(rows: list[Measurement]) -> Part:
    placements = [*dict.fromkeys(row.settings.get("placement", "") for row in rows)]
    lines: dict[tuple[str, int], dict[str, Measurement]] = {}
    for row in rows:
        lines.setdefault((kind_of(row), row.bytes), {})[row.settings.get("placement", "")] = row
    titles = [t for each in placements for t in (f"{each}\ntime", "algbw\nGB/s", "busbw\nGB/s")]
    table = new_table(["size", "type", *titles], left=2)
    for (kind, size), line in sorted(lines.items()):
        cells = [cell for each in placements for cell in _cells(line.get(each))]
        add_row(table, [format_size(size), kind, *cells])
    return table


def _verdict(section: Section) -> Iterator[str]:
    found, first = plateau(section), section.result.measurements[0]
    if first.settings.get("clock") == "cpu":
        yield "These are CPU times, which end once a call is queued; run without -C."
    if first.settings.get("guessed"):
        yield f"The log does not name its collective; its columns suggest {first.benchmark}."
    if found is None:
        return
    sizes = " to ".join(dict.fromkeys(map(format_size, (found.smallest, found.largest))))
    rate = f"{format_gigabytes(found.rate)} GB/s"
    if len({*map(kind_of, section.timed)}) > 1:
        sizes += f" of {kind_of(section.timed[0])}"
    if found.reached:
        said = f"The plateau is a busbw of {rate}, at {sizes}."
    else:
        said = f"The sweep ends before its plateau, at {rate} for {sizes}; add larger sizes."
    if found.allowed and (found.is_low or found.is_normal):
        word = "normal" if found.is_normal else f"low, as it is under {NORMAL:.0%}"
        said += (
            f" That is {word}: {found.rate / found.allowed:.0%} of the "
            f"{format_gigabytes(found.allowed)} GB/s that the link allows."
        )
    elif found.allowed and found.rate > found.allowed:
        said += " That is too much for this link; --link is a host's total, as in 8x400gbit."
    yield said
    if not section.result.environment.get("link_bytes_per_second"):
        yield from ["Give --link to learn whether that is normal."] * (first.hosts != 1)
    elif not found.allowed and not first.hosts:
        yield "The log does not say how many hosts ran; give --hosts to judge it by --link."
    elif not found.allowed and first.hosts == 1:
        yield "This run was on one host, so --link does not apply."
    elif not found.allowed:
        hint = "; paste the command line that names it" * bool(first.settings.get("guessed"))
        yield f"There is no verdict by --link for this collective{hint}."


def render_imported(result: Result) -> list[Part]:
    rows = result.measurements
    first, section = rows[0], Section("imported", result)
    run = f", run {first.settings['run']}" if "run" in first.settings else ""
    hosts = f" on {counted(first.hosts, 'host')}" if first.hosts else ""
    heading = (
        f"Imported {first.benchmark}, from {first.settings.get('tool', first.backend)}{run}\n"
        f"{counted(first.ranks, 'rank')}{hosts}; each time is the mean over ranks\n"
    )
    failures = [
        f"FAILED at {format_size(row.bytes)}: {row.reason}."
        for row in rows
        if row.status == "failed"
    ]
    notes = [*result.workload.get("notes", []), *dict.fromkeys(failures)]
    closing = Text("\n".join(_verdict(section)), style="bold")
    return [Text(heading), _table(rows), Text(), *map(Text, notes), closing]
