"""Runs the matmul benchmark on a rank: one rank multiplies by weights that the other holds."""

import msgspec
import torch
from torch import Tensor

from gradwire.benchmarks.fetch.pair import Pair, Server, arena_of
from gradwire.benchmarks.fetch.tensorflow import Tasks
from gradwire.benchmarks.matmul.tensorflow import MatmulGraph
from gradwire.harness.arena import slice_arena
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Idle, Operation, RankSamples, time_operation
from gradwire.launch.rank import Rank
from gradwire.results.schema import LOCAL

DTYPE = "float32"
_LARGEST_INPUT = 3


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """Tells a rank which product to compute, and where its weights come from."""

    backend: str
    in_tensorflow: bool
    pair: Pair
    batch: int
    features: int
    hidden: int
    # The calls in a sample. Each has weights and a product of its own.
    calls: int
    # The elements of the largest weights and products of the run.
    arenas: tuple[int, int]


class _TestData:
    """Makes inputs and weights of whole numbers so small that a product is exact in any order."""

    def __init__(self, rank: Rank, setup: Setup) -> None:
        self._rank, self._setup, device = rank, setup, rank.group.device
        self.weights = Pattern.of_ranks([0], _LARGEST_INPUT * setup.features, torch.float32, device)

    @property
    def inputs(self) -> Tensor:
        shape, device = (self._setup.batch, self._setup.features), self._rank.group.device
        return self._rank.cached(
            ("inputs", shape),
            lambda: torch.randint(1, _LARGEST_INPUT + 1, shape, dtype=torch.float32, device=device),
        )

    def buffers(self, use: str, rows: int, arena: int) -> list[Tensor]:
        """Returns a flat tensor of `rows` x hidden elements for each call of a sample."""
        setup = self._setup
        memory = arena_of(self._rank, use, DTYPE, setup.arenas[arena])
        return slice_arena(memory, [rows * setup.hidden] * setup.calls)

    def validate(self, products: list[Tensor], sample: int) -> str | None:
        """Compares the products with ones whose weights were computed here, and never fetched."""
        setup = self._setup
        weights = self.buffers("check", setup.features, 0)
        expected, *_ = self.buffers("expected", setup.batch, 1)
        self.weights.fill(weights, sample)
        expected = expected.view(setup.batch, setup.hidden)
        for product, each in zip(products, weights, strict=True):
            torch.mm(self.inputs, each.view(setup.features, setup.hidden), out=expected)
            if not torch.equal(product, expected):
                row, column = (product != expected).nonzero()[0].tolist()
                return (
                    f"row {row}, column {column} of the product is {product[row, column].item()} "
                    f"and should be {expected[row, column].item()}"
                )
        return None


class _Fetcher(Operation):
    """Fetches the weights, unless they are local, and multiplies by them."""

    def __init__(self, rank: Rank, setup: Setup, data: _TestData) -> None:
        local = setup.backend == LOCAL
        self.path, self._data = "one process", data
        weights = data.buffers("weights", setup.features, 0)
        self._own_weights = weights if local else []
        if not local:
            end, self.path = setup.pair.connect(rank, setup.backend)
        inputs, shape = data.inputs, (setup.features, setup.hidden)
        products = data.buffers("products", setup.batch, 1)
        self._products = [each.view(setup.batch, setup.hidden) for each in products]

        def multiply(index: int) -> None:
            flat = weights[index] if local else end.borrow(weights[index])
            torch.mm(inputs, flat.view(shape), out=self._products[index])

        self._calls: list[Call] = [(multiply, index) for index in range(setup.calls)]

    def prepare(self, sample: int) -> None:
        self._data.weights.fill(self._own_weights, sample)

    def calls(self) -> list[Call]:
        return self._calls

    def validate(self, sample: int) -> str | None:
        return self._data.validate(self._products, sample)


def _operation(rank: Rank, setup: Setup) -> Operation:
    """Returns this rank's part in a case: fetching, serving, or nothing."""
    own, data = rank.group.rank, _TestData(rank, setup)
    if setup.in_tensorflow and own in setup.pair:
        return MatmulGraph(
            Tasks.of(rank, setup.pair),
            local=setup.backend == LOCAL,
            inputs=data.inputs,
            counts=[setup.features * setup.hidden] * setup.calls,
            weights=data.weights,
            check=data.validate,
        )
    if own == setup.pair.fetcher:
        return _Fetcher(rank, setup, data)
    if own != setup.pair.server or setup.backend == LOCAL:
        return Idle()
    end, _ = setup.pair.connect(rank, setup.backend)
    weights = data.buffers("weights", setup.features, 0)
    return Server(end, data.weights, weights, [[each] for each in weights])


def sample_matmul(rank: Rank, setup: Setup, first: int, count: int) -> RankSamples:
    return time_operation(rank, rank.cached(setup, lambda: _operation(rank, setup)), first, count)
