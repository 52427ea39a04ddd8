"""Runs the transfer benchmark as a TensorFlow graph."""

from typing import Any

from gradwire.benchmarks.fetch.tensorflow import WORKER, GraphOperation, Tasks, part_sizes
from gradwire.harness.pattern import Pattern

# A partitioned variable's parts travel while others are added.
PIECES = (2**20, 8 * 2**20)


class TransferGraph(GraphOperation):
    """Adds variables of the other rank's TensorFlow server, or local ones, to the worker's."""

    def __init__(
        self,
        tasks: Tasks,
        local: bool,
        counts: list[int],
        piece: int,
        repeats: int,
        patterns: tuple[Pattern, Pattern, Pattern],
    ) -> None:
        """Builds the graph. `patterns` are the worker's values, the server's, and their sum."""
        parts = part_sizes(counts[0], piece)

        def build() -> list[Any]:
            tf, everything = self._tf, parts * len(counts)
            own = self._filled(WORKER, patterns[0], everything)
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
