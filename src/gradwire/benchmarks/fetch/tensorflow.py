"""Implements the `tf-grpc` backend. TensorFlow has no send or receive, so its cases are graphs.

Each of the two ranks runs a tf.distribute server. The fetcher's session drives both, also to
rewrite and check the variables where they are. They hold memory only during their sample.
"""

import os
import secrets
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch

from gradwire.comm.store import StoreAllGather
from gradwire.errors import UnavailableError
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Operation
from gradwire.launch.rank import Rank
from gradwire.system import network
from gradwire.system.imports import freeze_gc, missing

EXPOSURE = "TensorFlow's servers listen on every interface, and run any graph that they are sent"
SERVER, WORKER = "/job:ps/task:0/cpu:0", "/job:worker/task:0/cpu:0"


def why_unavailable(device: str) -> str | None:
    if device != "cpu":
        return "it runs only with --device cpu"
    return missing("tensorflow", "TensorFlow", "tensorflow")


def _library() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.update(grpc_proxy="")  # a proxy is no host that the user named
    try:
        with freeze_gc():
            return import_module("tensorflow").compat.v1
    except Exception as error:  # a broken installation raises all kinds
        reason = (str(error) or repr(error)).splitlines()[0]
        raise UnavailableError(f"TensorFlow does not load ({reason}); reinstall it") from None


def load(rank: Rank) -> None:
    """Imports TensorFlow on this rank, or raises an UnavailableError with the reason."""
    rank.cached("tensorflow", _library)


@dataclass(frozen=True)
class Tasks:
    """Holds this rank's TensorFlow server. `drives` is true on the rank that runs the session."""

    tf: Any
    server: Any
    config: Any
    drives: bool

    @classmethod
    def of(cls, rank: Rank, pair: Sequence[int]) -> "Tasks":
        """Returns this rank's server, which starts on first use."""
        return rank.cached("tasks", lambda: cls._start(rank, pair))

    @classmethod
    def _start(cls, rank: Rank, pair: Sequence[int]) -> "Tasks":
        tf = rank.cached("tensorflow", _library)
        group = rank.group.with_prefix("tf").subset([*pair])
        # Each task has to know the other's port before it starts.
        with network.listen(group.address) as listener:
            own = network.endpoint(group.address, listener.getsockname()[1])
            ps, worker = StoreAllGather(group).exchange(own, str)
        config = tf.ConfigProto(
            device_count={"GPU": 0},
            intra_op_parallelism_threads=torch.get_num_threads(),
            operation_timeout_in_ms=round(1000 * group.timeout),
        )
        cluster = tf.train.ClusterSpec({"ps": [ps], "worker": [worker]})
        server = tf.distribute.Server(cluster, ("ps", "worker")[group.rank], 0, config=config)
        return cls(tf, server, config, drives=group.rank == 1)


class GraphOperation(Operation):
    """Times the ops of a TensorFlow graph. On the server's rank it has nothing to do."""

    def __init__(self, tasks: Tasks, local: bool, build: Callable[[], list[Any]]) -> None:
        """Builds the graph with `build`, which makes the variables and returns the ops to time."""
        self._calls: list[Call] = []
        self._holder = WORKER if local else SERVER
        self._tf = tf = tasks.tf
        self.path = f"TensorFlow {tf.__version__}, {'one task' if local else 'gRPC'}"
        if not tasks.drives:
            return
        self._rows: list[tuple[Any, Pattern]] = []
        self._fills: list[Any] = []
        self._frees: list[Any] = []
        with tf.Graph().as_default() as graph, tf.device(WORKER):
            ops = build()
        self._session = tf.Session(tasks.server.target, graph, tasks.config)
        self._calls = [(lambda run: run(), self._session.make_callable(op)) for op in ops]

    def _variable(self, dtype: Any) -> Any:
        """Returns a new, empty variable, which is emptied again after each sample."""
        tf, empty = self._tf, self._tf.zeros([0], dtype)
        # A server finds its variables by name, whichever graph they came from.
        name = f"v{secrets.token_hex(8)}"
        variable = tf.Variable(empty, shape=tf.TensorShape(None), use_resource=True, name=name)
        self._frees.append(variable.assign(empty, read_value=False))
        return variable

    def _values(self, pattern: Pattern, counts: list[int]) -> list[Any]:
        """Returns tensors of these lengths that follow the pattern, from one period that is fed."""
        tf, example = self._tf, pattern.row(0, 0)
        period = len(example)
        row = tf.placeholder(str(example.dtype).removeprefix("torch."), [period])
        self._rows.append((row, pattern))
        tensors = []
        for start, count in zip(accumulate([0, *counts]), counts, strict=False):
            turned = tf.roll(row, -(start % period), 0)
            # Joined afresh: an update would copy a variable that is a slice of something.
            tensors.append(
                tf.concat([tf.tile(turned, [count // period]), turned[: count % period]], 0)
            )
        return tensors

    def _filled(self, device: str, pattern: Pattern, counts: list[int]) -> list[Any]:
        """Returns variables on `device` that `prepare` fills with the pattern."""
        variables = []
        with self._tf.device(device):
            for values in self._values(pattern, counts):
                variables.append(self._variable(values.dtype))
                self._fills.append(variables[-1].assign(values, read_value=False))
        return variables

    def _run(self, fetches: Any, sample: int) -> Any:
        feeds = {row: pattern.row(sample, 0).double().numpy() for row, pattern in self._rows}
        return self._session.run(fetches, feeds)

    def prepare(self, sample: int) -> None:
        if self._calls:
            self._run(self._fills, sample)

    def calls(self) -> list[Call]:
        return self._calls

    def validate(self, sample: int) -> str | None:
        if not self._calls:
            return None
        fault = self._check(sample)
        self._session.run(self._frees)
        return fault

    @abstractmethod
    def _check(self, sample: int) -> str | None:
        """Describes what is wrong with the graph's outputs, or returns None."""


def part_sizes(count: int, piece: int) -> list[int]:
    """Returns the lengths of the parts when `count` elements are cut into pieces."""
    return [min(piece, count - start) for start in range(0, count, piece)]
