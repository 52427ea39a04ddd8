"""Runs the matmul benchmark as a TensorFlow graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire.benchmarks.fetch.tensorflow import GraphOperation, Tasks, part_sizes
from gradwire.harness.pattern import Pattern

# One tensor must fit a Protocol Buffer's 2 GiB, or the server aborts.
_LARGEST_BYTES = 2**30


class MatmulGraph(GraphOperation):
    """Multiplies by weights that the other rank's TensorFlow server holds, or by local ones."""

    def __init__(
        self,
        tasks: Tasks,
        local: bool,
        inputs: Tensor,
        counts: list[int],
        weights: Pattern,
        check: Callable[[list[Tensor], int], str | None],
    ) -> None:
        parts = part_sizes(counts[0], counts[0] if local else _LARGEST_BYTES // inputs.itemsize)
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
