"""One run of an imported log as a table, with the verdict on its plateau."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.importers.findings import log_findings
from gradwire.importers.line_rate import IMPOSSIBLE, NORMAL, Verdict, doubt_about, judge
from gradwire.importers.plateau import VECTOR_BYTES, Plateau, bus_rate, kind_of, plateau
from gradwire.render.spec import ReportSpec
from gradwire.render.sweep_charts import sweep_charts
from gradwire.render.tables import Part, add_row, new_table
from gradwire.results.environment import link_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_gigabytes, format_seconds, format_size


def _cells(row: Measurement | None) -> list[str]:
    if not (row and row.seconds):
        return ["FAILED" if row else "", "", ""]
    rates = row.bytes / row.seconds.median, bus_rate(row)
    return [format_seconds(row.seconds.median), *map(format_gigabytes, rates)]


def _table(rows: list[Measurement]) -> Part:
    placements = [*dict.fromkeys(settings_of(row).placement for row in rows)]
    lines: dict[tuple[str, int], dict[str, Measurement]] = {}
    for row in rows:
        lines.setdefault((kind_of(row), row.bytes), {})[settings_of(row).placement] = row
    titles = [t for each in placements for t in (f"{each}\ntime", "algbw\nGB/s", "busbw\nGB/s")]
    table = new_table(["size", "type", *titles], left=2)
    for (kind, size), line in sorted(lines.items()):
        # Rounding would hide the few bytes by which a size is not aligned.
        label = f"{size:,} B" if size % VECTOR_BYTES else format_size(size)
        cells = [cell for each in placements for cell in _cells(line.get(each))]
        add_row(table, [label, kind, *cells])
    return table


def _rate(rate: float) -> str:
    return f"{format_gigabytes(rate)} GB/s"


def _shape(section: Section, found: Plateau) -> str:
    """Says where the bandwidth levels off, or that it does not."""
    sizes = " to ".join(dict.fromkeys(map(format_size, (found.smallest, found.largest))))
    if len({*map(kind_of, section.timed)}) > 1:
        sizes += f" of {kind_of(section.timed[0])}"
    if found.peak:
        return (
            f"The busbw falls from {_rate(found.peak.rate)} at {format_size(found.peak.size)} to "
            f"{_rate(found.rate)} at {sizes}, which is not a plateau."
        )
    if not found.reached:
        advice = "" if doubt_about(section) else "; add larger sizes"
        return f"The sweep ends before its plateau, at {_rate(found.rate)} for {sizes}{advice}."
    aligned = ", counting only aligned sizes" if found.unaligned else ""
    return f"The plateau is a busbw of {_rate(found.rate)}, at {sizes}{aligned}."


def _too_fast(row: Measurement, verdict: Verdict) -> str:
    said = (
        f"That is too much for this link, which allows {_rate(verdict.allowed)}, so there is no "
        "verdict. Check --link: it is a host's total, as in 8x400gbit."
    )
    if not row.hosts:
        said += " Or the ranks were on one host, in which case the network was not tested."
    elif row.backend != "mpi" or settings_of(row).device:
        said += (
            " Or the hosts may share one NVLink domain, in which case the network was not tested; "
            "run with NCCL_MNNVL_ENABLE=0 to test it."
        )
    return said


def _above_line_rate(row: Measurement, wire_rate: float, allowed: float) -> str:
    if wire_rate > IMPOSSIBLE * allowed:
        return "busbw can exceed the line rate where the switches do the sums (SHARP)."
    is_tree = row.hosts == 2 and row.benchmark == "allreduce"
    how = "a tree" if is_tree else "an algorithm that works inside each host first"
    return (
        f"On {'two' if row.hosts == 2 else row.hosts} hosts, {how} sends fewer bytes than busbw "
        f"assumes, so busbw can exceed the line rate. If that ran, the rate on the wire was "
        f"{_rate(wire_rate)}, {wire_rate / allowed:.0%} of the link. Do not expect this busbw "
        "from more hosts."
    )


def _against_link(row: Measurement, found: Plateau, verdict: Verdict) -> Iterator[str]:
    if verdict.word == "impossible":
        yield _too_fast(row, verdict)
        return
    word = "normal" if verdict.word == "normal" else f"low, as it is under {NORMAL:.0%}"
    if verdict.wire_rate:
        word += f" for {'two' if row.hosts == 2 else row.hosts} hosts"
    share = found.rate / verdict.allowed
    is_several_ports = share > IMPOSSIBLE and not verdict.wire_rate
    source = "one rank's ports allow, so it used more" if is_several_ports else "the link allows"
    yield f"That is {word}: {share:.0%} of the {_rate(verdict.allowed)} that {source}."
    if verdict.wire_rate:
        yield _above_line_rate(row, verdict.wire_rate, verdict.allowed)
    if verdict.whole:
        yield (
            "This counts one port for each rank. If these ranks can use all of a host's ports, "
            f"they got only {found.rate / verdict.whole:.0%} of {_rate(verdict.whole)}."
        )


def _verdict(section: Section) -> Iterator[str]:
    found, first = plateau(section), section.result.measurements[0]
    if settings_of(first).clock == "cpu":
        yield "These are CPU times, which end once a call is queued; run without -C."
    if settings_of(first).guessed:
        yield f"The log does not name its collective; its columns suggest {first.benchmark}."
    if first.ranks == 1:
        yield "One rank exchanges nothing, so no link was tested. Run on two ranks or more."
    if found is None:
        return
    shape = _shape(section, found)
    verdict = judge(section, found) if link_of(section.result)[0] else doubt_about(section)
    if isinstance(verdict, Verdict):
        opening, *rest = _against_link(first, found, verdict)
        yield from (f"{shape} {opening}", *rest)
    elif verdict:
        yield from (shape, f"There is no verdict: {verdict}.")
    else:
        yield shape
        if first.hosts != 1 and not found.peak:
            yield "Give --link to learn whether that is normal."


def render_imported(result: Result) -> list[Part]:
    rows = result.measurements
    first, section = rows[0], Section("imported", result)
    run = f", run {settings_of(first).run}" if settings_of(first).run else ""
    hosts = f" on {counted(first.hosts, 'host')}" if first.hosts else ""
    tool = settings_of(first).tool or first.backend
    if tool == "osu" and first.backend != "mpi":  # one log may hold the same test of both
        tool += f" on {first.backend.upper()}"
    heading = (
        f"Imported {first.benchmark}, from {tool}{run}\n"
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


REPORT = ReportSpec(
    kind="imported", tables=render_imported, charts=sweep_charts, findings=log_findings
)
