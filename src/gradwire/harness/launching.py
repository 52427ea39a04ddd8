"""From the flags about ranks, and the launcher that started us, to a source of ranks."""

import importlib.util
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from gradwire.errors import UnavailableError, UsageError
from gradwire.launch.external.detect import World, detect
from gradwire.options import parsing
from gradwire.options.flags import RankFlags
from gradwire.system.imports import freeze_gc
from gradwire.units import counted, format_size, link_ports, parse_duration, parse_rate

if TYPE_CHECKING:
    from gradwire.harness.cases import PoolFactory
    from gradwire.launch.pool import LaunchConfig

_MOST_EMULATED_HOSTS = 200
# Less than even a forked rank needs for itself. Benchmarks later count their tensors too.
_LEAST_RANK_BYTES = 20 * 10**6

# Where on a Ray cluster: on as few nodes as possible, on as many, or one rank on every node.
Placement = Literal["PACK", "SPREAD", "STRICT_SPREAD"]


@dataclass(frozen=True)
class LaunchContext:
    launch: "LaunchConfig"
    home: "PoolFactory"

    def for_result(self) -> dict[str, Any]:
        facts = {
            "launcher": self.launch.launcher,
            "link_bytes_per_second": self.launch.link,
            "link_ports": self.launch.link_ports,
        }
        return facts | self.launch.emulation()


def _emulated(text: str, ranks: int | None) -> tuple[int, ...]:
    """The ranks of each host, from a number of hosts or from a list of their ranks."""
    if not re.fullmatch("[1-9][0-9]{0,4}(,[1-9][0-9]{0,4})*", text):
        raise UsageError(
            f"--emulate-hosts {text}: give a number of hosts, or each one's ranks: 3,1"
        )
    numbers = tuple(map(int, text.split(",")))
    hosts = len(numbers) if len(numbers) > 1 else numbers[0]
    if not 2 <= hosts <= _MOST_EMULATED_HOSTS:
        raise UsageError(f"--emulate-hosts {text}: use 2 to {_MOST_EMULATED_HOSTS} hosts")
    if len(numbers) == 1:
        each, extra = divmod(ranks or hosts, hosts)
        numbers = tuple(max(1, each + (host < extra)) for host in range(hosts))
    if ranks not in (None, sum(numbers)):
        raise UsageError(
            f"--emulate-hosts {text} needs {sum(numbers)} ranks, not {ranks}; change one"
        )
    return numbers


def _launcher(given: RankFlags, world: World | None, launches: int) -> str:
    own = "ray" if given.ray_address else given.launcher and given.launcher.value
    if given.ray_address and given.launcher == "local":
        raise UsageError("--ray-address needs --launcher ray; leave out --launcher local")
    if world and (own or given.emulate_hosts or launches > 1):
        flag = "--launches" if launches > 1 else "--launcher" if own else "--emulate-hosts"
        raise UsageError(
            f"{world.launcher} has started the ranks, so {flag} cannot; leave out one of the two"
        )
    if world and (given.ranks or 0) > world.size:
        raise UsageError(
            f"--ranks {given.ranks} is more than the {world.size} that {world.launcher} started; "
            "start more, or leave out --ranks"
        )
    if own == "ray" and given.emulate_hosts:
        raise UsageError("--emulate-hosts starts its own ranks; leave out --launcher ray")
    return world.launcher if world else own or "local"


def _settle(
    given: RankFlags, world: World | None, backends: list[str], launches: int, placement: Placement
) -> "LaunchConfig":
    from gradwire.launch.pool import LaunchConfig

    launcher = _launcher(given, world, launches)
    texts = [] if given.link is None else given.link.split(",")
    rates = tuple(parsing.parsed("--link", text, parse_rate) for text in texts)
    emulated = () if given.emulate_hosts is None else _emulated(given.emulate_hosts, given.ranks)
    if len(rates) not in (0, 1, len(emulated)):
        raise UsageError(f"--link has {len(rates)} rates; give one, or one per emulated host")
    if (
        rates
        and not emulated
        and (launcher == "local" or (launcher == "ray" and not given.ray_address))
    ):
        raise UsageError("one host has no link; add --emulate-hosts 2, or leave out --link")
    # An MPI that was not set up for the launcher can end the process, so it has to be asked for.
    with_mpi = launcher not in ("local", "ray", "torchrun") and (
        "mpi" in backends or (launcher == "mpirun" and not backends)
    )
    return LaunchConfig(
        ray_address=given.ray_address,
        placement=placement if given.ray_address else "PACK",
        ranks=sum(emulated) or given.ranks or (world.size if world else 2),
        timeout=parsing.parsed("--timeout", given.timeout, parse_duration),
        device=given.device.value,
        threads=given.threads,
        verbose=given.verbose,
        launcher=launcher,
        emulated=emulated,
        links=(rates * len(emulated))[: len(emulated)],
        link=rates[0] if rates and not emulated else None,
        link_ports=link_ports(given.link or ""),
        with_mpi=with_mpi and importlib.util.find_spec("mpi4py") is not None,
    )


def _check_room(ranks: int) -> None:
    """Refuses more ranks than this machine can start, before they exhaust its memory."""
    from gradwire.system.cgroup import free_memory

    if ranks * _LEAST_RANK_BYTES > (free := free_memory()):
        raise UsageError(
            f"this machine's {format_size(free)} of free memory cannot hold "
            f"{counted(ranks, 'rank')}; use fewer --ranks"
        )


def _check_gpus(ranks: int) -> None:
    import torch

    if (gpus := torch.cuda.device_count()) < ranks:
        fix = f"use --ranks {gpus}" if gpus else "install a CUDA build of torch on a GPU machine"
        raise UnavailableError(
            f"--device cuda needs a GPU for each of {counted(ranks, 'rank')}, and torch sees "
            f"{gpus}; {fix}, or use --device cpu"
        )


@contextmanager
def open_launcher(
    given: RankFlags,
    backends: list[str],
    launches: int = 1,
    placement: Placement = "PACK",
    trains: bool = False,
) -> Iterator[LaunchContext]:
    """Yields the means to start ranks. Under torchrun and the like, only rank 0 gets them."""
    from msgspec.structs import replace

    from gradwire.launch.local.fork_server import FOR_TRAINING, fork_server

    world = detect(os.environ)
    launch = _settle(given, world, backends, launches, placement)
    if not launch.verbose:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # It starts first, and so loads torch while this process does.
    forks = launch.launcher == "local" and launch.device == "cpu"
    with fork_server(FOR_TRAINING * trains) if forks else nullcontext() as address:
        launch = replace(launch, fork_server=address)
        with _home(launch, world) as home:
            yield LaunchContext(launch, home)


@contextmanager
def _home(launch: "LaunchConfig", world: World | None) -> Iterator["PoolFactory"]:
    with freeze_gc():  # only now, since these load torch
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
    if launch.device == "cuda" and not launch.ray_address:
        _check_gpus(launch.ranks)
    if not launch.ray_address:
        _check_room(launch.ranks)
    for tool in ("ip", "tc") if launch.emulated else ():
        find_tool(tool)
    yield PoolFactory(partial(ray_pool if launch.launcher == "ray" else LocalPool, launch))
