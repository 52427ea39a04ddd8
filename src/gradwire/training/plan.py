"""Defines `Plan`, which says how a training step communicates."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.comm.backends.registry import BACKENDS
from gradwire.errors import UsageError
from gradwire.system.files import read_versioned, save_json
from gradwire.training.strategies.registry import OURS, STRATEGIES
from gradwire.units import parse_dtype

FORMAT = 1
_LARGEST_FILE = 2**20


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Holds the strategy, backend, algorithm, bucket size and wire type of a training run.

    If `bucket_bytes` is None, the strategy chooses the size. `wire_dtype` applies only to
    gradients.
    """

    strategy: str = "allreduce"
    backend: str = "auto"
    algorithm: str = "native"
    bucket_bytes: int | None = None
    wire_dtype: str | None = None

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
            wire = parse_dtype(str(self.wire_dtype))
            if wire not in ("float16", "bfloat16"):
                raise UsageError(f"wire_dtype is {wire}; use float16, bfloat16 or None")
            object.__setattr__(self, "wire_dtype", wire)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan to a JSON file."""
        save_json({"format": FORMAT, **dataclasses.asdict(self)}, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a file that `save` wrote. Raises a UsageError if it is not a valid plan."""
        fix = "give a file that Plan.save wrote"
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
