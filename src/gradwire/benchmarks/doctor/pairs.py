"""Schedules every pair of hosts once, such that no host is in two pairs at a time."""


def disjoint_rounds(count: int) -> list[list[tuple[int, int]]]:
    """Returns the pairs of each round, as in a round-robin tournament.

    Among an odd number of hosts, a and b meet in round (a + b) mod that number, and one is left
    over in each round. With an even count, that one meets the last.
    """
    odd = count - 1 + count % 2
    rounds = []
    for number in range(odd):
        partners = ((a, (number - a) % odd) for a in range(odd))
        pairs = [(a, odd if a == b else b) for a, b in partners if a <= b]
        rounds.append([pair for pair in pairs if pair[1] < count])
    return [pairs for pairs in rounds if pairs]
