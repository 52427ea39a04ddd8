"""Counts the false alarms of `compare --fail-slower 10%`, and how often it catches a slowed link.

    python benchmarks/gate.py local|link [FOLDER]

`local` runs on one host, and `link` on two emulated hosts.
"""

from itertools import pairwise
from pathlib import Path

from runs import measure_to, parse_arguments, print_table, run_gradwire

RUN = "allreduce --backend gradwire,gloo --launches 5 --iters 10"
ONE_HOST = f"{RUN} --sizes 1KiB,1MiB,16MiB"
LINKED = f"{RUN} --sizes 64KiB,4MiB --emulate-hosts 2 --link"
PAIRS = 20


def count_alarms(pairs: list[tuple[Path, Path]]) -> str:
    """Compares each pair of an old and a new result, and returns how many fail, as "3 of 20"."""
    statuses = [run_gradwire("compare --fail-slower 10%", *pair).returncode for pair in pairs]
    assert set(statuses) <= {0, 1}, statuses
    return f"{sum(statuses)} of {len(statuses)}"


def on_one_host(folder: Path) -> list[list[object]]:
    local = [measure_to(folder / f"local-{n}.json", ONE_HOST) for n in range(PAIRS + 1)]
    return [["Identical runs in a row, one host", count_alarms([*pairwise(local)])]]


def on_two_hosts(folder: Path) -> list[list[object]]:
    linked = [measure_to(folder / f"linked-{n}.json", f"{LINKED} 1gbit") for n in range(PAIRS + 1)]
    slowed = [measure_to(folder / f"slowed-{n}.json", f"{LINKED} 750mbit") for n in range(5)]
    regressions = [(old, slowed[n % len(slowed)]) for n, old in enumerate(linked[:PAIRS])]
    return [
        ["Identical runs in a row, two emulated hosts", count_alarms([*pairwise(linked)])],
        ["The link slowed from 1 Gbit/s to 750 Mbit/s", count_alarms(regressions)],
    ]


SECTIONS = {"local": on_one_host, "link": on_two_hosts}

if __name__ == "__main__":
    section, folder = parse_arguments(SECTIONS)
    print_table(["Pairs", "Alarms"], SECTIONS[section](folder))
