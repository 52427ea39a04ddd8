"""Latency and bandwidth between every pair of hosts, in rounds of disjoint pairs."""

import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import torch

from gradwire.analysis.statistics import summarise
from gradwire.bench.limit import STREAMS, Streaming, sockets_of
from gradwire.bench.timing import Call, Timed, Trial, comm_of, time_trial
from gradwire.launch.layout import Layout
from gradwire.launch.pool import Launch, Pool
from gradwire.launch.rank import Rank
from gradwire.plan.pairs import disjoint_rounds
from gradwire.results.schema import Measurement, Result
from gradwire.system.cgroup import read
from gradwire.system.network import is_loopback

Kind = Literal["latency", "bandwidth"]

_PASSES = 4
_ROUND_TRIPS = 20
_BYTES = {"cpu": 16 * 2**20, "cuda": 256 * 2**20}


class _Messages(Trial):
    """Calls to make, each a function and its argument."""

    def __init__(self, path: str, calls: list[Call]) -> None:
        self.path, self._calls = path, calls

    def calls(self) -> list[Call]:
        return self._calls


def _nccl_log() -> Path:
    return Path(tempfile.gettempdir(), f"gradwire-nccl-{os.getpid()}.log")


def nccl_transports(log: str) -> str:
    """From lines such as `Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA`."""
    found = {re.sub(r"/\d+(\(\d+\))?", "", via) for via in re.findall(r"\] via (\S+)", log)}
    return ", ".join(sorted(found)) or "not logged"


def start_nccl(rank: Rank) -> None:
    """NCCL names its transports only in its log, which has to be asked for before it starts."""
    os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(_nccl_log())}
    comm_of(rank, "nccl").barrier()


def read_nccl_log(rank: Rank) -> str:
    log = read(_nccl_log())
    _nccl_log().unlink(missing_ok=True)
    return nccl_transports(log)


def sample_pairs(rank: Rank, kind: Kind, pairs: list[tuple[int, int]], nbytes: int) -> Timed:
    """Each pair is a sending rank and a receiving one. For latency, the message comes back."""
    own, device = rank.group.rank, rank.group.device
    to = next((receiver for sender, receiver in pairs if sender == own), None)
    source = next((sender for sender, receiver in pairs if receiver == own), None)
    send: Callable[[int], None]
    receive: Callable[[int], None]
    if device.type == "cuda":
        comm = comm_of(rank, "nccl")
        data = comm.scratch("doctor", nbytes, torch.uint8)
        send = lambda peer: comm.isend(data, peer).wait()  # noqa: E731
        receive = lambda peer: comm.irecv(data, peer).wait()  # noqa: E731
        path = comm.path(torch.uint8)
    elif kind == "bandwidth":
        return time_trial(rank, Streaming(rank, to, source, nbytes, max(STREAMS), 1), 0, 1)
    else:
        sockets = sockets_of(rank)
        send, receive = (
            partial(sockets.send, nbytes=nbytes),
            partial(sockets.receive, nbytes=nbytes),
        )
        path = "TCP"
    calls: list[Call] = []
    if to is not None:
        calls = [(send, to), (receive, to)]
    elif source is not None:
        calls = [(receive, source), (send, source)]
    trial = _Messages(path, calls * _ROUND_TRIPS if kind == "latency" else calls[:1])
    return time_trial(rank, trial, 0, 1)


def _measure_links(
    pool: Pool, launch: Launch, layout: Layout, progress: Callable[[str, float], None]
) -> list[Measurement]:
    names, envoys = layout.host_names, [host[0].rank for host in layout.hosts]
    turns: list[tuple[Kind, list[tuple[int, int]]]] = []
    for pairs in disjoint_rounds(len(names)):
        turns += [
            ("latency", pairs),
            ("bandwidth", pairs),
            ("bandwidth", [(b, a) for a, b in pairs]),
        ]
    rows: dict[tuple[Kind, int, int], Measurement] = {}
    # The first pass only opens connections and their windows.
    for index, (number, (kind, pairs)) in enumerate(product(range(1 + _PASSES), turns)):
        progress("measuring links", index / (1 + _PASSES) / len(turns))
        nbytes, calls = (1, 2 * _ROUND_TRIPS) if kind == "latency" else (_BYTES[launch.device], 1)
        timed = pool.call(sample_pairs, kind, [(envoys[a], envoys[b]) for a, b in pairs], nbytes)
        for a, b in pairs if number else ():
            fresh = Measurement(
                benchmark=kind,
                backend="nccl" if launch.device == "cuda" else "tcp",
                ranks=2,
                hosts=2,
                bytes=nbytes,
                settings={"from": names[a], "to": names[b], **launch.emulation()},
                status="ok",
                calls_per_sample=calls,
                path=timed[envoys[a]].path,
                samples=[[]],
                rank_samples=[[]],
            )
            row = rows.setdefault((kind, a, b), fresh)
            ends = [timed[envoys[host]].seconds[0] / calls for host in (a, b)]
            row.rank_samples[0].append([ends])
            row.samples[0].append([max(ends)])
    for row in rows.values():
        row.seconds = summarise(row.samples)
    return list(rows.values())


def examine(
    pool: Pool, launch: Launch, result: Result, progress: Callable[[str, float], None]
) -> None:
    layout = Layout.of(pool)
    result.environment |= layout.for_result()
    # A rank that offers a loopback address cannot be reached. That is reported, not tried.
    reachable = len(layout.hosts) == 1 or not any(is_loopback(r.address) for r in layout.ranks)
    if reachable and launch.device == "cuda":
        pool.call(start_nccl)
    if reachable:
        result.measurements = _measure_links(pool, launch, layout, progress)
    if reachable and launch.device == "cuda":
        for facts, used in zip(result.environment["ranks"], pool.call(read_nccl_log), strict=True):
            facts["nccl_transport"] = used
    result.complete = True
