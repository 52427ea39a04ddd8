"""The closing sentence: who won."""

from itertools import groupby

from gradwire.results.comparison import compare, needs_more_launches
from gradwire.results.ranking import Entry, Ranking
from gradwire.results.statistics import usable
from gradwire.results.throughput import compared_seconds
from gradwire.units import format_seconds, format_size, listed, times

MORE_LAUNCHES = "The lead may be the luck of one launch. Run it again, or with --launches 5."


def _ratio(slow: Entry, fast: Entry) -> float:
    return compare(slow.measurement, fast.measurement).ratio


def _outcome(ranking: Ranking) -> tuple[int, list[str]]:
    """What decides the wording. Neighbouring sizes that agree on it share a sentence."""
    return min(len(ranking.rivals), 2), sorted(entry.name for entry in ranking.leaders)


def _sentence(run: list[Ranking], where: str) -> str:
    rivals, leaders = _outcome(run[0])
    best, *others = run[0].rivals
    if rivals == 1:
        time = f": {format_seconds(compared_seconds(best.measurement))}" if len(run) == 1 else ""
        return f"{best.name} had no other backend to be compared with{where}{time}."
    if len(leaders) > 1 and not all(usable(entry.seconds) for entry in run[0].leaders):
        return f"Too few samples to tell {listed(leaders)} apart{where}."
    if len(leaders) > 1:
        return f"No clear difference between {listed(leaders)}{where}."
    if len(run) == 1:
        margins = [f"{times(_ratio(other, best))} as fast as {other.name}" for other in others]
        return f"{best.name} won{where}: {listed(margins)}."
    ratios = [_ratio(ranking.rivals[1], ranking.rivals[0]) for ranking in run]
    span = " to ".join(dict.fromkeys([times(min(ratios)), times(max(ratios))]))
    return f"{best.name} won{where}: {span} as fast as the next best."


def _sentences(rankings: list[Ranking]) -> list[str]:
    contested = [ranking for ranking in rankings if ranking.rivals]
    sentences = []
    for _, group in groupby(contested, _outcome):
        run = list(group)
        if len(run) == len(rankings):
            where = " at every size" if len(run) > 1 else ""
        elif len(run) == 1:
            where = f" at {format_size(run[0].bytes)}"
        else:
            where = f" from {format_size(run[0].bytes)} to {format_size(run[-1].bytes)}"
        sentences.append(_sentence(run, where))
    return sentences


def _leader_needs_launches(ranking: Ranking) -> bool:
    rows = [entry.measurement for entry in ranking.leaders]
    return len(rows) > 1 and all(needs_more_launches(rows[0], other) for other in rows[1:])


def verdict(rankings: list[Ranking]) -> str:
    """A lossy wire type gives another sum, so each type has a contest of its own."""
    wires = dict.fromkeys(ranking.wire for ranking in rankings)
    said = [_sentences([each for each in rankings if each.wire == wire]) for wire in wires]
    if any(map(_leader_needs_launches, rankings)):
        said.append([MORE_LAUNCHES])
    return "\n".join(" ".join(each) for each in said if each) or "There is no backend to compare."
