"""Compares the gradwire backend with Gloo through torch.distributed, timing them in turns.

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

# Three functions: one to call before the clock starts, one to time, and one to check the result.
Case = tuple[Callable[[], object], Callable[[], object], Callable[[], bool]]

INPUTS = {"mlp": (64, 784), "mlp-small": (64, 784), "transformer": (1, 128, 512)}
IMAGE = (1, 3, 224, 224)
# The name of the case in which DDP sends nothing, which no backend can beat.
FLOOR = "no exchange"


class NoOpGroup(dist.ProcessGroup):
    """Does nothing, and so shows what a call into a Python process group costs by itself."""

    def allreduce(self, tensors: Any, opts: Any) -> None:
        pass


def compare(title: str, cases: dict[str, Case], rounds: int, turn: int = 1, calls: int = 1) -> str:
    """Times the cases in turns, and returns a line that compares ours with the fastest other.

    In each round a case takes `turn` samples in a row, and a sample makes `calls` calls.
    """
    times: dict[str, list[float]] = {name: [] for name in cases}
    for number in range(-3, rounds):  # Warms up, as DDP rebuilds its buckets in step 2.
        for name in random.Random(number).sample([*cases], len(cases)):
            prepare, run, is_correct = cases[name]
            for _ in range(turn):
                prepare()
                dist.barrier()
                dist.barrier()
                start = time.perf_counter()
                run()
                seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
                assert is_correct(), f"{name} gave a wrong result in {title}"
                if number >= 0:
                    times[name].append(seconds.item() / calls)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    ours, floor = medians.pop("gradwire"), medians.pop(FLOOR, None)
    fastest = min(medians, key=medians.__getitem__)
    line = (
        f"{title:24} gradwire {1e3 * ours:9.4f} ms   {fastest:12} {1e3 * medians[fastest]:9.4f} ms"
        f"   {medians[fastest] / ours:5.2f}x"
    )
    if floor:
        line += f"   ({FLOOR} {1e3 * floor:.2f} ms, {medians[fastest] / floor:.2f}x)"
    return line


def report(title: str, cases: dict[str, Case], rounds: int, turn: int = 1, calls: int = 1) -> None:
    """Runs `compare`, and prints its line on rank 0."""
    line = compare(title, cases, rounds, turn, calls)
    if dist.get_rank() == 0:
        print(line, flush=True)


def all_reduce_case(group: Any, nbytes: int, calls: int = 1) -> Case:
    """Returns a case that all-reduces `calls` separate tensors of `nbytes` each."""
    rows = torch.empty(calls, nbytes // 4)
    tensors, expected = [*rows], 1 if isinstance(group, NoOpGroup) else dist.get_world_size()

    def run() -> None:
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)

    return partial(rows.fill_, 1), run, lambda: rows.min() == rows.max() == expected


def other_cases(group: Any, nbytes: int) -> Iterator[tuple[str, Case]]:
    """Yields a named case for each collective besides all-reduce, and for one message.

    `nbytes` is the size of the whole tensor, which all-gather gives and reduce-scatter takes.
    """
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
    got = torch.empty_like(whole)
    exchange = partial(dist.all_to_all_single, got, whole, group=group)
    yield "all-to-all", (prepare, exchange, lambda: got.view(size, -1).amin(1).sum() == total)
    reduce = partial(dist.reduce, whole, 0, group=group)
    yield "reduce", (prepare, reduce, lambda: rank or whole.min() == whole.max() == total)

    def send_to_rank_1() -> None:
        if rank < 2:
            (dist.recv if rank else dist.send)(whole, 1 - rank, group)

    yield "send and receive", (prepare, send_to_rank_1, lambda: rank > 1 or not whole.any())


def training_case(group: Any, name: str, exchanges: bool = True) -> Case:
    """Returns a case that takes one DDP step. Without `exchanges`, no gradients are sent."""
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

    def replicas_as_expected() -> bool:
        first = next(model.parameters()).detach()
        dist.broadcast(theirs := first.clone(), 0)
        return torch.equal(first, theirs) == exchanges or not dist.get_rank()

    return inputs.normal_, step, replicas_as_expected


def report_collectives(groups: dict[str, Any]) -> None:
    """Prints a comparison for each collective and size."""
    no_op = NoOpGroup(dist.get_rank(), dist.get_world_size())
    small = {"gradwire": groups["gradwire"], "no operation": no_op}
    report(
        "all-reduce 1 KiB", {k: all_reduce_case(g, 1024, 32) for k, g in small.items()}, 40, 10, 32
    )
    for title, nbytes in (("1 MiB", 2**20), ("16 MiB", 2**24), ("100 MB", 10**8)):
        cases = {name: all_reduce_case(group, nbytes) for name, group in groups.items()}
        report(f"all-reduce {title}", cases, 20, 3)
    rest = {name: dict(other_cases(group, 2**24)) for name, group in groups.items()}
    for title in rest["gradwire"]:
        report(f"{title} 16 MiB", {name: cases[title] for name, cases in rest.items()}, 20, 3)


def report_ddp(groups: dict[str, Any], name: str) -> None:
    """Prints a comparison of DDP steps of the built-in model `name`."""
    gc.collect()  # VGG-16 takes 3 GB per rank and backend.
    cases = {backend: training_case(group, name) for backend, group in groups.items()}
    if "mlp" in name:
        cases[FLOOR] = training_case(dist.group.WORLD, name, exchanges=False)
    report(f"DDP {name}", cases, 30 if "mlp" in name else 8, 10 if "small" in name else 1)


def report_waiting() -> None:
    """Prints the share of a core that rank 0 uses while it waits 5 s for rank 1."""
    for asynchronous in (False, True):
        dist.barrier()
        time.sleep(5 if dist.get_rank() == 1 else 0)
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
        cases = {name: all_reduce_case(g, nbytes, repeats) for name, g in groups.items()}
        lines.append(compare(f"all-reduce {format_size(nbytes)}", cases, rounds, 3, repeats))
    dist.destroy_process_group()
    return lines


def main(chosen: list[str]) -> None:
    groups = connect()
    for name in chosen:
        if name in MODULES:
            report_ddp(groups, name)
        elif name == "calls":
            report_collectives(groups)
        else:
            report_waiting()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:] or ["calls", "wait", *MODULES])
