"""Writes the closing sentences of a table, which say which backend won and by how much."""

from itertools import groupby

from gradwire.results.comparison import compare, needs_more_launches
from gradwire.results.ranking import Entry, Ranking
from gradwire.results.statistics import is_informative
from gradwire.results.throughput import compared_seconds
from gradwire.units import format_seconds, format_size, listed, times

MORE_LAUNCHES = "The lead may be chance, as times vary between runs. Confirm it with --launches 5."


def _ratio(slow: Entry, fast: Entry) -> float:
    return compare(slow.measurement, fast.measurement).ratio


def _outcome(ranking: Ranking) -> tuple[int, list[str]]:
    """Returns what decides a sentence's wording: whether backends compete, and which lead.

    Neighbouring sizes with the same outcome share a sentence.
    """
    return min(len(ranking.competitors), 2), sorted(entry.name for entry in ranking.leaders)


def _sentence(group: list[Ranking], where: str) -> str:
    """Returns the sentence for rankings with the same outcome. `where` names their sizes."""
    competitors, leaders = _outcome(group[0])
    best, *others = group[0].competitors
    if competitors == 1:
        time = f": {format_seconds(compared_seconds(best.measurement))}" if len(group) == 1 else ""
        return f"{best.name} had no other backend to be compared with{where}{time}."
    if len(leaders) > 1 and not all(is_informative(entry.seconds) for entry in group[0].leaders):
        return f"Too few samples to tell {listed(leaders)} apart{where}."
    if len(leaders) > 1:
        return f"No clear difference between {listed(leaders)}{where}."
    if len(group) == 1:
        margins = [f"{times(_ratio(other, best))} as fast as {other.name}" for other in others]
        return f"{best.name} won{where}: {listed(margins)}."
    ratios = [_ratio(ranking.competitors[1], ranking.competitors[0]) for ranking in group]
    span = " to ".join(dict.fromkeys([times(min(ratios)), times(max(ratios))]))
    return f"{best.name} won{where}: {span} as fast as the next best."


def _sentences(rankings: list[Ranking]) -> list[str]:
    contested = [ranking for ranking in rankings if ranking.competitors]
    sentences = []
    for _, alike in groupby(contested, _outcome):
        group = list(alike)
        if len(group) == len(rankings):
            where = " at every size" if len(group) > 1 else ""
        elif len(group) == 1:
            where = f" at {format_size(group[0].bytes)}"
        else:
            where = f" from {format_size(group[0].bytes)} to {format_size(group[-1].bytes)}"
        sentences.append(_sentence(group, where))
    return sentences


def _leader_needs_launches(ranking: Ranking) -> bool:
    """Returns whether the fastest entry's lead is one that more launches might confirm."""
    rows = [entry.measurement for entry in ranking.leaders]
    return len(rows) > 1 and all(needs_more_launches(rows[0], other) for other in rows[1:])


def verdict(rankings: list[Ranking]) -> str:
    """Returns a line that names the winners at each size.

    A lossy wire dtype gives a different sum, so each dtype is ranked on a line of its own.
    """
    wires = dict.fromkeys(ranking.wire for ranking in rankings)
    lines = [_sentences([each for each in rankings if each.wire == wire]) for wire in wires]
    if any(map(_leader_needs_launches, rankings)):
        lines.append([MORE_LAUNCHES])
    return "\n".join(" ".join(each) for each in lines if each) or "There is no backend to compare."
