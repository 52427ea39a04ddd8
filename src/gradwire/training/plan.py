"""Defines `Plan`, which says how a training step communicates."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.comm.backends.registry import BACKENDS, TORCH_BACKENDS
from gradwire.comm.wire import QUANTIZED_BITS, parse_wire_type
from gradwire.errors import UsageError
from gradwire.system.files import read_versioned, save_json
from gradwire.training.strategies.registry import OURS, STRATEGIES

FORMAT = 1
_LARGEST_FILE = 2**20
# The fields that only a strategy with an outer optimizer has a use for.
OUTER_FIELDS = ("sync_every", "outer_lr", "outer_momentum", "overlap_steps")
LONGEST_PERIOD = 10**6


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Holds the strategy, backend, algorithm, bucket size and wire type of a training run.

    If `bucket_bytes` is None, the strategy chooses the size. `wire_dtype` applies only to
    gradients, and is lossy. The last four fields are for the strategy `diloco`, which is lossy too.
    """

    strategy: str = "allreduce"
    backend: str = "auto"
    algorithm: str = "native"
    bucket_bytes: int | None = None
    wire_dtype: str | None = None
    sync_every: int = 30
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    overlap_steps: int = 0

    def __post_init__(self) -> None:
        for name, known in (("strategy", OURS), ("backend", ("auto", *BACKENDS))):
            if (value := getattr(self, name)) not in known:
                raise UsageError(f"there is no {name} {value!r}; use {', '.join(known)}")
        # Whether there are ranks enough for its shards is known only when it is used.
        parse_spec(str(self.algorithm), ranks=10**9)
        if self.algorithm != "native" and "algorithm" not in STRATEGIES[self.strategy].options:
            raise UsageError(
                f"the strategy {self.strategy} has its own algorithm; "
                f"use strategy='allreduce' for {self.algorithm}"
            )
        size = self.bucket_bytes
        if size is not None and (type(size) is not int or size < 0):
            raise UsageError(f"bucket_bytes is {size!r}; give a whole number of 0 or more, or None")
        if self.wire_dtype is not None:
            object.__setattr__(self, "wire_dtype", parse_wire_type(str(self.wire_dtype)))
        if self.wire_dtype in QUANTIZED_BITS and self.algorithm != "native":
            raise UsageError(
                f"the wire type {self.wire_dtype} has its own algorithm; leave out {self.algorithm}"
            )
        self._check_outer_fields()

    def _check_outer_fields(self) -> None:
        for name in OUTER_FIELDS if not STRATEGIES[self.strategy].has_outer_optimizer else ():
            if getattr(self, name) != getattr(Plan, name):
                raise UsageError(f"{name} has no effect on {self.strategy}; use strategy='diloco'")
        every, overlap = self.sync_every, self.overlap_steps
        if type(every) is not int or not 1 <= every <= LONGEST_PERIOD:
            raise UsageError(
                f"sync_every is {every!r}; give a whole number from 1 to {LONGEST_PERIOD:,}"
            )
        if type(overlap) is not int or not 0 <= overlap < every:
            raise UsageError(
                f"overlap_steps is {overlap!r}; give a whole number from 0 to {every - 1}, "
                "which is below sync_every"
            )
        rate, momentum = self.outer_lr, self.outer_momentum
        if not isinstance(rate, int | float) or not 0 < rate < math.inf:
            raise UsageError(f"outer_lr is {rate!r}; give a number above 0")
        if not isinstance(momentum, int | float) or not 0 <= momentum < 1:
            raise UsageError(f"outer_momentum is {momentum!r}; give 0 or more, and less than 1")
        object.__setattr__(self, "outer_lr", float(rate))
        object.__setattr__(self, "outer_momentum", float(momentum))

    def _fields_in_use(self) -> dict[str, object]:
        unused = () if STRATEGIES[self.strategy].has_outer_optimizer else OUTER_FIELDS
        return {name: each for name, each in dataclasses.asdict(self).items() if name not in unused}

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in self._fields_in_use().items())
        return f"Plan({', '.join(fields)})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan to a JSON file."""
        save_json({"format": FORMAT, **self._fields_in_use()}, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a file that `save` wrote. Raises a UsageError if it is not a valid plan."""
        fix = "give a file that `gradwire tune --plan-out` or Plan.save wrote"
        fields = read_versioned(Path(path), FORMAT, "plan", fix, _LARGEST_FILE)
        del fields["format"]
        if unknown := set(fields) - {field.name for field in dataclasses.fields(cls)}:
            raise UsageError(f"{path} is not a plan: it has the field {min(unknown)!r}; {fix}")
        try:
            return cls(**fields)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None


def check_plan(plan: object) -> None:
    """Raises a UsageError unless the argument is a `Plan` or None."""
    if plan is not None and not isinstance(plan, Plan):
        raise UsageError("plan must be a gradwire.Plan; read a file with Plan.load(path)")


def keeps_ddp(plan: Plan) -> bool:
    """Returns whether DDP can carry out the plan, with other settings and a hook."""
    is_plain = (plan.strategy, plan.algorithm) == (Plan.strategy, Plan.algorithm)
    return is_plain and plan.backend in ("auto", *TORCH_BACKENDS)
