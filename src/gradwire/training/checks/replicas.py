"""Checks before each step that the replicas are still the same, and says why if they are not.

Averaging the gradients keeps replicas equal only if the loop treats them all alike. The ranks
compare checksums in the header of `step()`. Only when those differ do they compare the tensors.
"""

import zlib
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.comm.group import Group
from gradwire.errors import UsageError
from gradwire.training.checks.checksums import Tensors, full_checksum, sample_checksum, versions
from gradwire.training.checks.hyperparameters import reconcile_settings, settings_checksum
from gradwire.training.comm_context import CommContext

# All elements are checked at this interval, after an in-place edit, and always in a model so
# small that it costs nothing. In other steps only a sample of the elements is checked, and on a
# GPU none.
_FULL_CHECK_STEPS = 100
_SMALL_MODEL_ELEMENTS = 2**14
_NOT_COMPUTED = -1

_FIXES = {
    "weights": "change parameters, load weights and load the optimizer's state in the same way on "
    "every rank, with the same random seed",
    "gradient": "after backward(), change or clear .grad in the same way on every rank, or do it "
    "inside no_sync(), before the gradients are averaged",
}


class Gradients(NamedTuple):
    """Describes the gradients that a strategy is about to apply."""

    # The gradients that every rank holds whole, by their parameter's name.
    whole: Mapping[str, Tensor | None]
    # Whether torch has counted an edit to them since they were averaged.
    edited: bool
    # For sharded gradients, descriptions that must be the same on every rank.
    descriptions: Mapping[str, str]


class _Header(NamedTuple):
    """Holds the values that the ranks compare in `step()`. All but the first two are checksums."""

    has_problem: int = 0
    new_state: int = 0
    settings: int = 0
    # Covers the sizes of buffers and of added parameters, and `Gradients.descriptions`.
    structure: int = 0
    sampled_weights: int = 0
    all_weights: int = 0
    sampled_gradients: int = 0
    all_gradients: int = 0


def _describe(kind: str, named: Iterable[tuple[str, Tensor | None]]) -> list[str]:
    return [
        f"no {kind} for {name}"
        if each is None
        else f"the {kind} {name} of {[*each.shape]} x {each.dtype}"
        for name, each in named
    ]


def first_difference(group: Group, lines_by_rank: list[list[str]]) -> str | None:
    """Describes the first line in which a rank differs from rank 0. Returns None if none does."""
    first, *others = lines_by_rank
    for rank, theirs in enumerate(others, start=1):
        for a, b in zip_longest(first, theirs, fillvalue="nothing more"):
            if a != b:
                return f"rank {group.name_of(0)} has {a} but rank {group.name_of(rank)} has {b}"
    return None


def _is_rounding(ours: Tensor, theirs: Tensor) -> bool:
    """Returns whether they differ by no more than adding and then subtracting a value explains."""
    ulps = 64 if ours.itemsize > 2 else 2
    largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = ulps * torch.finfo(ours.dtype).eps * largest
    return torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


class ReplicaChecker:
    """Compares the ranks' weights, gradients, optimizer settings and modules in each step."""

    def __init__(
        self,
        context: CommContext,
        optimizer: Optimizer,
        module: nn.Module,
        named: dict[str, Tensor],
    ) -> None:
        """Takes, in `named`, the parameters that were trainable when the module was wrapped."""
        self._context, self._optimizer, self._module = context, optimizer, module
        self._named, self._weights = named, [*named.values()]
        self._known = {*map(id, self._weights), *(id(p) for _, p in module.named_parameters())}
        self._small = sum(each.numel() for each in self._weights) <= _SMALL_MODEL_ELEMENTS
        self.buffers: list[Tensor] = []
        self.record_weights()

    def record_weights(self) -> None:
        """Records the weights' current versions, so that a later edit can be detected."""
        self._versions = versions(self._weights)

    def _walk_module(self) -> list[Tensor]:
        """Updates `buffers`, and returns any parameters added since wrapping that train."""
        buffers: dict[Tensor, None] = {}
        added = []
        for _, layer in self._module.named_modules():
            for buffer in layer._buffers.values():
                if buffer is not None:
                    buffers[buffer] = None
            for each in layer._parameters.values():
                if id(each) not in self._known and each is not None and each.grad is not None:
                    added.append(each)
        self.buffers = [*buffers]
        return added

    def check(
        self, problem: str | None, gradients: Gradients, new_state: bool, with_weights: bool
    ) -> bool:
        """Raises on every rank if one has a `problem`, or if the replicas differ.

        `new_state` says that the optimizer's state may have been replaced on this rank. The result
        says whether that holds for any rank.
        """
        context, added = self._context, self._walk_module()
        if context.comm.size == 1:
            context.raise_if_any(problem)
            return False
        own = _Header(has_problem=True) if problem else self._header(added, gradients, with_weights)
        by_rank = context.compare("step()", own._replace(new_state=new_state))
        if problem or (by_rank and any(_Header(*each).has_problem for each in by_rank)):
            context.raise_if_any(problem)
        if by_rank is None:
            return new_state
        differs = _Header(*(len({*each}) > 1 for each in zip(*by_rank, strict=True)))
        if differs.settings:
            reconcile_settings(context, self._optimizer)
        if differs.structure:
            self._compare_structure(added, gradients)
        if differs.sampled_weights or differs.all_weights:
            named = self._named if with_weights else {}
            self._compare_tensors("weights", named | self._names_of(added))
        if differs.sampled_gradients or differs.all_gradients:
            self._compare_tensors("gradient", gradients.whole)
        return new_state or bool(differs.new_state)

    def weights_were_edited(self) -> bool:
        return not self._versions or versions(self._weights) != self._versions

    def check_weights(self, in_full: bool, is_due: bool) -> None:
        """Raises on every rank if the weights differ. All ranks must agree on `is_due`."""
        if self._context.comm.size > 1 and self._context.compare(
            "step(), at its end", self._checksums(self._weights, in_full, is_due)
        ):
            self._compare_tensors("weights", self._named)

    def _checksums(self, tensors: Tensors, in_full: bool, is_due: bool = False) -> tuple[int, int]:
        """Returns the checksum of a sample, and that of all elements if a full check is due."""
        is_due = is_due or self._context.calls.steps % _FULL_CHECK_STEPS == 0
        if self._context.on_gpu and not is_due:  # the host would have to wait for the checksums
            return _NOT_COMPUTED, _NOT_COMPUTED
        in_full = in_full or self._small or is_due
        return sample_checksum(tensors), full_checksum(tensors) if in_full else _NOT_COMPUTED

    def _header(self, added: list[Tensor], gradients: Gradients, with_weights: bool) -> _Header:
        sizes = [(each.numel(), each.itemsize) for each in (*added, *self.buffers)]
        words = "\n".join(gradients.descriptions.values())
        weights = [*self._weights, *added] if with_weights else added
        return _Header(
            False,
            False,
            settings_checksum(self._optimizer),
            hash((zlib.crc32(words.encode()), len(added), *sizes)),
            *self._checksums(weights, bool(added) or self.weights_were_edited()),
            *self._checksums([*gradients.whole.values()], gradients.edited),
        )

    def _names_of(self, parameters: list[Tensor]) -> dict[str, Tensor]:
        wanted = {*parameters}
        return {name: each for name, each in self._module.named_parameters() if each in wanted}

    def _compare_structure(self, added: list[Tensor], gradients: Gradients) -> None:
        """Raises if the ranks differ in their sharded gradients, added parameters or buffers."""
        self._compare_lines(
            [f"{words} for {name}" for name, words in gradients.descriptions.items()],
            "clear the gradients, and load the optimizer's state, in the same way on every rank",
        )
        self._compare_lines(
            _describe("new parameter", self._names_of(added).items())
            + _describe("buffer", self._module.named_buffers()),
            "change the module in the same way on every rank",
        )

    def _compare_lines(self, lines: list[str], fix: str) -> None:
        """Raises on every rank, with the advice `fix`, if the ranks' `lines` differ."""
        if difference := first_difference(self._context.group, self._context.gather_json(lines)):
            raise UsageError(f"the replicas would drift apart: {difference}; {fix}")

    def _compare_tensors(self, kind: str, named: Mapping[str, Tensor | None]) -> None:
        """Compares tensors with rank 0's. Raises unless they differ only by rounding."""
        context, fix = self._context, _FIXES[kind]
        self._compare_lines(_describe(kind, named.items()), fix)
        different = None
        for name, tensor in named.items():
            if tensor is None or not tensor.numel():
                continue
            ours = tensor.detach().to_dense()
            context.broadcast([reference := ours.clone(memory_format=torch.contiguous_format)])
            if torch.equal(ours, reference):
                continue
            if _is_rounding(ours, reference) and tensor.layout == torch.strided:
                tensor.data.copy_(reference)
            else:
                different = different or name
        for rank, name in enumerate(context.gather_json(different)):
            if name:
                raise UsageError(
                    f"the replicas would drift apart: rank {context.group.name_of(0)} and rank "
                    f"{context.group.name_of(rank)} differ in the {kind} of {name}; {fix}"
                )
