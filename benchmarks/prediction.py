"""Measures how far `gradwire predict` is from real steps on emulated hosts.

    python benchmarks/prediction.py mlp|large|fsdp [FOLDER]

Each section fits the link once, on an all-reduce sweep between two hosts at 1 Gbit/s. Each model's
compute comes from a separate run on one host with no synchronisation. That run has as many ranks
as all the emulated hosts together, because they share this machine's cores.
"""

import json
from statistics import median

from runs import load_rows, measure_to, parse_arguments, print_table, run_or_exit

FIT = "allreduce --sizes 1KiB,1MiB,16MiB,32MiB --backend gradwire,gloo --emulate-hosts 2"
# Model, batch, hosts, ranks per host, link, strategies.
MLP_SETUPS = [
    ("mlp", 64, 2, 1, "200mbit", "ps,ddp"),
    ("mlp", 64, 2, 1, "500mbit", "ps,allreduce,simple,ddp,zero"),
    ("mlp", 64, 2, 1, "2gbit", "ps,allreduce,ddp"),
    ("mlp", 64, 2, 2, "1gbit", "ps,allreduce,simple,ddp,zero"),
    ("mlp", 64, 3, 1, "1gbit", "ps,allreduce,ddp"),
    ("mlp", 64, 4, 1, "500mbit", "ps,allreduce,ddp"),
    ("mlp-small", 64, 2, 1, "200mbit", "ps,allreduce,ddp"),
]
LARGE_SETUPS = [
    ("resnet18", 4, 2, 1, "200mbit", "allreduce,ddp"),
    ("resnet18", 4, 2, 1, "1gbit", "ps,allreduce,ddp"),
    ("resnet18", 1, 2, 2, "500mbit", "ps,allreduce,ddp"),
    ("resnet50", 1, 2, 1, "1gbit", "ps,ddp"),
    ("transformer", 1, 2, 1, "500mbit", "ps,allreduce,ddp"),
    ("transformer", 1, 2, 1, "2gbit", "ps,allreduce,ddp"),
    ("transformer", 1, 3, 1, "1gbit", "ps,ddp"),
]
FSDP_SETUPS = [
    ("mlp", 64, 2, 1, "1gbit", "fsdp"),
    ("mlp", 64, 2, 2, "2gbit", "fsdp"),
    ("transformer", 1, 2, 1, "1gbit", "fsdp"),
]
SECTIONS = {"mlp": MLP_SETUPS, "large": LARGE_SETUPS, "fsdp": FSDP_SETUPS}


def summarise(errors: list[float]) -> str:
    sizes = [*map(abs, errors)]
    return f"{len(sizes)} predictions: median error {median(sizes):.1%}, worst {max(sizes):.1%}"


def main() -> None:
    section, folder = parse_arguments(SECTIONS)
    fit = measure_to(folder / "fit.json", f"{FIT} --link 1gbit --iters 10")
    runs = []
    for number, (model, batch, hosts, per_host, link, strategies) in enumerate(SECTIONS[section]):
        train = f"train --model {model} --batch-size {batch} --ranks {hosts * per_host}"
        alone = measure_to(folder / f"alone-{number}.json", f"{train} --strategy none --iters 10")
        across = f"--strategy {strategies} --emulate-hosts {hosts} --link {link} --iters 5"
        runs.append((alone, measure_to(folder / f"real-{number}.json", f"{train} {across}")))
    lines, errors = [], []
    for (model, _, hosts, per_host, link, _), (alone, real) in zip(
        SECTIONS[section], runs, strict=True
    ):
        cluster = f"--hosts {hosts} --ranks-per-host {per_host} --link {link}"
        out = folder / "predicted.json"
        run_or_exit(f"predict --model {model} {cluster} --from", f"{fit},{alone}", "--out", out)
        predicted = {r.settings["strategy"]: r.seconds.median for r in load_rows(out)}
        cells = []
        for row in load_rows(real):
            if (name := row.settings["strategy"]) != "none":
                errors.append(predicted[name] / row.seconds.median - 1)
                cells.append(f"{name} {row.seconds.median * 1e3:,.0f} ({errors[-1]:+.0%})")
        lines.append([model, f"{hosts} x {per_host}", link, ", ".join(cells)])
    print_table(["Model", "Hosts x ranks", "Link", "Measured ms (error of the prediction)"], lines)
    print(summarise(errors))
    (folder / "errors.json").write_text(json.dumps(errors))
    # `make bench` puts the parts of one version of the source side by side.
    mlp_errors = folder.parent / "prediction-mlp/errors.json"
    if section == "large" and mlp_errors.exists():
        print(f"With prediction-mlp, {summarise(errors + json.loads(mlp_errors.read_text()))}")


if __name__ == "__main__":
    main()
