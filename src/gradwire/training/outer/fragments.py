"""Cuts a model into the fragments that `diloco` synchronises one after another."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


def fragment_count(sync_every: int, overlap_steps: int) -> int:
    """Returns how many fragments fit in a period, if each is back before the next one leaves."""
    return sync_every // (overlap_steps + 1) if overlap_steps else 1


class Rows(NamedTuple):
    """Names the rows `start` to `stop` of the parameter with the index `parameter`."""

    parameter: int
    start: int
    stop: int


class Fragment(NamedTuple):
    """Holds consecutive rows of the parameters. Rows have a view in any memory format."""

    rows: list[Rows]
    # Its place among the elements of all parameters, laid end to end.
    elements: slice

    def views(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Returns its parts of the parameters. Writing to them does not count as an edit."""
        return [torch.atleast_1d(parameters[i].data)[start:stop] for i, start, stop in self.rows]


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns consecutive views of `flat`, with the shapes of `tensors`."""
    parts = flat.split_with_sizes([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]


def cut_into_fragments(shapes: Sequence[Sequence[int]], count: int) -> list[Fragment]:
    """Returns up to `count` fragments of about equal size, none of them empty."""
    ends = [*accumulate(map(math.prod, shapes))]
    fragments: list[Fragment] = []
    rows: list[Rows] = []
    first = position = 0
    for index, shape in enumerate(shapes):
        start, height, width = 0, (*shape, 1)[0], math.prod(shape[1:])
        while start < height:
            goal = first + -(-(ends[-1] - first) // (count - len(fragments)))
            stop = min(height, start - (position - goal) // width)
            rows.append(Rows(index, start, stop))
            start, position = stop, position + (stop - start) * width
            if position >= goal:
                fragments.append(Fragment(rows, slice(first, position)))
                rows, first = [], position
    return fragments
