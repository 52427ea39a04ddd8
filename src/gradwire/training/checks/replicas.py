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

from gradwire.errors import UsageError
from gradwire.training.checks.checksums import Tensors, full_checksum, sample_checksum, stamps
from gradwire.training.checks.hyperparameters import reconcile_settings, settings_checksum
from gradwire.training.comm_context import CommContext

# Every element is checked this often, whenever torch has counted an edit, and always in a model
# so small that it costs nothing. Otherwise a sample is.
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
    """What a strategy knows of the gradients that it is about to apply."""

    # Those that every rank holds whole, by their parameter's name.
    whole: Mapping[str, Tensor | None]
    # Whether torch has counted an edit to them since they were averaged.
    edited: bool
    # For those that no rank holds whole, words that must be the same on every rank.
    descriptions: Mapping[str, str]


class _Facts(NamedTuple):
    """What a rank puts in the header of `step()`. All but the first two are checksums."""

    refuses: int = 0
    new_state: int = 0
    settings: int = 0
    # Of the buffers' sizes, new parameters, and gradients that no rank holds whole.
    outline: int = 0
    some_weights: int = 0
    all_weights: int = 0
    some_gradients: int = 0
    all_gradients: int = 0


def _describe(kind: str, named: Iterable[tuple[str, Tensor | None]]) -> list[str]:
    return [
        f"no {kind} for {name}"
        if each is None
        else f"the {kind} {name} of {[*each.shape]} x {each.dtype}"
        for name, each in named
    ]


def first_difference(lines_by_rank: list[list[str]]) -> tuple[int, str, str] | None:
    """Returns the first rank whose lines differ from rank 0's, rank 0's line, and its own."""
    first, *others = lines_by_rank
    for rank, theirs in enumerate(others, start=1):
        for a, b in zip_longest(first, theirs, fillvalue="nothing more"):
            if a != b:
                return rank, a, b
    return None


def _is_rounding(ours: Tensor, theirs: Tensor) -> bool:
    """Whether they differ by no more than adding something and taking it away again explains."""
    ulps = 64 if ours.itemsize > 2 else 2
    largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = ulps * torch.finfo(ours.dtype).eps * largest
    return torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


class ReplicaChecker:
    def __init__(
        self,
        context: CommContext,
        optimizer: Optimizer,
        module: nn.Module,
        named: dict[str, Tensor],
    ) -> None:
        """`named` has the parameters that were trainable when the module was wrapped."""
        self._context, self._optimizer, self._module = context, optimizer, module
        self._named, self._weights = named, [*named.values()]
        self._known = {*map(id, self._weights), *(id(p) for _, p in module.named_parameters())}
        self._small = sum(each.numel() for each in self._weights) <= _SMALL_MODEL_ELEMENTS
        self.buffers: list[Tensor] = []
        self.note_weights()

    def note_weights(self) -> None:
        """Records the weights as they are now, so that a later edit can be told."""
        self._stamps = stamps(self._weights)

    def _walk_module(self) -> list[Tensor]:
        """Finds the module's buffers, and returns the new parameters that have a gradient."""
        buffers: dict[Tensor, None] = {}
        gained = []
        for _, layer in self._module.named_modules():
            for buffer in layer._buffers.values():
                if buffer is not None:
                    buffers[buffer] = None
            for each in layer._parameters.values():
                if id(each) not in self._known and each is not None and each.grad is not None:
                    gained.append(each)
        self.buffers = [*buffers]
        return gained

    def check(
        self, refusal: str | None, gradients: Gradients, new_state: bool, with_weights: bool
    ) -> bool:
        """Raises on every rank if one has a `refusal`, or if the replicas differ.

        `new_state` says that the optimizer's state may have been replaced on this rank. The
        result says whether that holds for any rank.
        """
        context, gained = self._context, self._walk_module()
        if context.comm.size == 1:
            context.raise_first(refusal)
            return False
        own = _Facts(refuses=True) if refusal else self._facts(gained, gradients, with_weights)
        everyones = context.compare("step()", own._replace(new_state=new_state))
        if refusal or (everyones and any(_Facts(*each).refuses for each in everyones)):
            context.raise_first(refusal)
        if everyones is None:
            return new_state
        differs = _Facts(*(len({*each}) > 1 for each in zip(*everyones, strict=True)))
        if differs.settings:
            reconcile_settings(context, self._optimizer)
        if differs.outline:
            self._explain_outline(gained, gradients)
        if differs.some_weights or differs.all_weights:
            named = self._named if with_weights else {}
            self._compare_tensors("weights", named | self._names_of(gained))
        if differs.some_gradients or differs.all_gradients:
            self._compare_tensors("gradient", gradients.whole)
        return new_state or bool(differs.new_state)

    def weights_were_edited(self) -> bool:
        return not self._stamps or stamps(self._weights) != self._stamps

    def check_weights(self, in_full: bool) -> None:
        """Raises on every rank if the weights differ."""
        if self._context.comm.size > 1 and self._context.compare(
            "step(), at its end", self._checksums(self._weights, in_full)
        ):
            self._compare_tensors("weights", self._named)

    def _checksums(self, tensors: Tensors, in_full: bool) -> tuple[int, int]:
        in_full = in_full or self._small or self._context.calls.steps % _FULL_CHECK_STEPS == 0
        return sample_checksum(tensors), full_checksum(tensors) if in_full else _NOT_COMPUTED

    def _facts(self, gained: list[Tensor], gradients: Gradients, with_weights: bool) -> _Facts:
        sizes = [(each.numel(), each.itemsize) for each in (*gained, *self.buffers)]
        words = "\n".join(gradients.descriptions.values())
        weights = [*self._weights, *gained] if with_weights else gained
        return _Facts(
            False,
            False,
            settings_checksum(self._optimizer),
            hash((zlib.crc32(words.encode()), len(gained), *sizes)),
            *self._checksums(weights, bool(gained) or self.weights_were_edited()),
            *self._checksums([*gradients.whole.values()], gradients.edited),
        )

    def _names_of(self, parameters: list[Tensor]) -> dict[str, Tensor]:
        wanted = {*parameters}
        return {name: each for name, each in self._module.named_parameters() if each in wanted}

    def _explain_outline(self, gained: list[Tensor], gradients: Gradients) -> None:
        self._compare_lines(
            [f"{words} for {name}" for name, words in gradients.descriptions.items()],
            "clear the gradients, and load the optimizer's state, in the same way on every rank",
        )
        self._compare_lines(
            _describe("new parameter", self._names_of(gained).items())
            + _describe("buffer", self._module.named_buffers()),
            "change the module in the same way on every rank",
        )

    def _compare_lines(self, lines: list[str], fix: str) -> None:
        if found := first_difference(self._context.gather_json(lines)):
            rank, a, b = found
            name_of = self._context.group.name_of
            raise UsageError(
                f"the replicas would drift apart: rank {name_of(0)} has {a} but rank "
                f"{name_of(rank)} has {b}; {fix}"
            )

    def _compare_tensors(self, kind: str, named: Mapping[str, Tensor | None]) -> None:
        """Compares with rank 0's. A difference in rounding is mended, and any other refused."""
        context, fix = self._context, _FIXES[kind]
        self._compare_lines(_describe(kind, named.items()), fix)
        different = None
        for name, tensor in named.items():
            if tensor is None or not tensor.numel():
                continue
            ours = tensor.detach().to_dense()
            context.copy_from_first([firsts := ours.clone(memory_format=torch.contiguous_format)])
            if torch.equal(ours, firsts):
                continue
            if _is_rounding(ours, firsts) and tensor.layout == torch.strided:
                tensor.data.copy_(firsts)
            else:
                different = different or name
        for rank, name in enumerate(context.gather_json(different)):
            if name:
                raise UsageError(
                    f"the replicas would drift apart: rank {context.group.name_of(0)} and rank "
                    f"{context.group.name_of(rank)} differ in the {kind} of {name}; {fix}"
                )
