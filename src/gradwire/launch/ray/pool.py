"""Ranks as Ray actors, on a cluster or on an embedded Ray."""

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
from gradwire.launch.calls import Raised, Value, decode_reply, first_raised, perform
from gradwire.launch.external.rendezvous import reach_store, serve_store, with_users_interface
from gradwire.launch.local.emulation import host_address
from gradwire.launch.pool import INQUEST_SECONDS, START_SECONDS, LaunchConfig, Pool, silence
from gradwire.launch.rank import Rank
from gradwire.launch.ray.forking import forks_leave_ray_alone
from gradwire.launch.ray.session import ray_session
from gradwire.system import network
from gradwire.units import counted, ranks_text

# How often a waiting call looks whether it has been aborted.
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def ray_pool(launch: LaunchConfig) -> Iterator["RayPool"]:
    with ray_session(launch), forks_leave_ray_alone(), RayPool(launch) as pool:
        yield pool


class _Actor(RayHost):
    def __init__(self) -> None:
        super().__init__()
        self._beaten = time.monotonic()

    def address(self) -> str:
        import ray

        # `ray start --node-ip-address` also takes a host's name, and hands that back.
        given = str(ray.util.get_node_ip_address())
        if not (found := network.resolve(given)):
            raise UnavailableError(
                f"Ray calls its node {given}, which does not resolve; give an IP"
            )
        return found[0]

    def host_store(self, address: str, launch: LaunchConfig) -> tuple[str, int] | str:
        """Its address and port; or on a Ray of our own, a file in that Ray's private folder."""
        if launch.emulated or not launch.ray_address:  # a TCPStore would ask a name server
            return f"{tempfile.gettempdir()}/store-{secrets.token_hex(8)}"
        listener = network.listen(address)
        port: int = listener.getsockname()[1]
        self._hosted = serve_store(listener, launch.timeout)
        return address, port

    def seat(
        self,
        launch: LaunchConfig,
        index: int,
        own: str,
        master: tuple[str, int] | str,
        settings: dict[str, str],
    ) -> None:
        os.environ |= settings
        store: Store
        if isinstance(master, str):
            store = FileStore(master, -1)
            store.set_timeout(timedelta(seconds=launch.timeout))
        else:
            store, _ = reach_store([master[0]], master[1], launch.timeout)
        cpu = torch.device("cpu")
        group = Group(index, launch.ranks, store, launch.timeout, cpu, own, actor=self)
        group, host = with_users_interface(group), launch.emulated_host(index)
        # Ray shows each actor its own GPU alone.
        self._rank = Rank(launch, group, 0, launch.threads or 1, self._heartbeat, host)

    def _heartbeat(self) -> None:
        self._beaten = time.monotonic()

    def silent_for(self) -> float:
        return time.monotonic() - self._beaten

    def perform(self, call: bytes) -> bytes:
        self._heartbeat()
        return msgspec.msgpack.encode(perform(self._rank, call))


class RayPool(Pool):
    """Needs a `ray_session`. One placement group holds all ranks, or none starts."""

    def __init__(self, launch: LaunchConfig) -> None:
        import ray

        self._ray: Any = ray
        self._actors: list[Any] = []
        self._aborted = False
        bundle = {"CPU": float(launch.threads or 1), "GPU": float(launch.device == "cuda")}
        if launch.placement == "STRICT_SPREAD":
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            fit = sum(all(has.get(kind, 0) >= n for kind, n in bundle.items()) for has in nodes)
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
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Within

        ray, launch = self._ray, self._launch
        if not self._placement.wait(launch.timeout):
            free = ray.available_resources()
            raise UnavailableError(
                f"Ray found no room for {counted(launch.ranks, 'rank')} in {launch.timeout:g} s: "
                f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are free; "
                "use fewer --ranks, or raise --timeout while the cluster grows"
            )
        actor = ray.remote(
            num_cpus=bundle["CPU"],
            num_gpus=bundle["GPU"],
            # The other threads answer `silent_for` and the ray backend during a call.
            max_concurrency=_Actor.threads_for(launch.ranks),
            # Calls keep to one thread. malloc has an arena for each, so memory that one call
            # freed would otherwise be of no use to the next.
            concurrency_groups={"calls": 1},
        )(_Actor)
        self._actors = [
            actor.options(
                name=f"gradwire-{secrets.token_hex(8)}",
                scheduling_strategy=Within(self._placement, index),
            ).remote()
            for index in range(launch.ranks)
        ]
        start = max(START_SECONDS, launch.timeout)
        places = self._gather([each.address.remote() for each in self._actors], start)
        # Ranks are numbered node by node, as other launchers do.
        order = sorted(range(launch.ranks), key=lambda i: ipaddress.ip_address(places[i]).packed)
        self._actors, places = [self._actors[i] for i in order], [places[i] for i in order]
        (master,) = self._gather([self._actors[0].host_store.remote(places[0], launch)], start)
        settings = {k: v for k, v in os.environ.items() if k.startswith(("GLOO_", "NCCL_"))}
        seats = [
            each.seat.remote(launch, index, places[index], master, settings)
            for index, each in enumerate(self._actors)
        ]
        self._gather(seats, start)

    def _gather(self, pending: list[Any], seconds: float) -> list[Any]:
        waiting = pending
        while waiting:
            done, waiting = self._ray.wait(waiting, timeout=seconds)
            if not done:
                late = ranks_text([pending.index(each) for each in waiting])
                raise WaitTimeoutError(f"{late} did not start on Ray; try --verbose")
            self._get(pending.index(done[0]), done[0])
        return list(self._ray.get(pending))

    def _get(self, rank: int, done: Any) -> Any:
        try:
            return self._ray.get(done)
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
        """Does as `ray.wait`, but raises an error once the pool has been aborted."""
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
            actor.perform.options(concurrency_group="calls").remote(call) for actor in self._actors
        ]
        values: dict[int, bytes] = {}
        raised: dict[int, Raised] = {}
        try:
            while waiting:
                seconds = INQUEST_SECONDS if raised else self._launch.patience
                done, waiting = self._wait(waiting, seconds)
                if not done and raised:
                    break
                if not done:
                    self._check_progress([pending.index(each) for each in waiting])
                    continue
                reply = decode_reply(self._get(pending.index(done[0]), done[0]))
                if isinstance(reply, Value):
                    values[pending.index(done[0])] = reply.data
                elif isinstance(reply, Raised):
                    raised[pending.index(done[0])] = reply
            if raised:
                raise first_raised(raised, one_clock=False)
            return [values[index] for index in sorted(values)]
        except BaseException:
            self.close(orderly=False)
            raise

    def _check_progress(self, busy: list[int]) -> None:
        asked = [self._actors[index].silent_for.remote() for index in busy]
        answered, _ = self._ray.wait(asked, num_returns=len(asked), timeout=5)
        silences = [self._get(busy[asked.index(each)], each) for each in answered]
        if any(seconds < self._launch.patience for seconds in silences):
            return
        frozen = [index for index, each in zip(busy, asked, strict=True) if each not in answered]
        raise silence(frozen, busy)

    def close(self, orderly: bool = True) -> None:
        if not self._ray.is_initialized():
            # The actors ended with the session, and `ray.kill` would start a new Ray.
            self._actors, self._placement = [], None
        while self._actors:
            self._ray.kill(self._actors.pop())
        if self._placement is not None:
            self._ray.util.remove_placement_group(self._placement)
            self._placement = None
