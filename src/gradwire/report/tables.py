"""What all terminal reports share."""

from rich import box
from rich.table import Table

from gradwire.analysis.standings import Entry, Standing
from gradwire.analysis.statistics import usable
from gradwire.results.schema import Result
from gradwire.units import counted, figures, format_rate, time_unit


def new_table(titles: list[str], left: int) -> Table:
    """The first `left` columns are text, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, title in enumerate(titles):
        table.add_column(title, justify="left" if index < left else "right", no_wrap=True)
    return table


def interval(entry: Entry) -> str:
    seconds = entry.seconds
    if seconds.low is None or seconds.high is None or not usable(seconds):
        return "unknown"
    _, scale = time_unit(seconds.median)
    return f"{figures(seconds.low / scale)}-{figures(seconds.high / scale)}"


def percent(share: float | None) -> str:
    return "" if share is None else "<1%" if share < 0.01 else f"{share:.0%}"


def of_limit(entry: Entry, standing: Standing) -> str:
    return percent(standing.share_of_limit(entry)) + ("!" if standing.beats_limit(entry) else "")


def style_of(entry: Entry, standing: Standing) -> str:
    won = len(standing.leaders) == 1 and entry is standing.leaders[0]
    return "bold" if won else "dim" if entry is standing.limit else ""


def where(result: Result) -> str:
    """One line on the ranks and what they ran on."""
    machine = result.environment
    ranks, hosts = machine["ranks"], counted(len(machine["hosts"]), "host")
    used = {core for facts in ranks for core in facts["affinity"]}
    cores = f"{counted(len(used), 'core')} of {machine['processor']}"
    if machine["cpu_quota"]:
        cores += f", limited to {machine['cpu_quota']:g}"
    if emulated := machine.get("emulated"):
        rates = [format_rate(rate) for rate in sorted(emulated["link_bytes_per_second"])] or [
            "unshaped"
        ]
        links = (
            rates[0]
            if len(set(rates)) == 1
            else "links of " + " to ".join(rates[:: len(rates) - 1])
        )
        place = f"{hosts.replace('host', 'emulated host')} ({links}), all on {cores}"
    elif len(machine["hosts"]) > 1:
        interfaces = dict.fromkeys(facts["interface"] for facts in ranks)
        place = f"{hosts}, over {', '.join(interfaces)}"
    else:
        place = ranks[0]["gpu"] or (cores if machine["launcher"] != "ray" else hosts)
    launcher = "" if machine["launcher"] == "local" else f", under {machine['launcher']}"
    return f"{counted(len(ranks), 'rank')} on {place}{launcher}"
