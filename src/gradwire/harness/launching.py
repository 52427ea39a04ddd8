"""Starts a run from the flags about ranks, and from any launcher that started this process."""

import importlib.util
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from gradwire.errors import UnavailableError, UsageError
from gradwire.launch.config import LaunchConfig
from gradwire.launch.external.detect import World, detect
from gradwire.options import outputs, parsing
from gradwire.options.flags import BenchFlags, RankFlags
from gradwire.system.imports import freeze_gc
from gradwire.units import counted, format_size, link_ports, parse_duration, parse_rate

if TYPE_CHECKING:
    from gradwire.harness.cases import PoolFactory
    from gradwire.harness.run import Run

# Even a forked rank needs more than this for itself. Benchmarks later count their tensors too.
_MIN_RANK_BYTES = 20 * 10**6

# How to place ranks on a Ray cluster: on as few nodes as possible, on as many, or one on each.
Placement = Literal["PACK", "SPREAD", "STRICT_SPREAD"]


def _choose_launcher(flags: RankFlags, world: World | None, launches: int) -> str:
    """Returns the launcher's name, and refuses flags that contradict it.

    `world` is the job of the external launcher that started this process, if one did.
    """
    asked = "ray" if flags.ray_address else flags.launcher and flags.launcher.value
    if flags.ray_address and flags.launcher == "local":
        raise UsageError("--ray-address needs --launcher ray; leave out --launcher local")
    if world and (asked or flags.emulate_hosts or launches > 1):
        flag = "--launches" if launches > 1 else "--launcher" if asked else "--emulate-hosts"
        raise UsageError(
            f"{world.launcher} has started the ranks, so {flag} cannot; leave out one of the two"
        )
    if world and (flags.ranks or 0) > world.size:
        raise UsageError(
            f"--ranks {flags.ranks} is more than the {world.size} that {world.launcher} started; "
            "start more, or leave out --ranks"
        )
    if asked == "ray" and flags.emulate_hosts:
        raise UsageError("--emulate-hosts starts its own ranks; leave out --launcher ray")
    return world.launcher if world else asked or "local"


def _launch_config(
    flags: RankFlags, world: World | None, mpi: bool | None, launches: int, placement: Placement
) -> LaunchConfig:
    """Checks the flags about ranks, and returns them as a `LaunchConfig`.

    `mpi` says whether the mpi backend is to run. With None, it runs if mpirun started the ranks.
    """
    launcher = _choose_launcher(flags, world, launches)
    texts = [] if flags.link is None else flags.link.split(",")
    rates = tuple(parsing.parsed("--link", text, parse_rate) for text in texts)
    emulated = (
        parsing.emulated_hosts(flags.emulate_hosts, flags.ranks) if flags.emulate_hosts else ()
    )
    if len(rates) not in (0, 1, len(emulated)):
        raise UsageError(f"--link has {len(rates)} rates; give one, or one per emulated host")
    on_this_host = launcher == "local" or (launcher == "ray" and not flags.ray_address)
    if rates and not emulated and on_this_host:
        raise UsageError("one host has no link; add --emulate-hosts 2, or leave out --link")
    # An MPI that was not set up for the launcher can end the process, so it has to be asked for.
    wanted = launcher == "mpirun" if mpi is None else mpi
    with_mpi = wanted and launcher not in ("local", "ray", "torchrun")
    return LaunchConfig(
        ray_address=flags.ray_address,
        placement=placement if flags.ray_address else "PACK",
        ranks=sum(emulated) or flags.ranks or (world.size if world else 2),
        timeout=parsing.parsed("--timeout", flags.timeout, parse_duration),
        device=flags.device.value,
        threads=flags.threads,
        verbose=flags.verbose,
        launcher=launcher,
        emulated=emulated,
        links=(rates * len(emulated))[: len(emulated)],
        link=rates[0] if rates and not emulated else None,
        link_ports=link_ports(flags.link or ""),
        with_mpi=with_mpi and importlib.util.find_spec("mpi4py") is not None,
    )


def _check_machine(launch: LaunchConfig) -> None:
    """Refuses more ranks than this machine has GPUs or memory for, before any of them starts."""
    import torch

    from gradwire.system.cgroup import free_memory

    ranks = counted(launch.ranks, "rank")
    if launch.device == "cuda" and (gpus := torch.cuda.device_count()) < launch.ranks:
        fix = f"use --ranks {gpus}" if gpus else "install a CUDA build of torch on a GPU machine"
        raise UnavailableError(
            f"--device cuda needs a GPU for each of {ranks}, and torch sees {gpus}; {fix}, or use "
            "--device cpu"
        )
    if launch.ranks * _MIN_RANK_BYTES > (free := free_memory()):
        raise UsageError(
            f"this machine's {format_size(free)} of free memory cannot hold {ranks}; use fewer "
            "--ranks"
        )


@contextmanager
def start_run(
    rank_flags: RankFlags,
    flags: BenchFlags,
    placement: Placement = "PACK",
    *,
    trains: bool = False,
    mpi_by_default: bool = True,
    files: Mapping[str, Path | None] | None = None,
    model: str | None = None,
    inputs: Sequence[Path] = (),
) -> Iterator["Run"]:
    """Checks a benchmark's flags and output files, loads torch, and yields the run.

    Under an external launcher such as torchrun, only rank 0 gets the run. The other ranks serve
    its calls, and then exit.

    `trains` has the fork server also import what training needs. `mpi_by_default` says whether the
    mpi backend runs when no backend is named. `files` are the outputs other than `--out`, by flag.
    None of them may replace the file of `model`, or one of the `inputs`.
    """
    from gradwire.launch.local.fork_server import FOR_TRAINING, fork_server

    if flags.budget is not None and flags.iters is not None:
        raise UsageError("--iters runs exactly, so --budget would do nothing; give one of them")
    started, world = time.monotonic(), detect(os.environ)
    mpi = None if mpi_by_default and not flags.backend else "mpi" in (flags.backend or ())
    launch = _launch_config(rank_flags, world, mpi, flags.launches, placement)
    if not launch.verbose:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # The fork server starts first, so that it loads torch while this process does.
    forks = launch.launcher == "local" and launch.device == "cpu"
    with fork_server(FOR_TRAINING * trains) if forks else nullcontext() as address:
        launch = replace(launch, fork_server=address)
        with _main_pool(launch, world) as main_pool:
            from gradwire.harness.run import Run

            named = {"--out": rank_flags.out, **(files or {})}
            checked = outputs.checked_outputs(named, model, flags.logdir, inputs)
            yield Run(launch, main_pool, flags, dict(zip(named, checked, strict=True)), started)


@contextmanager
def _main_pool(launch: LaunchConfig, world: World | None) -> Iterator["PoolFactory"]:
    """Yields the factory of the main pool: external ranks, Ray actors or local processes."""
    with freeze_gc():  # these are imported late, because they load torch
        from gradwire.harness.cases import PoolFactory
        from gradwire.launch.external.pool import join
        from gradwire.launch.local.emulation import find_tool
        from gradwire.launch.local.pool import LocalPool
        from gradwire.launch.ray.pool import ray_pool

    if world:
        if world.rank:  # so that the launcher can end this rank in the middle of any call
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        pool = join(world, launch)
        if pool is None:
            sys.exit(0)
        with pool:
            yield PoolFactory.holding(pool)
        return
    if not launch.ray_address:
        _check_machine(launch)
    for tool in ("ip", "tc") if launch.emulated else ():
        find_tool(tool)
    yield PoolFactory(partial(ray_pool if launch.launcher == "ray" else LocalPool, launch))
