"""Shows where each rank ran, as a table."""

from itertools import groupby

from rich.text import Text

from gradwire.render.tables import Part, add_row, new_table
from gradwire.results.environment import Environment, RankFacts, environment_of
from gradwire.results.schema import Result
from gradwire.units import spans_text


def _cells(facts: RankFacts, machine: Environment) -> list[str]:
    return [
        machine.name_of_host(facts.host),
        f"{facts.interface} {facts.address}",
        spans_text(facts.affinity),
        str(facts.threads),
        f"{facts.cpu_quota:g}" if facts.cpu_quota else "none",
        facts.versions.get("python", ""),
        facts.versions.get("torch", ""),
        *([facts.gpu or "", facts.nccl_transport] if machine.ranks[0].gpu else []),
    ]


def render_ranks(result: Result) -> list[Part]:
    """Returns the table of ranks, in which neighbours that are alike share a row."""
    machine = environment_of(result)
    if not machine.ranks:
        return []
    titles = ["rank", "host", "interface", "cores", "threads", "CPU quota", "python", "torch"]
    titles += ["GPU", "NCCL transport"] if machine.ranks[0].gpu else []
    table = new_table(titles, left=len(titles))
    for cells, alike in groupby(machine.ranks, lambda facts: _cells(facts, machine)):
        add_row(table, [spans_text([facts.rank for facts in alike]), *cells])
    return [table, Text()]
