"""The backend beside Gloo, through torch.distributed itself, taken in turns.

    torchrun --standalone --nproc-per-node 2 benchmarks/backend.py [calls] [wait] [MODEL ...]

`make bench PARTS=backend-hosts` runs `across_hosts`, with one rank on each of two emulated hosts.

A figure is the median of the slowest rank's times. Inputs are rewritten before each sample, and
results are checked. Gloo gets the faster of one and two connections per pair.
"""

import gc
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import gradwire.backend  # noqa: F401
from gradwire.launch.rank import Rank
from gradwire.models.builtin import MODULES
from gradwire.units import format_size

# What to do before the clock starts, what to time, and whether the result is right.
Case = tuple[Callable[[], object], Callable[[], object], Callable[[], bool]]

INPUTS = {"mlp": (64, 784), "mlp-small": (64, 784), "transformer": (1, 128, 512)}
IMAGE = (1, 3, 224, 224)
# DDP that sends nothing, which no backend can beat.
FLOOR = "no exchange"


class Nothing(dist.ProcessGroup):
    def allreduce(self, tensors: Any, opts: Any) -> None:
        pass


def compare(title: str, cases: dict[str, Case], rounds: int, turn: int = 1, calls: int = 1) -> str:
    """Times the cases in turns, and returns a line that sets ours beside the fastest other."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for number in range(-3, rounds):  # DDP rebuilds its buckets in its second step
        for name in random.Random(number).sample([*cases], len(cases)):
            prepare, run, right = cases[name]
            for _ in range(turn):
                prepare()
                dist.barrier()
                dist.barrier()
                start = time.perf_counter()
                run()
                seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
                assert right(), f"{name} gave a wrong result in {title}"
                times[name] += [seconds.item() / calls] * (number >= 0)
    medians = {name: statistics.median(each) for name, each in times.items()}
    ours, floor = medians.pop("gradwire"), medians.pop(FLOOR, None)
    rival = min(medians, key=medians.__getitem__)
    line = (
        f"{title:24} gradwire {1e3 * ours:9.4f} ms   {rival:12} {1e3 * medians[rival]:9.4f} ms"
        f"   {medians[rival] / ours:5.2f}x"
    )
    if floor:
        line += f"   ({FLOOR} {1e3 * floor:.2f} ms, {medians[rival] / floor:.2f}x)"
    return line


def race(title: str, cases: dict[str, Case], rounds: int, turn: int = 1, calls: int = 1) -> None:
    line = compare(title, cases, rounds, turn, calls)
    if dist.get_rank() == 0:
        print(line, flush=True)


def all_reduce(group: Any, nbytes: int, calls: int = 1) -> Case:
    rows = torch.empty(calls, nbytes // 4)
    tensors, expected = [*rows], 1 if isinstance(group, Nothing) else dist.get_world_size()

    def run() -> None:
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)

    return partial(rows.fill_, 1), run, lambda: rows.min() == rows.max() == expected


def others(group: Any, nbytes: int) -> Iterator[tuple[str, Case]]:
    """`nbytes` is the whole: what all-gather gives, and what reduce-scatter takes."""
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, share = torch.empty(nbytes // 4), torch.empty(nbytes // 4 // size)
    total = size * (size - 1) // 2

    def prepare() -> None:
        whole.fill_(rank)
        share.fill_(rank)

    gather = partial(dist.all_gather_single, whole, share, group)
    scatter = partial(dist.reduce_scatter_single, share, whole, group=group)
    yield "all-gather", (prepare, gather, lambda: whole.view(size, -1).amax(1).sum() == total)
    yield "reduce-scatter", (prepare, scatter, lambda: share.min() == share.max() == total)
    yield "broadcast", (prepare, partial(dist.broadcast, whole, 0, group), lambda: not whole.any())


def training(group: Any, name: str, exchanges: bool = True) -> Case:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(MODULES[name](), process_group=group)
    if not exchanges:
        model.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(dist.get_rank())
    inputs = torch.empty(INPUTS.get(name, IMAGE))

    def step() -> None:
        optimizer.zero_grad()
        outputs = model(inputs).flatten(0, -2)
        nn.functional.cross_entropy(outputs, torch.randint(10, (len(outputs),))).backward()
        optimizer.step()

    def agree() -> bool:
        first = next(model.parameters()).detach()
        dist.broadcast(theirs := first.clone(), 0)
        return torch.equal(first, theirs) == exchanges or not dist.get_rank()

    return inputs.normal_, step, agree


def calls(groups: dict[str, Any]) -> None:
    nothing = Nothing(dist.get_rank(), dist.get_world_size())
    small = {"gradwire": groups["gradwire"], "no operation": nothing}
    race("all-reduce 1 KiB", {k: all_reduce(g, 1024, 32) for k, g in small.items()}, 40, 10, 32)
    for title, nbytes in (("1 MiB", 2**20), ("16 MiB", 2**24), ("100 MB", 10**8)):
        cases = {name: all_reduce(group, nbytes) for name, group in groups.items()}
        race(f"all-reduce {title}", cases, 20, 3)
    rest = {name: dict(others(group, 2**24)) for name, group in groups.items()}
    for title in rest["gradwire"]:
        race(f"{title} 16 MiB", {name: each[title] for name, each in rest.items()}, 20, 3)


def ddp(groups: dict[str, Any], name: str) -> None:
    gc.collect()  # VGG-16 takes 3 GB per rank and backend
    cases = {backend: training(group, name) for backend, group in groups.items()}
    if "mlp" in name:
        cases[FLOOR] = training(dist.group.WORLD, name, exchanges=False)
    race(f"DDP {name}", cases, 30 if "mlp" in name else 8, 10 if "small" in name else 1)


def wait() -> None:
    for asynchronous in (False, True):
        dist.barrier()
        time.sleep(5 * (dist.get_rank() == 1))
        before = time.process_time()
        if work := dist.all_reduce(torch.ones(256), async_op=asynchronous):
            work.wait()
        if dist.get_rank() == 0:
            share = (time.process_time() - before) / 5
            print(f"waiting 5 s, async_op={asynchronous}: {share:.2%} of a core", flush=True)


def connect(**where: Any) -> dict[str, Any]:
    """Returns our group, and Gloo's with one and with two connections per pair."""
    interface = os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gradwire", **where)
    groups = {"gradwire": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    os.environ["GLOO_SOCKET_IFNAME"] = f"{interface},{interface}"
    groups["gloo, twice"] = dist.new_group(backend="gloo")
    return groups


def across_hosts(rank: Rank, rounds: int = 20) -> list[str]:
    """Compares `dist.all_reduce` on the ranks of a pool, and returns a line for each size."""
    group = rank.group
    groups = connect(store=group.with_prefix("torch").store, rank=group.rank, world_size=group.size)
    lines = []
    for nbytes, repeats in ((2**10, 32), (2**20, 1), (2**24, 1), (2**26, 1)):
        cases = {name: all_reduce(each, nbytes, repeats) for name, each in groups.items()}
        lines.append(compare(f"all-reduce {format_size(nbytes)}", cases, rounds, 3, repeats))
    dist.destroy_process_group()
    return lines


def main(chosen: list[str]) -> None:
    groups = connect()
    for name in chosen:
        if name in MODULES:
            ddp(groups, name)
        else:
            calls(groups) if name == "calls" else wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:] or ["calls", "wait", *MODULES])
