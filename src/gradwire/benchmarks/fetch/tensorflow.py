"""The `tf-grpc` backend. TensorFlow's runtime has no send or receive, so its cases are graphs.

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
from torch import Tensor

from gradwire.comm.store import StoreAllGather
from gradwire.errors import UnavailableError
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Operation
from gradwire.launch.rank import Rank
from gradwire.system import network
from gradwire.system.imports import freeze_gc, missing

EXPOSURE = "TensorFlow's servers listen on every interface, and run any graph that they are sent"
# A partitioned variable's parts travel while others are added.
PIECES = (2**20, 8 * 2**20)
# One tensor must fit a Protocol Buffer's 2 GiB, or the server aborts.
_LARGEST_BYTES = 2**30

_SERVER, _WORKER = "/job:ps/task:0/cpu:0", "/job:worker/task:0/cpu:0"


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
    rank.cached("tensorflow", _library)


@dataclass(frozen=True)
class Tasks:
    tf: Any
    server: Any
    config: Any
    drives: bool

    @classmethod
    def of(cls, rank: Rank, pair: Sequence[int]) -> "Tasks":
        """`pair` is the server's rank and the worker's."""
        return rank.cached("tasks", lambda: cls._start(rank, pair))

    @classmethod
    def _start(cls, rank: Rank, pair: Sequence[int]) -> "Tasks":
        tf, group = (
            rank.cached("tensorflow", _library),
            rank.group.with_prefix("tf").subset([*pair]),
        )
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


class _Graph(Operation):
    """On the server's rank it has nothing to do."""

    def __init__(self, tasks: Tasks, local: bool, build: Callable[[], list[Any]]) -> None:
        """`build` makes the variables, and returns the ops that a sample times."""
        self._calls: list[Call] = []
        self._holder = _WORKER if local else _SERVER
        self._tf = tf = tasks.tf
        self.path = f"TensorFlow {tf.__version__}, {'one task' if local else 'gRPC'}"
        if not tasks.drives:
            return
        self._rows: list[tuple[Any, Pattern]] = []
        self._fills: list[Any] = []
        self._frees: list[Any] = []
        with tf.Graph().as_default() as graph, tf.device(_WORKER):
            ops = build()
        self._session = tf.Session(tasks.server.target, graph, tasks.config)
        self._calls = [(lambda run: run(), self._session.make_callable(op)) for op in ops]

    def _variable(self, dtype: Any) -> Any:
        tf, empty = self._tf, self._tf.zeros([0], dtype)
        # A server finds its variables by name, whichever graph they came from.
        name = f"v{secrets.token_hex(8)}"
        variable = tf.Variable(empty, shape=tf.TensorShape(None), use_resource=True, name=name)
        self._frees.append(variable.assign(empty, read_value=False))
        return variable

    def _values(self, pattern: Pattern, counts: list[int]) -> list[Any]:
        """Tensors that follow the pattern from one to the next, from a period that is fed."""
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
    def _check(self, sample: int) -> str | None: ...


def _parts(count: int, piece: int) -> list[int]:
    return [min(piece, count - start) for start in range(0, count, piece)]


class Transfer(_Graph):
    def __init__(
        self,
        tasks: Tasks,
        local: bool,
        counts: list[int],
        piece: int,
        repeats: int,
        patterns: tuple[Pattern, Pattern, Pattern],
    ) -> None:
        """`patterns` are the worker's values, the server's, and what the worker's should become."""
        parts = _parts(counts[0], piece)

        def build() -> list[Any]:
            tf, everything = self._tf, parts * len(counts)
            own = self._filled(_WORKER, patterns[0], everything)
            theirs = self._filled(self._holder, patterns[1], everything)
            sums = zip(own, self._values(patterns[2], everything), strict=True)
            self._right = [tf.reduce_all(tf.equal(variable, right)) for variable, right in sums]
            adds = [a.assign_add(b, read_value=False) for a, b in zip(own, theirs, strict=True)]
            return [tf.group(adds[at : at + len(parts)]) for at in range(0, len(adds), len(parts))]

        super().__init__(tasks, local, build)
        self._calls *= repeats
        self.path += f", in {len(parts)} variables" if len(parts) > 1 else ""

    def _check(self, sample: int) -> str | None:
        right = [*map(bool, self._run(self._right, sample))]
        return None if all(right) else f"variable {right.index(False)} does not hold the sum"


class Matmul(_Graph):
    def __init__(
        self,
        tasks: Tasks,
        local: bool,
        inputs: Tensor,
        counts: list[int],
        weights: Pattern,
        check: Callable[[list[Tensor], int], str | None],
    ) -> None:
        parts = _parts(counts[0], counts[0] if local else _LARGEST_BYTES // inputs.itemsize)
        self._products: list[Any] = []
        self._inputs, self._check_products = inputs, check

        def build() -> list[Any]:
            tf = self._tf
            self._given = tf.placeholder(tf.float32, inputs.shape)
            held = self._variable(tf.float32)
            self._hold = held.assign(self._given, read_value=False)
            variables = self._filled(self._holder, weights, parts * len(counts))
            ops = []
            for at in range(0, len(variables), len(parts)):
                whole = tf.concat([tf.reshape(v, [-1]) for v in variables[at : at + len(parts)]], 0)
                product = tf.matmul(held, tf.reshape(whole, [inputs.shape[1], -1]))
                # Stored, since a product that nothing uses is pruned together with its transfer.
                kept = self._variable(tf.float32)
                ops.append(kept.assign(product, read_value=False))
                self._products.append(kept.read_value())
            return ops

        super().__init__(tasks, local, build)

    def prepare(self, sample: int) -> None:
        if self._calls:
            self._session.run(self._hold, {self._given: self._inputs.numpy()})
        super().prepare(sample)

    def _check(self, sample: int) -> str | None:
        products = self._session.run(self._products)
        return self._check_products([torch.tensor(each) for each in products], sample)
