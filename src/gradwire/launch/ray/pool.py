"""Runs ranks as Ray actors, on a cluster or on an embedded Ray."""

import contextlib
import ipaddress
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch.distributed import FileStore, Store

from gradwire.comm.backends.ray import RayHost
from gradwire.comm.group import Group
from gradwire.errors import RankError, UnavailableError, WaitTimeoutError
from gradwire.launch.calls import Raised, Value, decode_reply, earliest_error, run_call
from gradwire.launch.config import START_SECONDS, LaunchConfig
from gradwire.launch.local.emulation import host_address
from gradwire.launch.pool import FAILURE_GRACE_SECONDS, Pool, timeout_error
from gradwire.launch.rank import Rank, select_interface
from gradwire.launch.ray.forking import skip_ray_cleanup_in_forks
from gradwire.launch.ray.session import ray_session
from gradwire.launch.store import connect_store, serve_store
from gradwire.system import network
from gradwire.units import counted, ranks_text

# How often a waiting call checks whether it has been aborted.
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def ray_pool(launch: LaunchConfig) -> Iterator["RayPool"]:
    """Connects to Ray, or starts an embedded one, and yields a pool of actors on it."""
    with ray_session(launch), skip_ray_cleanup_in_forks(), RayPool(launch) as pool:
        yield pool


class _Actor(RayHost):
    """Runs one rank inside a Ray actor."""

    def __init__(self) -> None:
        super().__init__()
        self._last_heartbeat = time.monotonic()

    def address(self) -> str:
        """Returns the IP address of this actor's node."""
        import ray

        # `ray start --node-ip-address` also takes a host's name, and hands that back.
        node = str(ray.util.get_node_ip_address())
        if not (resolved := network.resolve(node)):
            raise UnavailableError(f"Ray calls its node {node}, which does not resolve; give an IP")
        return resolved[0]

    def host_store(self, address: str, launch: LaunchConfig) -> tuple[str, int] | str:
        """Sets up the ranks' store, and returns its address and port, or the path of its file.

        A Ray that Gradwire started uses a file, which is in that Ray's private folder.
        """
        if launch.emulated or not launch.ray_address:  # a TCPStore would ask a name server
            return f"{tempfile.gettempdir()}/store-{secrets.token_hex(8)}"
        listener = network.listen(address)
        port: int = listener.getsockname()[1]
        self._store = serve_store(listener, launch.timeout)
        return address, port

    def init_rank(
        self,
        launch: LaunchConfig,
        index: int,
        address: str,
        master: tuple[str, int] | str,
        settings: dict[str, str],
    ) -> None:
        """Connects to the store at `master`, as `host_store` gave it, and becomes rank `index`."""
        os.environ |= settings
        store: Store
        if isinstance(master, str):
            store = FileStore(master, -1)
            store.set_timeout(timedelta(seconds=launch.timeout))
        else:
            store, _ = connect_store([master[0]], master[1], launch.timeout)
        cpu = torch.device("cpu")
        group = Group(index, launch.ranks, store, launch.timeout, cpu, address, actor=self)
        group, host = select_interface(group), launch.emulated_host(index)
        # Ray shows each actor its own GPU alone.
        self._rank = Rank(launch, group, 0, launch.threads or 1, self._heartbeat, host)

    def _heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()

    def heartbeat_age(self) -> float:
        """Returns the seconds since the running call last showed progress."""
        return time.monotonic() - self._last_heartbeat

    def run_call(self, call: bytes) -> bytes:
        self._heartbeat()
        return msgspec.msgpack.encode(run_call(self._rank, call))


class RayPool(Pool):
    """Runs each rank as a Ray actor. It must be used inside a `ray_session`.

    One placement group holds all ranks, so either all of them start or none does.
    """

    def __init__(self, launch: LaunchConfig) -> None:
        import ray

        self._ray: Any = ray
        self._actors: list[Any] = []
        self._aborted = False
        bundle = {"CPU": float(launch.threads or 1), "GPU": float(launch.device == "cuda")}
        if launch.placement == "STRICT_SPREAD":
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            fit = sum(all(node.get(kind, 0) >= n for kind, n in bundle.items()) for node in nodes)
            launch = msgspec.structs.replace(launch, ranks=max(1, fit))
        self._launch = launch
        hosts = map(launch.emulated_host, range(launch.ranks))
        bundles = [
            bundle if host is None else {**bundle, f"node:{host_address(host)}": 0.001}
            for host in hosts
        ]
        self._placement: Any = ray.util.placement_group(bundles, launch.placement)
        try:
            self._start(bundle)
        except BaseException:
            self.close(orderly=False)
            raise

    def _start(self, bundle: dict[str, float]) -> None:
        """Starts one actor in each bundle of the placement group, and joins them into a group."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        ray, launch = self._ray, self._launch
        if not self._placement.wait(launch.timeout):
            free = ray.available_resources()
            raise UnavailableError(
                f"Ray found no room for {counted(launch.ranks, 'rank')} in {launch.timeout:g} s: "
                f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are free; "
                "use fewer --ranks, or raise --timeout while the cluster grows"
            )
        actor_class = ray.remote(
            num_cpus=bundle["CPU"],
            num_gpus=bundle["GPU"],
            # The other threads answer `heartbeat_age` and the ray backend during a call.
            max_concurrency=_Actor.threads_for(launch.ranks),
            # Calls keep to one thread. malloc has an arena for each, so memory that one call
            # freed would otherwise be of no use to the next.
            concurrency_groups={"calls": 1},
        )(_Actor)
        self._actors = [
            actor_class.options(
                name=f"gradwire-{secrets.token_hex(8)}",
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, index),
            ).remote()
            for index in range(launch.ranks)
        ]
        timeout = max(START_SECONDS, launch.timeout)
        addresses = self._gather([actor.address.remote() for actor in self._actors], timeout)
        # Ranks are numbered node by node, as other launchers do.
        order = sorted(range(launch.ranks), key=lambda i: ipaddress.ip_address(addresses[i]).packed)
        self._actors, addresses = [self._actors[i] for i in order], [addresses[i] for i in order]
        (master,) = self._gather([self._actors[0].host_store.remote(addresses[0], launch)], timeout)
        settings = {k: v for k, v in os.environ.items() if k.startswith(("GLOO_", "NCCL_"))}
        inits = [
            actor.init_rank.remote(launch, index, addresses[index], master, settings)
            for index, actor in enumerate(self._actors)
        ]
        self._gather(inits, timeout)

    def _gather(self, pending: list[Any], seconds: float) -> list[Any]:
        """Returns the results of one start-up task per rank, waiting up to `seconds` for each."""
        waiting = pending
        while waiting:
            done, waiting = self._ray.wait(waiting, timeout=seconds)
            if not done:
                late = ranks_text([pending.index(ref) for ref in waiting])
                raise WaitTimeoutError(f"{late} did not start on Ray; try --verbose")
            self._get(pending.index(done[0]), done[0])
        return list(self._ray.get(pending))

    def _get(self, rank: int, ref: Any) -> Any:
        """Returns the result of a finished task, and turns Ray's errors into a RankError."""
        try:
            return self._ray.get(ref)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or f"it died ({str(error).splitlines()[0]})"
            raise RankError(f"rank {rank}: {cause}") from None

    @property
    def ended(self) -> bool:
        return not self._actors or not self._ray.is_initialized()

    def abort(self) -> None:
        """Makes a call that is running in another thread fail soon, which ends the ranks."""
        self._aborted = True

    def _wait(self, waiting: list[Any], seconds: float) -> tuple[list[Any], list[Any]]:
        """Calls `ray.wait`, but raises an error as soon as the pool has been aborted."""
        deadline = time.monotonic() + seconds
        while not self._aborted:
            left = max(0.0, deadline - time.monotonic())
            done, rest = self._ray.wait(waiting, timeout=min(left, _POLL_SECONDS))
            if done or left <= _POLL_SECONDS:
                return done, rest
        raise RankError("the ranks were ended during the call")

    def _exchange(self, call: bytes) -> list[bytes]:
        if self.ended:
            raise RankError("the ranks have ended; start new ones")
        pending = waiting = [
            actor.run_call.options(concurrency_group="calls").remote(call) for actor in self._actors
        ]
        values: dict[int, bytes] = {}
        raised: dict[int, Raised] = {}
        try:
            while waiting:
                seconds = FAILURE_GRACE_SECONDS if raised else self._launch.heartbeat_timeout
                done, waiting = self._wait(waiting, seconds)
                if not done and raised:
                    break
                if not done:
                    self._check_progress([pending.index(ref) for ref in waiting])
                    continue
                rank = pending.index(done[0])
                reply = decode_reply(self._get(rank, done[0]))
                if isinstance(reply, Value):
                    values[rank] = reply.data
                elif isinstance(reply, Raised):
                    raised[rank] = reply
            if raised:
                raise earliest_error(raised, same_clock=False)
            return [values[index] for index in sorted(values)]
        except BaseException:
            self.close(orderly=False)
            raise

    def _check_progress(self, busy: list[int]) -> None:
        """Raises a timeout error unless one of the `busy` ranks has a recent heartbeat."""
        queries = [self._actors[index].heartbeat_age.remote() for index in busy]
        answered, _ = self._ray.wait(queries, num_returns=len(queries), timeout=5)
        ages = [self._get(busy[queries.index(ref)], ref) for ref in answered]
        if any(seconds < self._launch.heartbeat_timeout for seconds in ages):
            return
        frozen = [index for index, ref in zip(busy, queries, strict=True) if ref not in answered]
        raise timeout_error(frozen, busy)

    def close(self, orderly: bool = True) -> None:
        if not self._ray.is_initialized():
            # The actors ended with the session, and `ray.kill` would start a new Ray.
            self._actors, self._placement = [], None
        while self._actors:
            self._ray.kill(self._actors.pop())
        if self._placement is not None:
            self._ray.util.remove_placement_group(self._placement)
            self._placement = None
