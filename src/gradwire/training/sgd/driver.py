"""Defines `DistributedSGD`, which runs in the user's process and sends calls to the ranks."""

import os
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.errors import GradwireError, UnavailableError, UsageError
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.ray.pool import ray_pool
from gradwire.system.files import user_path
from gradwire.training.plan import Plan, check_plan
from gradwire.training.replica import Replica
from gradwire.training.sgd import checkpoints, worker
from gradwire.training.sgd.pool_thread import PoolThread
from gradwire.training.shards import SHARD_BYTES
from gradwire.training.strategies.registry import STRATEGIES

T = TypeVar("T")

_DEFAULT_STRATEGY = "ps"


def _can_pickle(function: object) -> bool:
    try:
        cloudpickle.dumps(function)
    except Exception:
        return False
    return True


def _pickled(function: object, name: str) -> bytes:
    """Returns the pickled function, or raises a UsageError about the argument called `name`."""
    if not callable(function):
        raise UsageError(f"{name} must be a function, not {type(function).__name__}")
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:  # the objects that it refers to may raise any kind of error
        if _can_pickle(function):
            raise  # a signal handler raised it, and the caller expects it as it is
        raise UsageError(
            f"{name} cannot be sent to the workers ({error}); make such things inside it"
        ) from None


def _resolve_plan(plan: Plan | None, strategy: str, shard_bytes: int, inside: str) -> Plan:
    """Returns the plan that the arguments describe. Raises if they contradict a given plan."""
    check_plan(plan)
    if plan is None:
        plan = Plan(strategy=strategy, bucket_bytes=shard_bytes)
    other_strategy = strategy not in (_DEFAULT_STRATEGY, plan.strategy)
    if other_strategy or shard_bytes not in (SHARD_BYTES, plan.bucket_bytes):
        raise UsageError("the plan sets the strategy and the shards' size; leave those out")
    if inside != "simple" and "all_reduce_alg" not in STRATEGIES[plan.strategy].options:
        warnings.warn(f"all_reduce_alg has no effect on the strategy {plan.strategy}", stacklevel=3)
    return plan


class DistributedSGD:
    """Runs synchronous data-parallel training on local processes, or on Ray given `ray_address`.

    `model_creator(worker, device)` returns a `Replica`, and is called once for each device, in that
    device's process. Leaving the `with` block ends all these processes.

    Threads and signal handlers may call it, and their calls run one at a time. Ctrl-C ends the
    caller's wait, while the workers finish the call and keep running.
    """

    def __init__(
        self,
        model_creator: Callable[[int, int], Replica],
        num_workers: int = 2,
        devices_per_worker: int = 1,
        gpu: bool = False,
        strategy: str = _DEFAULT_STRATEGY,
        grad_shard_bytes: int = SHARD_BYTES,
        all_reduce_alg: str = "simple",
        *,
        plan: Plan | None = None,
        ray_address: str | None = None,
    ) -> None:
        counts = {"num_workers": num_workers, "devices_per_worker": devices_per_worker}
        for name, count in counts.items():
            if type(count) is not int or count < 1:
                raise UsageError(f"{name} is {count!r}; give a whole number of 1 or more")
        self._ranks, self._devices = num_workers * devices_per_worker, devices_per_worker
        plan = _resolve_plan(plan, strategy, grad_shard_bytes, all_reduce_alg)
        parse_spec(plan.algorithm, self._ranks)
        parse_spec(all_reduce_alg, devices_per_worker)
        creator = _pickled(model_creator, "model_creator")
        is_local = ray_address in (None, "local")
        if gpu and is_local and (gpus := torch.cuda.device_count()) < self._ranks:
            raise UnavailableError(
                f"gpu=True needs {self._ranks} GPUs, and torch sees {gpus}; use fewer, or gpu=False"
            )
        launch = LaunchConfig(
            ranks=self._ranks,
            timeout=dist.default_pg_timeout.total_seconds(),
            device="cuda" if gpu else "cpu",
            verbose=True,  # shows what the user's code prints
            launcher="ray" if ray_address else "local",
            ray_address=None if is_local else ray_address,
        )
        path = [os.fspath(Path(each).absolute()) for each in sys.path] if is_local else []
        arguments = (creator, path, plan, devices_per_worker, all_reduce_alg)
        self._shared_weights_blocks = 0
        self._thread = PoolThread(ray_pool(launch) if ray_address else LocalPool(launch))
        # This runs only once: on leaving the block, on garbage collection or at exit.
        self._close = weakref.finalize(self, self._thread.close)
        try:
            self._thread.run(lambda pool: pool.call(worker.create, *arguments))
        except BaseException:
            self._close()
            raise

    def step(self, fetch_stats: bool = False) -> dict[str, float] | None:
        """Takes one step on every replica. With `fetch_stats`, returns `{"loss": mean}`."""
        if self._shared_weights_blocks:
            raise UsageError("step() would train the shared weights; leave their block first")
        fetch_loss = bool(fetch_stats)
        losses = self._thread.run(lambda pool: pool.call(worker.step, fetch_loss))
        return {"loss": sum(losses) / len(losses)} if fetch_loss else None

    def warmup(self) -> None:
        """Touches every buffer and connection. It changes no weight and takes no batch."""
        self._thread.run(lambda pool: pool.call(worker.warm_up))

    def _apply(self, fn: Callable[[Replica], T], every: int) -> list[T]:
        """Returns `fn(replica)` from every rank that is a multiple of `every`."""
        function = worker.in_parts(_pickled(fn, "fn"))
        replies = self._thread.run(lambda pool: pool.call(worker.apply, function, every))
        return [*map(pickle.loads, worker.values_of(replies))]

    def foreach_model(self, fn: Callable[[Replica], T]) -> list[T]:
        """Returns `fn(replica)` for every replica, ordered by worker and then by device."""
        return self._apply(fn, 1)

    def for_model(self, fn: Callable[[Replica], T]) -> T:
        """Returns `fn(replica)` for the first replica."""
        return self._apply(fn, self._ranks)[0]

    def foreach_worker(self, fn: Callable[[Replica], T]) -> list[T]:
        """Returns `fn(replica)` for the first replica of each worker."""
        return self._apply(fn, self._devices)

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Makes every replica hold the shared weights inside the block, to evaluate them.

        It matters only for `diloco`, whose replicas otherwise hold their worker's own weights.
        """

        def leave() -> None:
            self._shared_weights_blocks -= 1
            worker.values_of(self._thread.run(lambda pool: pool.call(worker.leave_shared_weights)))

        self._shared_weights_blocks += 1
        try:
            self._thread.run(lambda pool: pool.call(worker.enter_shared_weights))
            yield
        except BaseException:
            with suppress(GradwireError):  # the first error may have ended the workers
                leave()
            raise
        leave()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes one file on this machine, and replaces an old one only when it is whole."""
        file = user_path(os.fspath(path)).absolute()  # the working folder may change meanwhile
        self._thread.run(lambda pool: checkpoints.save(pool, file))

    def restore_checkpoint(self, path: str | os.PathLike[str]) -> int:
        """Loads a checkpoint on every replica. Returns the number of steps that had been taken."""
        # Opened here, where Ctrl-C can end the wait for a pipe or a slow network disk.
        file = checkpoints.open_to_restore(user_path(os.fspath(path)))
        return self._thread.run(lambda pool: checkpoints.restore(pool, file))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
