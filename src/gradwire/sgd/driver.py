"""The user's end of DistributedSGD."""

import os
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from gradwire.errors import RankError, UnavailableError, UsageError
from gradwire.launch.local import LocalPool
from gradwire.launch.pool import Launch, Pool
from gradwire.launch.ray import ray_pool
from gradwire.plan.plan import Plan, check_plan
from gradwire.plan.shards import SHARD_BYTES
from gradwire.plan.spec import parse_spec
from gradwire.sgd import remote
from gradwire.sync.replica import Replica
from gradwire.system.files import check_writable, user_path, write_whole

T = TypeVar("T")


def _pickled(function: object, name: str) -> bytes:
    if not callable(function):
        raise UsageError(f"{name} must be a function, not {type(function).__name__}")
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:  # whatever it refers to may refuse in its own way
        raise UsageError(
            f"{name} cannot be sent to the workers ({error}); make such things inside it"
        ) from None


def _values(answers: list[remote.Answer]) -> list[bytes]:
    for rank, answer in enumerate(answers):
        if answer.refusal:
            raise UsageError(answer.refusal)
        if answer.trace:
            raise RankError(f"rank {rank}: {answer.trace}")
    return [b"".join(answer.parts) for answer in answers if answer.parts]


def _plan_of(plan: Plan | None, strategy: str, shard_bytes: int, inside: str) -> Plan:
    check_plan(plan)
    if plan is None:
        plan = Plan(strategy=strategy, bucket_bytes=shard_bytes)
    elif strategy not in ("ps", plan.strategy) or shard_bytes not in (
        SHARD_BYTES,
        plan.bucket_bytes,
    ):
        raise UsageError("the plan sets the strategy and the shards' size; leave those out")
    if inside != "simple" and plan.strategy != "simple":
        warnings.warn(f"all_reduce_alg has no effect on the strategy {plan.strategy}", stacklevel=3)
    return plan


class DistributedSGD:
    """Synchronous data-parallel training on local processes, or on Ray given `ray_address`.

    `model_creator(worker, device)` returns a `Replica`, and is called once for each device, in
    that device's process. Leaving the `with` block ends them all.
    """

    def __init__(
        self,
        model_creator: Callable[[int, int], Replica],
        num_workers: int = 2,
        devices_per_worker: int = 1,
        gpu: bool = False,
        strategy: str = "ps",
        grad_shard_bytes: int = SHARD_BYTES,
        all_reduce_alg: str = "simple",
        *,
        plan: Plan | None = None,
        ray_address: str | None = None,
    ) -> None:
        for name, count in (
            ("num_workers", num_workers),
            ("devices_per_worker", devices_per_worker),
        ):
            if type(count) is not int or count < 1:
                raise UsageError(f"{name} is {count!r}; give a whole number of 1 or more")
        self._ranks, self._devices = num_workers * devices_per_worker, devices_per_worker
        plan = _plan_of(plan, strategy, grad_shard_bytes, all_reduce_alg)
        parse_spec(plan.algorithm, self._ranks)
        parse_spec(all_reduce_alg, devices_per_worker)
        creator = _pickled(model_creator, "model_creator")
        here = ray_address in (None, "local")
        if gpu and here and (gpus := torch.cuda.device_count()) < self._ranks:
            raise UnavailableError(
                f"gpu=True needs {self._ranks} GPUs, and torch sees {gpus}; use fewer, or gpu=False"
            )
        launch = Launch(
            ranks=self._ranks,
            timeout=dist.default_pg_timeout.total_seconds(),
            device="cuda" if gpu else "cpu",
            verbose=True,  # what the user's code prints
            launcher="ray" if ray_address else "local",
            ray_address=None if here else ray_address,
        )
        exits = ExitStack()
        self._close = weakref.finalize(self, exits.close)
        try:
            self._pool: Pool = exits.enter_context(self._start(launch))
            path = [os.fspath(Path(each).absolute()) for each in sys.path] if here else []
            self._pool.call(remote.create, creator, path, plan, devices_per_worker, all_reduce_alg)
        except BaseException:
            self._close()
            raise

    @staticmethod
    def _start(launch: Launch) -> Any:
        return ray_pool(launch) if launch.launcher == "ray" else LocalPool(launch)

    def step(self, fetch_stats: bool = False) -> dict[str, float] | None:
        """One step on every replica. The stats are `{"loss": their mean}`."""
        losses = self._pool.call(remote.step, bool(fetch_stats))
        return {"loss": sum(losses) / len(losses)} if fetch_stats else None

    def warmup(self) -> None:
        """Touches every buffer and connection. It changes no weight and takes no batch."""
        self._pool.call(remote.warm_up)

    def _apply(self, fn: Callable[[Replica], T], every: int) -> list[T]:
        answers = self._pool.call(remote.apply, remote.in_parts(_pickled(fn, "fn")), every)
        return [*map(pickle.loads, _values(answers))]

    def foreach_model(self, fn: Callable[[Replica], T]) -> list[T]:
        """`fn(replica)` for every replica, by worker and then device."""
        return self._apply(fn, 1)

    def for_model(self, fn: Callable[[Replica], T]) -> T:
        """`fn(replica)` for the first."""
        return self._apply(fn, self._ranks)[0]

    def foreach_worker(self, fn: Callable[[Replica], T]) -> list[T]:
        """`fn(replica)` for the first of each worker."""
        return self._apply(fn, self._devices)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes one file on this machine, and replaces an old one only when it is whole."""
        file = user_path(os.fspath(path))
        check_writable(file, "the checkpoint")
        own_states = _values(self._pool.call(remote.own_state))
        (data,) = _values(self._pool.call(remote.save, own_states))
        write_whole(file, data)

    def restore_checkpoint(self, path: str | os.PathLike[str]) -> int:
        """Returns the number of steps that had been taken."""
        file = user_path(os.fspath(path))
        try:
            parts = remote.in_parts(file.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}; check the path") from None
        _values(self._pool.call(remote.check, parts, str(file)))
        return self._pool.call(remote.restore)[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
