"""Measures every figure of docs/performance.md in resumable parts, and prints its tables.

    make bench                       measures the parts that are not finished for this source
    make bench PARTS="sums hosts"    measures those parts afresh
    make bench-list                  lists the parts and their states

Nothing else should run on the machine meanwhile. resumable.py explains what is stored.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

from resumable import FOLDER, Part, Runner

HERE = Path(__file__).resolve().parent
# What can affect a figure. The docs are left out, so figures can be copied there between parts.
SOURCE = "src csrc benchmarks examples CMakeLists.txt pyproject.toml constraints.txt"
# Gives a private network to programs that listen on every interface.
PRIVATE_NETWORK = ["unshare", "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]


def script(name: str, section: str) -> list[object]:
    """Returns the command that runs one section of a script in this folder."""
    return [sys.executable, HERE / f"{name}.py", section, FOLDER]


# The minutes are estimates for 2 cores, from the commands' time budgets and numbers of steps.
# Split a part that reaches 15, so that it stays under 30 on a machine half as fast.
PARTS = [
    Part("sums", 5, script("figures", "sums")),
    Part("hosts", 2, script("figures", "hosts")),
    Part("fast-links", 5, script("figures", "fast-links")),
    Part("collectives", 3, script("figures", "collectives")),
    Part("fetching", 4, script("figures", "fetching")),
    Part("peers", 7, [*PRIVATE_NETWORK, sys.executable, HERE / "peers.py"]),
    Part("backend", 7, [*PRIVATE_NETWORK, sys.executable, *TORCHRUN, HERE / "backend.py"]),
    Part("backend-hosts", 2, script("figures", "backend-hosts")),
    Part("training", 5, script("figures", "training")),
    Part("training-ray", 1, script("figures", "training-ray")),
    Part("accuracy", 4, script("figures", "accuracy")),
    Part("slow-steps", 8, script("slow_networks", "steps")),
    Part("slow-codec", 1, script("slow_networks", "codec")),
    Part("quality-fashion", 10, script("quality", "fashion")),
    Part("quality-text", 14, script("quality", "text")),
    Part("survey", 2, script("figures", "survey")),
    Part("prediction-mlp", 7, script("prediction", "mlp")),
    Part("prediction-large", 9, script("prediction", "large")),
    Part("prediction-fsdp", 4, script("prediction", "fsdp")),
    Part("watch-delays", 10, [*PRIVATE_NETWORK, *script("watching", "delays")]),
    Part("watch-faults", 12, [*PRIVATE_NETWORK, *script("watching", "faults")]),
    Part("watch-overhead", 7, [*PRIVATE_NETWORK, *script("watching", "overhead")]),
    Part("import-peer", 6, script("importing", "peer")),
    Part("import-scaling", 4, script("importing", "scaling")),
    Part("replay-links", 6, script("replaying", "links")),
    Part("replay-changes", 8, script("replaying", "changes")),
    Part("tuning-local", 6, script("tuning", "local")),
    Part("tuning-link", 8, script("tuning", "link")),
    Part("jobs-plain", 8, [*PRIVATE_NETWORK, *script("tuning_jobs", "plain")]),
    Part("jobs-trainer", 12, script("tuning_jobs", "trainer")),
    Part("gate-local", 10, script("gate", "local")),
    Part("gate-link", 14, script("gate", "link")),
]


def main(arguments: list[str]) -> None:
    source_paths = [*map(Path, SOURCE.split())]
    # The compiled core counts too, because it lags behind csrc/ until it is rebuilt.
    if core := find_spec("gradwire._core"):
        source_paths.append(Path(core.origin))
    runner = Runner(PARTS, HERE.parent, source_paths)
    if arguments == ["--list"]:
        runner.print_states()
        return
    print("A ratio marked ~ is within the noise.", flush=True)
    try:
        runner.run(arguments)
    except KeyboardInterrupt:
        print("\nInterrupted. `make bench` goes on with the unfinished parts.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:])
