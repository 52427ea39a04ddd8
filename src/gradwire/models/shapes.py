"""What every source of a model comes down to."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradwire.errors import UsageError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Shapes:
    """A model's trainable tensors by name, in the order of its forward pass."""

    tensors: dict[str, tuple[int, ...]]
    # The gradients' type, where the source settles it.
    dtype: str | None = None
    # What the user should know about how these were found.
    notes: tuple[str, ...] = ()
    # Whether the source also gives a module, data and a loss.
    trainable: bool = False

    @property
    def counts(self) -> list[int]:
        return [math.prod(shape) for shape in self.tensors.values()]


def numbered(shapes: list[list[int]]) -> Shapes:
    return Shapes({str(index): tuple(shape) for index, shape in enumerate(shapes)})


def shapes_of(module: "nn.Module") -> Shapes:
    """Frozen parameters have no gradient, and `named_parameters` yields tied ones once."""
    from torch import nn  # only here, so that reading a file of shapes does not load torch

    trainable = {name: each for name, each in module.named_parameters() if each.requires_grad}
    elements: Counter[str] = Counter()
    for name, parameter in trainable.items():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} has no shape yet; run one forward pass before returning")
        elements[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    notes = []
    if len(elements) > 1:
        notes.append(f"The parameters mix {' and '.join(elements)}; all are timed in one type.")
    if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in module.modules()):
        notes.append("Embeddings with sparse gradients are timed as if dense, so cost less.")
    return Shapes(
        {name: tuple(parameter.shape) for name, parameter in trainable.items()},
        elements.most_common(1)[0][0] if elements else None,
        tuple(notes),
    )
