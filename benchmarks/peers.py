"""Compares each library's time in `gradwire transfer` with its time in standalone.py, in turns.

    python benchmarks/peers.py [BYTES] [TURNS]

Run it in a private network, for the reason that standalone.py gives.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from gradwire import load_result

PEERS = ["tcp", "gloo", "mpi", "grpc", "ray", "tf-grpc"]
BIN = Path(sys.executable).parent


def time_standalone(peer: str, size: str) -> float:
    """Returns the median seconds that standalone.py takes to fetch `size` bytes with `peer`."""
    launcher = [BIN / "mpiexec", "-n", "2"] if peer == "mpi" else []
    command = [*launcher, sys.executable, Path(__file__).with_name("standalone.py"), peer, size]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=600).stdout)


def time_transfer(peer: str, size: str) -> float:
    """Returns the median seconds that `gradwire transfer` reports for the same fetch."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        command = [BIN / "gradwire", "transfer", "--sizes", size, "--backend", peer, "--out", out]
        subprocess.run([*command, "--iters", "12"], capture_output=True, check=True, timeout=600)
        (row,) = (row for row in load_result(out).measurements if row.backend == peer)
    return row.seconds.median


def main(size: str = "128000000", turns: str = "3") -> None:
    print("peer      gradwire transfer  stand-alone  ratio")
    for peer in PEERS:
        pairs = [
            (time_transfer(peer, size), time_standalone(peer, size)) for _ in range(int(turns))
        ]
        a, b = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
        print(f"{peer:8} {a:15.3f} ms {b:9.3f} ms {a / b:6.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
