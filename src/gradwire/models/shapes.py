"""Defines `Shapes`, the description of a model that every kind of `--model` is reduced to."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradwire.errors import UsageError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Shapes:
    """Holds the shapes of a model's trainable tensors by name, in the order of its forward pass."""

    tensors: dict[str, tuple[int, ...]]
    # The dtype of the gradients, if the model's source determines it.
    dtype: str | None = None
    # What the user should know about how the shapes were determined.
    notes: tuple[str, ...] = ()
    # Whether the source also gives a module, data and a loss.
    trainable: bool = False

    @property
    def counts(self) -> list[int]:
        """Returns the number of elements in each tensor."""
        return [math.prod(shape) for shape in self.tensors.values()]


def numbered_shapes(shapes: list[list[int]]) -> Shapes:
    """Returns `Shapes` whose tensors are named by their position in the list."""
    return Shapes({str(index): tuple(shape) for index, shape in enumerate(shapes)})


def module_shapes(module: "nn.Module") -> Shapes:
    """Returns the shapes of a module's parameters that have gradients, counting tied ones once."""
    from torch import nn  # only here, so that reading a file of shapes does not load torch

    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    elements: Counter[str] = Counter()
    for name, parameter in trainable.items():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} has no shape yet; run one forward pass before returning")
        elements[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    notes = []
    if len(elements) > 1:
        notes.append(f"The parameters mix {' and '.join(elements)}; all are timed in one type.")
    if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in module.modules()):
        notes.append("Embeddings with sparse gradients are timed as if dense; yours cost less.")
    return Shapes(
        {name: tuple(parameter.shape) for name, parameter in trainable.items()},
        elements.most_common(1)[0][0] if elements else None,
        tuple(notes),
    )
