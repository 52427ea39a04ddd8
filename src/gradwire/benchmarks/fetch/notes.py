"""Says which ranks took part in a fetch."""

from rich.text import Text

from gradwire.results.environment import environment_of
from gradwire.results.schema import Result


def idle_ranks_note(result: Result) -> list[Text]:
    """Returns a note that names the two ranks, if the run had more."""
    ranks = environment_of(result).ranks
    if len(ranks) <= 2:
        return []
    fetcher = next((facts.rank for facts in ranks if facts.host == 1), 1)
    return [Text(f"Rank {fetcher} fetched from rank 0, and the others were idle.")]
