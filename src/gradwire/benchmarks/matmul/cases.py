"""Lists the cases of the matmul benchmark."""

from dataclasses import dataclass
from typing import NamedTuple

from gradwire.benchmarks.fetch.pair import FetchBenchmark, Pair
from gradwire.benchmarks.matmul.worker import DTYPE, Setup, sample_matmul
from gradwire.harness.arena import arena_for, batch_for
from gradwire.harness.cases import Case, on_pool
from gradwire.harness.memory import check_memory
from gradwire.launch.topology import Topology
from gradwire.results.schema import LOCAL
from gradwire.results.settings import Settings
from gradwire.units import DTYPE_BYTES

_WIDTH = DTYPE_BYTES[DTYPE]


class Shape(NamedTuple):
    """Describes a product of batch x features inputs and features x hidden weights."""

    batch: int
    features: int
    hidden: int

    @property
    def weight_bytes(self) -> int:
        return self.features * self.hidden * _WIDTH

    @property
    def calls(self) -> int:
        """Returns how many products are timed together as one sample."""
        return batch_for(self.weight_bytes + self.batch * self.hidden * _WIDTH)


@dataclass
class Matmul(FetchBenchmark):
    """Times a matrix product of each shape, with local weights and with fetched ones."""

    name = "matmul"
    shapes: list[Shape]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._arenas = (
            max(arena_for([s.features * s.hidden] * s.calls, _WIDTH) for s in self.shapes),
            max(arena_for([s.batch * s.hidden] * s.calls, _WIDTH) for s in self.shapes),
        )
        self.selection = self.selection.fitting_ray_store(self.launch, 2 * self._arenas[0] * _WIDTH)
        self.check_memory(None)

    def check_memory(self, topology: Topology | None) -> None:
        weights, products = (count * _WIDTH for count in self._arenas)
        inputs = sum(batch * features for batch, features in {s[:2] for s in self.shapes}) * _WIDTH
        pools = len(self.factories)
        # For both ranks together. Each pool has its own tensors, and more to check the products.
        # Each backend has a buffer that receives the weights.
        total = pools * (3 * weights + 2 * products + 2 * inputs)
        total += weights * len(self.selection.choices)
        sharing = self.launch.ranks if self.launch.launcher == "local" else 1
        check_memory(self.launch, topology, pools, max(weights, products, inputs), total // sharing)

    def cases(self, topology: Topology) -> list[Case]:
        cases = []
        for shape in self.shapes:
            settings = Settings(
                dtype=DTYPE,
                batch_size=shape.batch,
                num_features=shape.features,
                num_hidden=shape.hidden,
            )
            size = shape.weight_bytes, shape.calls
            for row, factory, in_tensorflow in self._rows(settings, topology, *size):
                setup = Setup(
                    backend=row.backend,
                    in_tensorflow=in_tensorflow,
                    pair=Pair.of(topology),
                    calls=shape.calls,
                    arenas=self._arenas,
                    **shape._asdict(),
                )
                must_cross = 0 if row.backend == LOCAL else shape.weight_bytes
                cases.append(Case(row, factory, [on_pool(sample_matmul, setup)], must_cross))
            cases += self.skipped_cases(settings, 2, min(2, len(topology.hosts)), *size)
        return cases
