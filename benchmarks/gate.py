"""How often `compare --fail-slower 10%` cries wolf, and whether it catches a slowed link."""

from itertools import pairwise

from runs import command, folder, measured, table

RUN = "allreduce --backend gradwire,gloo --launches 5 --iters 10"
ONE_HOST = f"{RUN} --sizes 1KiB,1MiB,16MiB"
LINKED = f"{RUN} --sizes 64KiB,4MiB --emulate-hosts 2 --link"
PAIRS = 20


def alarms(pairs: list[tuple[object, object]]) -> str:
    statuses = [command("compare --fail-slower 10%", *pair).returncode for pair in pairs]
    assert set(statuses) <= {0, 1}, statuses
    return f"{sum(statuses)} of {len(statuses)}"


def main() -> None:
    into = folder()
    local = [measured(into / f"local-{n}.json", ONE_HOST) for n in range(PAIRS + 1)]
    linked = [measured(into / f"linked-{n}.json", f"{LINKED} 1gbit") for n in range(PAIRS + 1)]
    slowed = [measured(into / f"slowed-{n}.json", f"{LINKED} 750mbit") for n in range(5)]
    against = [(old, slowed[n % len(slowed)]) for n, old in enumerate(linked[:PAIRS])]
    lines = [
        ["Identical runs in a row, one host", alarms([*pairwise(local)])],
        ["Identical runs in a row, two emulated hosts", alarms([*pairwise(linked)])],
        ["The link slowed from 1 Gbit/s to 750 Mbit/s", alarms(against)],
    ]
    table(["Pairs", "Alarms"], lines)


if __name__ == "__main__":
    main()
