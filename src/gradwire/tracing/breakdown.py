"""From the ranks' timelines to the parts of a step."""

from statistics import median

from gradwire.results.schema import PARTS
from gradwire.tracing.recorder import Span


def _of_one_step(ranks: list[list[Span]]) -> list[dict[str, float]]:
    """The rank that came last to an exchange spent the least in it. That much is transfer."""
    blocked = [[span for span in spans if span.kind == "blocked"] for spans in ranks]
    least = sum(min(span.end - span.start for span in each) for each in zip(*blocked, strict=False))
    found = []
    for spans, waits in zip(ranks, blocked, strict=True):
        parts = {
            "transfer": least,
            "waiting": max(0.0, sum(w.end - w.start for w in waits) - least),
        }
        for span in spans:
            if span.kind in PARTS:
                inside = sum(w.end - w.start for w in waits if span.start <= w.start < span.end)
                parts[span.kind] = span.end - span.start - inside
        found.append(parts)
    return found


def step_parts(timelines: list[list[list[Span]]]) -> list[dict[str, float]]:
    """From spans by rank and step, each rank's median seconds in each part."""
    steps = [_of_one_step([*ranks]) for ranks in zip(*timelines, strict=True)]
    return [
        {part: median(step[rank][part] for step in steps) for part in PARTS}
        for rank in range(len(timelines))
    ]


def _busy(spans: list[Span]) -> float:
    if any(span.kind == "background" for span in spans):  # bytes move between its spans too
        return max(span.end for span in spans) - min(span.start for span in spans)
    return sum(span.end - span.start for span in spans)


def exchange_time(timelines: list[list[list[Span]]]) -> float:
    """From the spans of exchanges with no compute, by rank and repeat. No rank's wait counts."""
    return median(min(map(_busy, ranks)) for ranks in zip(*timelines, strict=True))
