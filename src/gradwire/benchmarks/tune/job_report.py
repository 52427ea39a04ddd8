"""Shows the tuning of a user's job: what was tried, what was confirmed, and what to change."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.benchmarks.train.advice import lines_for
from gradwire.benchmarks.tune.recommendation import WORTHWHILE, is_worthwhile
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table
from gradwire.results.comparison import compare
from gradwire.results.environment import environment_of, ranks_and_hosts
from gradwire.results.ranking import name_of
from gradwire.results.schema import Finding, Measurement, Result
from gradwire.results.sections import CONFIRMATION, JOB_TUNING, Section
from gradwire.results.settings import settings_of
from gradwire.results.throughput import mean_step
from gradwire.training.strategies.registry import is_lossy
from gradwire.units import format_seconds, times


def _is_as_written(row: Measurement) -> bool:
    return settings_of(row).job == "as written"


def confirmed_pair(result: Result) -> tuple[Measurement, Measurement] | None:
    """Returns the confirmation's rows of the job as written and with the plan, if it ran."""
    rows = [r for r in result.measurements if settings_of(r).stage == CONFIRMATION and r.seconds]
    rows.sort(key=_is_as_written, reverse=True)
    return (rows[0], rows[1]) if result.complete and len(rows) == 2 else None


def winner_of(result: Result) -> Measurement | None:
    """Returns the row of the plan, if it is clearly faster than the job as written."""
    pair = confirmed_pair(result)
    return pair[1] if pair and is_worthwhile(pair[1], pair[0], 2) else None


def _verdict(section: Section) -> Iterator[Finding]:
    pair = confirmed_pair(section.result)
    if pair and winner_of(section.result):
        written, best = pair
        ratio, low, high, _ = compare(written, best)
        lossy = " It is lossy, so compare the loss of a longer run." * is_lossy(best)
        yield Finding(
            id="faster-plan",
            severity="info",
            seconds=mean_step(written) - mean_step(best),
            message=f"With {name_of(best)}, the job's step is {times(ratio)} as fast as it is "
            f"written (95% interval {times(low or 0)} to {times(high or 0)}).{lossy}",
            fix="Write the plan with --plan-out plan.json and run `gradwire watch --plan plan.json "
            "-- COMMAND`, or change the job's code as shown.",
        )
    elif section.result.complete and all(map(_is_as_written, section.result.measurements)):
        yield Finding(
            id="no-clear-gain",
            severity="info",
            message="No candidate applies to this job, so nothing was compared.",
            fix="The notes say why. `gradwire watch` shows what takes the time.",
        )
    elif section.result.complete:
        ratio = compare(*pair).ratio if pair else 1
        doubt = f" The best candidate was {times(ratio)} as fast, which is within the noise."
        yield Finding(
            id="no-clear-gain",
            severity="info",
            message="No clear gain: keep the job as it is written." + doubt * (ratio >= WORTHWHILE),
            fix="A larger --budget can confirm a smaller gain, and `gradwire watch` shows what "
            "else takes the time.",
        )


def render_job_tuning(result: Result) -> list[Part]:
    """Returns the table of all candidates, and the code of any that is clearly faster."""
    table = new_table(["stage", "candidate", "mean step", "launches"], left=2)
    for row in filter(lambda each: each.seconds, result.measurements):
        name = f"as written ({row.backend})" if _is_as_written(row) else name_of(row)
        cells = [name, format_seconds(mean_step(row)), str(len(row.samples))]
        add_row(table, [settings_of(row).stage, *cells])
    first = result.measurements[0]
    place = ranks_and_hosts(first.ranks, first.hosts, environment_of(result))
    parts: list[Part] = [Text(f"Tuning your job\n{place}\n"), table, Text()]
    parts += [*notes(result, []), Text("Only the confirmation decides.")]
    if best := winner_of(result):
        parts.append(Text("\nThe same change in the job's own code:", style="bold"))
        parts += [Text(f"  {line}") for line in lines_for(best)]
    return parts


REPORT = ReportSpec(kind=JOB_TUNING, tables=render_job_tuning, findings=_verdict)
