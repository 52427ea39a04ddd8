"""A survey on one screen."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.benchmarks.allreduce.report import REPORT as ALLREDUCE
from gradwire.benchmarks.doctor.report import REPORT as DOCTOR
from gradwire.benchmarks.doctor.report import link_rates
from gradwire.benchmarks.fetch.notes import idle_ranks_note
from gradwire.benchmarks.matmul.overhead import by_shape
from gradwire.benchmarks.matmul.report import REPORT as MATMUL
from gradwire.benchmarks.train.report import REPORT as TRAIN
from gradwire.benchmarks.train.report import by_ranks
from gradwire.benchmarks.transfer.report import REPORT as TRANSFER
from gradwire.render.notes import notes
from gradwire.render.tables import Part, add_row, new_table, percent, where
from gradwire.render.terminal import render_findings
from gradwire.results.comparison import alpha_for_best_of, compare
from gradwire.results.ranking import Entry, Ranking, rankings
from gradwire.results.schema import Result, has_failed
from gradwire.results.sections import Section, sections
from gradwire.results.settings import settings_of
from gradwire.results.throughput import compared_seconds
from gradwire.training.strategies.registry import strategy_of
from gradwire.units import format_rate, format_seconds, format_size, times

REPORTS = [DOCTOR, TRANSFER, MATMUL, ALLREDUCE, TRAIN]


def _is_stock(entry: Entry) -> bool:
    row = entry.measurement
    return (not settings_of(row).strategy or strategy_of(row).kind == "torch") and row.backend in (
        "gloo",
        "nccl",
    )


def _cells(rivals: list[Entry], ideal: Entry | None) -> list[str]:
    best, stock = rivals[0], next(filter(_is_stock, rivals), None)
    row = best.measurement
    tied = any(compare(row, other.measurement).verdict != "faster" for other in rivals[1:])
    share = ""
    if ideal:
        share = f"{percent(compare(ideal.measurement, row).ratio)} of {ideal.name}"
    against = ""
    if stock and stock is not best:
        against = f"{times(compare(stock.measurement, row).ratio)} as fast as {stock.name}"
        alpha = alpha_for_best_of(max(2, len(rivals) - 1))
        if compare(row, stock.measurement, alpha=alpha).verdict != "faster":
            against = f"no clear lead on {stock.name}"
    return [best.name + " ~" * tied, format_seconds(compared_seconds(row)), share, against]


def _contests(section: Section) -> Iterator[tuple[str, list[Entry], Entry | None]]:
    """Each has a title, its rivals, and what they could be at best."""
    found: list[Ranking] = rankings(section.timed)
    model = settings_of(section.result.measurements[0]).model
    if section.kind == "transfer":
        for each in found[:1] + found[1:][-1:]:
            yield f"fetch {format_size(each.bytes)}", each.rivals, each.limit
    elif section.kind == "allreduce":
        for each in found[:1] + found[1:][-1:]:
            yield f"all-reduce {format_size(each.bytes)}", each.rivals, each.limit
    elif section.kind == "matmul":
        for batches in by_shape(section.timed).values():
            for batch, each in batches.items():
                local = each.local_for(each.rivals[0]) if each.rivals else None
                yield f"matmul, batch {batch}", each.rivals, local
    elif section.kind == "train":
        for each in by_ranks(section.result).values():
            rivals = [e for e in each.entries if strategy_of(e.measurement).synchronises]
            yield (
                f"train {model}",
                rivals,
                next(
                    (
                        e
                        for e in each.entries
                        if strategy_of(e.measurement).is_unsynchronised_baseline
                    ),
                    None,
                ),
            )


def render_survey(result: Result) -> list[Part]:
    table = new_table(["test", "fastest", "time", "speed", "against torch's own"], left=2)
    said: dict[str, None] = dict.fromkeys(result.workload.get("notes", []))
    for section in sections(result):
        for title, rivals, ideal in _contests(section):
            if rivals:
                add_row(table, [title, *(cells := _cells(rivals, ideal))])
                said |= (
                    {"~ Not clearly faster than all the others.": None} if "~" in cells[0] else {}
                )
        if section.kind == "links" and (rates := link_rates(section.result).values()):
            span = dict.fromkeys(map(format_rate, (min(rates), max(rates))))
            said[f"The links deliver {' to '.join(span)}."] = None
        elif section.kind != "links":
            said |= dict.fromkeys(note.plain for note in notes(section.result, []))
        if section.kind in ("transfer", "matmul"):
            said |= dict.fromkeys(note.plain for note in idle_ranks_note(result))
    model = next(
        (settings_of(row).model for row in result.measurements if settings_of(row).model), ""
    )
    synthetic = any(settings_of(row).data == "synthetic" for row in result.measurements)
    subject = f" for {model}" * bool(model) + ", trained on synthetic data" * synthetic
    heading = Text(f"Survey{subject}\n{where(result)}\n")
    found = render_findings(result, REPORTS)
    if result.complete and not found and not has_failed(result):
        found = [Text("Nothing was found to be wrong.", style="bold")]
    body: list[Part] = [table, Text()] if table.rows else []
    return [heading, *body, *map(Text, said), *found]
