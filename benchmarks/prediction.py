"""How far `gradwire predict` is from real steps on emulated hosts.

The link is fitted once, on an all-reduce sweep between two hosts at 1 Gbit/s. Each model's
compute comes from a separate run on one host with no synchronisation. That run has as many ranks
as all the emulated hosts together, because they share this machine's cores.
"""

from statistics import median

from runs import folder, measured, must, rows, table

FIT = "allreduce --sizes 1KiB,1MiB,16MiB,32MiB --backend gradwire,gloo --emulate-hosts 2"
# Model, batch, hosts, ranks per host, link, strategies.
SETUPS = [
    ("mlp", 64, 2, 1, "200mbit", "ps,ddp"),
    ("mlp", 64, 2, 1, "500mbit", "ps,allreduce,simple,ddp,zero"),
    ("mlp", 64, 2, 1, "2gbit", "ps,allreduce,ddp"),
    ("mlp", 64, 2, 2, "1gbit", "ps,allreduce,simple,ddp,zero"),
    ("mlp", 64, 3, 1, "1gbit", "ps,allreduce,ddp"),
    ("mlp", 64, 4, 1, "500mbit", "ps,allreduce,ddp"),
    ("mlp-small", 64, 2, 1, "200mbit", "ps,allreduce,ddp"),
    ("resnet18", 4, 2, 1, "200mbit", "allreduce,ddp"),
    ("resnet18", 4, 2, 1, "1gbit", "ps,allreduce,ddp"),
    ("resnet18", 1, 2, 2, "500mbit", "ps,allreduce,ddp"),
    ("resnet50", 1, 2, 1, "1gbit", "ps,ddp"),
    ("transformer", 1, 2, 1, "500mbit", "ps,allreduce,ddp"),
    ("transformer", 1, 2, 1, "2gbit", "ps,allreduce,ddp"),
    ("transformer", 1, 3, 1, "1gbit", "ps,ddp"),
]


def main() -> None:
    into = folder()
    fit = measured(into / "fit.json", f"{FIT} --link 1gbit --iters 10")
    runs = []
    for number, (model, batch, hosts, each, link, strategies) in enumerate(SETUPS):
        train = f"train --model {model} --batch-size {batch} --ranks {hosts * each}"
        alone = measured(into / f"alone-{number}.json", f"{train} --strategy none --iters 10")
        across = f"--strategy {strategies} --emulate-hosts {hosts} --link {link} --iters 5"
        runs.append((alone, measured(into / f"real-{number}.json", f"{train} {across}")))
    lines, errors = [], []
    for (model, _, hosts, each, link, _), (alone, real) in zip(SETUPS, runs, strict=True):
        asked = f"predict --model {model} --hosts {hosts} --ranks-per-host {each} --link {link}"
        must(asked, "--from", f"{fit},{alone}", "--out", into / "predicted.json")
        told = {r.settings["strategy"]: r.seconds.median for r in rows(into / "predicted.json")}
        cells = []
        for row in rows(real):
            if (name := row.settings["strategy"]) != "none":
                errors.append(told[name] / row.seconds.median - 1)
                cells.append(f"{name} {row.seconds.median * 1e3:,.0f} ({errors[-1]:+.0%})")
        lines.append([model, f"{hosts} x {each}", link, ", ".join(cells)])
    table(["Model", "Hosts x ranks", "Link", "Measured ms (error of the prediction)"], lines)
    sizes = [*map(abs, errors)]
    print(f"{len(sizes)} predictions: median error {median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    main()
