"""Shows a survey on one screen: first the answer about the model, and then the other tests."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.benchmarks.allreduce.report import REPORT as ALLREDUCE
from gradwire.benchmarks.allreduce.report import limiting_hardware
from gradwire.benchmarks.doctor.report import REPORT as DOCTOR
from gradwire.benchmarks.doctor.report import link_rates
from gradwire.benchmarks.fetch.notes import idle_ranks_note
from gradwire.benchmarks.matmul.overhead import by_shape
from gradwire.benchmarks.matmul.report import REPORT as MATMUL
from gradwire.benchmarks.train.report import REPORT as TRAIN
from gradwire.benchmarks.train.report import by_ranks, unsynchronised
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
from gradwire.units import format_rate, format_seconds, format_size, listed, times

REPORTS = [DOCTOR, TRANSFER, MATMUL, ALLREDUCE, TRAIN]


def _is_pytorch(entry: Entry) -> bool:
    """Returns whether the entry uses only what PyTorch ships with."""
    row = entry.measurement
    is_ours = settings_of(row).strategy and strategy_of(row).kind != "torch"
    return row.backend in ("gloo", "nccl") and not is_ours


def _speedup(ranking: Ranking) -> tuple[str, str]:
    """Returns the name of PyTorch's fastest entry, and the winner's speedup over it.

    The speedup is empty if it is not clear. Both are empty if that entry won or did not run.
    """
    best, *others = ranking.competitors
    baseline = next(filter(_is_pytorch, ranking.competitors), best)
    if baseline is best:
        return "", ""
    alpha = alpha_for_best_of(max(2, len(others)))
    ratio, _, _, verdict = compare(baseline.measurement, best.measurement, alpha=alpha)
    return baseline.name, times(ratio) if verdict == "slower" else ""


def _share(entry: Entry, ideal: Entry) -> str:
    return percent(compare(ideal.measurement, entry.measurement).ratio)


def _training_answer(model: str, ranking: Ranking) -> Iterator[str]:
    """Yields how long the fastest training step takes, and how it compares."""
    best, *tied = ranking.leaders
    time = format_seconds(compared_seconds(best.measurement))
    yield f"The fastest training step of {model} takes {time}, with {best.name}."
    if ideal := unsynchronised(ranking):
        yield f"That is {_share(best, ideal)} of the speed without synchronisation."
    baseline, speedup = _speedup(ranking)
    if speedup:
        yield f"It is {speedup} as fast as PyTorch's {baseline}."
    unclear = dict.fromkeys([*(entry.name for entry in tied), "" if speedup else baseline])
    if names := [*filter(None, unclear)]:
        yield f"It is not clearly faster than {listed(names)}."


def _cells(title: str, ranking: Ranking, ideal: Entry | None, ideal_name: str) -> list[str]:
    best, (baseline, speedup) = ranking.competitors[0], _speedup(ranking)
    return [
        title,
        best.name + " ~" * (len(ranking.leaders) > 1),
        format_seconds(compared_seconds(best.measurement)),
        f"{_share(best, ideal)} of {ideal_name}" if ideal else "",
        f"{speedup or 'unclear'} vs {baseline}" if baseline else "",
    ]


def _rows(section: Section) -> Iterator[list[str]]:
    """Yields the section's rows of the table. A sweep has its smallest size and its largest."""
    if verb := {"transfer": "fetch", "allreduce": "all-reduce"}.get(section.kind):
        found = rankings(section.timed)
        for each in found[:1] + found[1:][-1:]:
            limit = f"{limiting_hardware(each.limit)} bandwidth" if each.limit else ""
            if each.competitors:
                yield _cells(f"{verb} {format_size(each.bytes)}", each, each.limit, limit)
    elif section.kind == "matmul":
        for batches in by_shape(section.timed).values():
            for batch, each in batches.items():
                if each.competitors:
                    local = each.local_for(each.competitors[0])
                    yield _cells(f"remote matmul, batch {batch}", each, local, "a local matmul")


def _notes(section: Section) -> list[Text]:
    if section.kind != "links":
        idle = idle_ranks_note(section.result) if section.kind in ("transfer", "matmul") else []
        return [*notes(section.result, []), *idle]
    rates = link_rates(section.result).values()
    span = dict.fromkeys(map(format_rate, (min(rates), max(rates)) if rates else ()))
    return [Text(f"The links deliver {' to '.join(span)}.")] if span else []


def render_survey(result: Result) -> list[Part]:
    """Returns the model's training step and the findings, and then a table of the other tests."""
    settings = [*map(settings_of, result.measurements)]
    model = next((each.model for each in settings if each.model), "")
    synthetic = any(each.data == "synthetic" for each in settings)
    subject = f" for {model}" * bool(model) + ", trained on synthetic data" * synthetic
    parts: list[Part] = [Text(f"Survey{subject}\n{where(result)}")]
    table = new_table(["test", "fastest", "time", "speed", "speedup"], left=2)
    footnotes = [*result.workload.get("notes", [])]
    for section in sections(result):
        for ranking in by_ranks(section.result).values() if section.kind == "train" else ():
            if ranking.competitors:
                parts += [Text(), Text("\n".join(_training_answer(model, ranking)), style="bold")]
        for cells in _rows(section):
            add_row(table, cells)
            footnotes += ["~ Not clearly faster than all the others."] * cells[1].endswith("~")
        footnotes += [note.plain for note in _notes(section)]
    findings = render_findings(result, REPORTS)
    if result.complete and not findings and not has_failed(result):
        findings = [Text("\nNothing was found to be wrong.", style="bold")]
    body: list[Part] = [table, Text()] if table.rows else []
    return [*parts, *findings, Text(), *body, *map(Text, dict.fromkeys(footnotes))]
