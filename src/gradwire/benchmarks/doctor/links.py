"""Measures latency and bandwidth between every pair of hosts, in rounds of disjoint pairs."""

import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import torch
from msgspec.structs import replace

from gradwire.benchmarks.doctor.pairs import disjoint_rounds
from gradwire.harness.coordinator import ProgressCallback
from gradwire.harness.hardware_limit import STREAMS, SocketStreams, sockets_of
from gradwire.harness.run import Run
from gradwire.harness.timing import Call, Operation, RankSamples, get_comm, time_operation
from gradwire.launch.config import LaunchConfig
from gradwire.launch.pool import Pool
from gradwire.launch.rank import Rank
from gradwire.launch.topology import Topology
from gradwire.results.schema import Measurement
from gradwire.results.settings import Settings
from gradwire.results.statistics import summarise
from gradwire.results.throughput import compared_seconds
from gradwire.system.files import read_or_empty
from gradwire.system.network import is_loopback

Kind = Literal["latency", "bandwidth"]

_PASSES = 4
_ROUND_TRIPS = 20
_BYTES = {"cpu": 16 * 2**20, "cuda": 256 * 2**20}


class _Messages(Operation):
    """Makes a fixed list of sends and receives."""

    def __init__(self, path: str, calls: list[Call]) -> None:
        self.path, self._calls = path, calls

    def calls(self) -> list[Call]:
        return self._calls


def _nccl_log() -> Path:
    return Path(tempfile.gettempdir(), f"gradwire-nccl-{os.getpid()}.log")


def nccl_transports(log: str) -> str:
    """Returns the transports in lines such as `0[0] -> 1[0] [send] via NET/IB/0/GDRDMA`."""
    found = {re.sub(r"/\d+(\(\d+\))?", "", via) for via in re.findall(r"\] via (\S+)", log)}
    return ", ".join(sorted(found)) or "not logged"


def start_nccl(rank: Rank) -> None:
    """Starts NCCL with its log turned on, since only the log names its transports."""
    os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(_nccl_log())}
    get_comm(rank, "nccl").barrier()


def read_nccl_log(rank: Rank) -> str:
    """Returns the transports that this rank's NCCL has used, and removes its log."""
    log = read_or_empty(_nccl_log())
    _nccl_log().unlink(missing_ok=True)
    return nccl_transports(log)


def find_unreachable_hosts(rank: Rank) -> dict[int, str]:
    """Returns each host that this one cannot reach, with why. Only a host's first rank tries."""
    sockets, own = sockets_of(rank), rank.group.rank
    first_ranks = [host[0] for host in rank.hosts]
    others = [peer for peer in first_ranks if peer != own and own in first_ranks]
    with ThreadPoolExecutor(256) as threads:
        found = threads.map(partial(sockets.refusal, seconds=min(rank.group.timeout, 10)), others)
        return {
            first_ranks.index(peer): why for peer, why in zip(others, found, strict=True) if why
        }


def _link(launch: LaunchConfig, kind: Kind, ends: tuple[str, str]) -> Measurement:
    """Returns an empty row for the link from one host to another."""
    return Measurement(
        benchmark=kind,
        backend="nccl" if launch.device == "cuda" else "tcp",
        ranks=2,
        hosts=2,
        bytes=1 if kind == "latency" else _BYTES[launch.device],
        settings=Settings(from_host=ends[0], to_host=ends[1]).to_dict() | launch.emulation(),
        status="ok",
        calls_per_sample=2 * _ROUND_TRIPS if kind == "latency" else 1,
    )


def _broken_links(pool: Pool, launch: LaunchConfig, topology: Topology) -> list[Measurement]:
    """Returns a failed row for each pair of hosts that cannot connect."""
    names, rows = topology.host_names, []
    for facts, refusals in zip(topology.ranks, pool.call(find_unreachable_hosts), strict=True):
        for host, reason in refusals.items():
            row = _link(launch, "latency", (names[facts.host], names[host]))
            rows.append(replace(row, status="failed", reason=reason))
    return rows


def sample_pairs(rank: Rank, kind: Kind, pairs: list[tuple[int, int]], nbytes: int) -> RankSamples:
    """Times one transfer in each pair of a sender and a receiver, or some round trips."""
    own, device = rank.group.rank, rank.group.device
    to = next((receiver for sender, receiver in pairs if sender == own), None)
    source = next((sender for sender, receiver in pairs if receiver == own), None)
    send: Callable[[int], None]
    receive: Callable[[int], None]
    if device.type == "cuda":
        comm = get_comm(rank, "nccl")
        data = comm.scratch("doctor", nbytes, torch.uint8)
        send = lambda peer: comm.isend(data, peer).wait()  # noqa: E731
        receive = lambda peer: comm.irecv(data, peer).wait()  # noqa: E731
        path = comm.path(torch.uint8)
    elif kind == "bandwidth":
        return time_operation(rank, SocketStreams(rank, to, source, nbytes, max(STREAMS), 1), 0, 1)
    else:
        sockets = sockets_of(rank)
        send = partial(sockets.send, nbytes=nbytes)
        receive = partial(sockets.receive, nbytes=nbytes)
        path = "TCP"
    calls: list[Call] = []
    if to is not None:
        calls = [(send, to), (receive, to)]
    elif source is not None:
        calls = [(receive, source), (send, source)]
    operation = _Messages(path, calls * _ROUND_TRIPS if kind == "latency" else calls[:1])
    return time_operation(rank, operation, 0, 1)


def _measure_links(run: Run, pool: Pool, topology: Topology, progress: ProgressCallback) -> None:
    """Measures every link in both directions, and saves the result after each pass."""
    names = topology.host_names
    # NCCL picks network ports for each GPU, so each has a link of its own to be measured.
    lanes = max(map(len, topology.hosts)) if run.launch.device == "cuda" else 1
    rounds: list[tuple[Kind, list[tuple[int, int]]]] = []
    for pairs in disjoint_rounds(len(names)):
        backwards = [(b, a) for a, b in pairs]
        rounds += [("latency", pairs), ("bandwidth", pairs), ("bandwidth", backwards)]
    # For each kind of measurement and pair of hosts, a row for each GPU.
    rows: dict[tuple[Kind, int, int], dict[int, Measurement]] = {}
    turns = [*product(range(1 + _PASSES), rounds, range(lanes))]
    for index, (number, (kind, pairs), lane) in enumerate(turns):
        progress("measuring links", index / len(turns))
        rank_of = [host[lane % len(host)].rank for host in topology.hosts]
        fresh = {(a, b): _link(run.launch, kind, (names[a], names[b])) for a, b in pairs}
        ranks = [(rank_of[a], rank_of[b]) for a, b in pairs]
        timed = pool.call(sample_pairs, kind, ranks, fresh[pairs[0]].bytes)
        for a, b in pairs if number else ():  # the first pass only opens connections and windows
            which = f", from rank {rank_of[a]} to {rank_of[b]}, the slowest GPUs" * (lanes > 1)
            path = timed[rank_of[a]].path + which
            first = replace(fresh[a, b], path=path, samples=[[]], rank_samples=[[]])
            row = rows.setdefault((kind, a, b), {}).setdefault(lane, first)
            ends = [timed[rank_of[host]].seconds[0] / row.calls_per_sample for host in (a, b)]
            row.rank_samples[0].append([ends])
            row.samples[0].append([max(ends)])
            row.seconds = summarise(row.samples)
        if rows and (index + 1) % (len(rounds) * lanes) == 0:
            run.result.measurements = [max(e.values(), key=compared_seconds) for e in rows.values()]
            run.save()


def check_links(run: Run, pool: Pool, progress: ProgressCallback) -> bool:
    """Adds the hosts and their links to the result. Returns whether every host could be reached."""
    launch, result, topology = run.launch, run.result, Topology.of(pool)
    result.environment |= topology.for_result()
    # A rank that offers a loopback address cannot be reached. That is reported, not tried.
    if len(topology.hosts) > 1 and any(is_loopback(facts.address) for facts in topology.ranks):
        return False
    # Timing needs a barrier among all ranks, which one broken link would hang.
    result.measurements = _broken_links(pool, launch, topology)
    if result.measurements:
        return False
    if launch.device == "cuda":
        pool.call(start_nccl)
    _measure_links(run, pool, topology, progress)
    if launch.device == "cuda":
        for facts, used in zip(result.environment["ranks"], pool.call(read_nccl_log), strict=True):
            facts["nccl_transport"] = used
    return True
