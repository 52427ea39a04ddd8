"""Shows one run of an imported log as a table, and says whether its bandwidth is normal."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.importers.findings import log_findings
from gradwire.importers.line_rate import (
    IMPOSSIBLE,
    NORMAL_SHARE,
    Verdict,
    compare_with_link,
    doubt_about,
)
from gradwire.importers.plateau import VECTOR_BYTES, Plateau, busbw, dtype_and_op, plateau
from gradwire.render.spec import ReportSpec
from gradwire.render.sweep_charts import sweep_charts
from gradwire.render.tables import Part, add_row, new_table
from gradwire.results.environment import link_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_gigabytes, format_seconds, format_size

_LEGEND = (
    "algbw is the size divided by the time. busbw scales it by the bytes that each rank has to "
    "send, so that it can be compared with a link's rate."
)


def _cells(row: Measurement | None) -> list[str]:
    """Returns the time, the algbw and the busbw of one measurement, as text."""
    if not (row and row.seconds):
        return ["FAILED" if row else "", "", ""]
    rates = row.bytes / row.seconds.median, busbw(row)
    return [format_seconds(row.seconds.median), *map(format_gigabytes, rates)]


def _table(rows: list[Measurement]) -> Part:
    """Returns a table with a line for each size, and columns for in place and out of place."""
    placements = [*dict.fromkeys(settings_of(row).placement for row in rows)]
    lines: dict[tuple[str, int], dict[str, Measurement]] = {}
    for row in rows:
        lines.setdefault((dtype_and_op(row), row.bytes), {})[settings_of(row).placement] = row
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


def _describe_plateau(section: Section, found: Plateau) -> str:
    """Returns a sentence that says where the bandwidth levels off, or that it does not."""
    sizes = " to ".join(dict.fromkeys(map(format_size, (found.smallest, found.largest))))
    if len({*map(dtype_and_op, section.timed)}) > 1:
        sizes += f" of {dtype_and_op(section.timed[0])}"
    if found.peak:
        return (
            f"The busbw falls from {_rate(found.peak.rate)} at {format_size(found.peak.size)} to "
            f"{_rate(found.rate)} at {sizes}, so it does not level off."
        )
    if not found.reached:
        advice = "" if doubt_about(section) else " Run larger sizes too."
        return f"The busbw is {_rate(found.rate)} at {sizes}, and has not levelled off.{advice}"
    aligned = ", counting only aligned sizes" if found.unaligned else ""
    return f"The busbw levels off at {_rate(found.rate)}, measured at {sizes}{aligned}."


def _explain_impossible_rate(row: Measurement, verdict: Verdict) -> str:
    """Returns the possible causes of a busbw that no algorithm could get from the link."""
    text = (
        f"That is too much for this link, which allows {_rate(verdict.allowed)}. Check --link, "
        "which is the total of one host's ports, as in 8x400gbit."
    )
    if not row.hosts:
        text += " Or the ranks were on one host, in which case the network was not tested."
    elif row.backend != "mpi" or settings_of(row).device:
        text += (
            " Or the hosts may share one NVLink domain, in which case the network was not tested; "
            "run with NCCL_MNNVL_ENABLE=0 to test it."
        )
    return text


def _explain_rate_above_link(row: Measurement, wire_rate: float, allowed: float) -> str:
    """Returns an explanation of a busbw that is above the link's rate, and yet possible."""
    if wire_rate > IMPOSSIBLE * allowed:
        return "busbw can exceed the link's rate if the switches do the sums (SHARP)."
    is_tree = row.hosts == 2 and row.benchmark == "allreduce"
    how = "a tree algorithm" if is_tree else "an algorithm that works inside each host first"
    return (
        f"On {row.hosts} hosts, {how} sends fewer bytes than busbw assumes, so busbw can exceed "
        f"the link's rate. If that algorithm ran, the link carried {_rate(wire_rate)}, which is "
        f"{wire_rate / allowed:.0%} of its rate. Do not expect this busbw from more hosts."
    )


def _describe_verdict(row: Measurement, found: Plateau, verdict: Verdict) -> Iterator[str]:
    """Yields the sentences that compare the bandwidth with what the link allows."""
    if verdict.rating == "impossible":
        yield _explain_impossible_rate(row, verdict)
        return
    share = found.rate / verdict.allowed
    compared = f"{share:.0%} of the {_rate(verdict.allowed)} that"
    if verdict.rating == "low":
        yield f"That is low: {compared} the link allows. At least {NORMAL_SHARE:.0%} is normal."
    elif verdict.wire_rate:
        yield f"That is normal for {row.hosts} hosts: {compared} the link allows."
    elif share > IMPOSSIBLE:
        yield f"That is normal: {compared} one rank's ports allow, so it used further ports."
    else:
        yield f"That is normal: {compared} the link allows."
    if verdict.wire_rate:
        yield _explain_rate_above_link(row, verdict.wire_rate, verdict.allowed)
    if verdict.whole:
        yield (
            "This assumes that each rank uses only the ports next to its GPU. If the ranks can use "
            f"all of a host's ports, they got only {found.rate / verdict.whole:.0%} of "
            f"{_rate(verdict.whole)}."
        )


def _conclusions(section: Section) -> Iterator[str]:
    """Yields the lines under the table, which say what the run shows about the link."""
    found, first = plateau(section), section.result.measurements[0]
    if settings_of(first).clock == "cpu":
        yield "These times only cover queuing each call on the CPU. Run nccl-tests without -C."
    if settings_of(first).guessed:
        yield f"The log does not name its collective; its columns suggest {first.benchmark}."
    if first.ranks == 1:
        yield "One rank exchanges nothing, so no link was tested. Run on two ranks or more."
    if found is None:
        return
    described = _describe_plateau(section, found)
    verdict = (
        compare_with_link(section, found) if link_of(section.result)[0] else doubt_about(section)
    )
    if isinstance(verdict, Verdict):
        opening, *rest = _describe_verdict(first, found, verdict)
        yield from (f"{described} {opening}", *rest)
    elif verdict:
        yield from (described, f"The bandwidth cannot be judged: {verdict}.")
    else:
        yield described
        if first.hosts != 1 and not found.peak:
            yield "To learn whether that is normal, give one host's rate, as in --link 8x400gbit."


def render_imported(result: Result) -> list[Part]:
    """Returns the heading, the table, the notes and the verdict for one imported run."""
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
    notes = [_LEGEND, *result.workload.get("notes", []), *dict.fromkeys(failures)]
    closing = Text("\n".join(_conclusions(section)), style="bold")
    return [Text(heading), _table(rows), Text(), *map(Text, notes), closing]


REPORT = ReportSpec(
    kind="imported", tables=render_imported, charts=sweep_charts, findings=log_findings
)
