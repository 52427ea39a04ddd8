"""How flags reach a command, and how their text becomes values."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, TypeVar

from typer.core import TyperCommand

from gradwire.comm.algorithms.spec import Spec, parse_spec
from gradwire.errors import UsageError
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.units import LONGEST_LIST, parse_dtype, parse_size

T = TypeVar("T")


class Command(TyperCommand):
    """A command that refuses an empty value for any of its flags and arguments.

    Such a value usually comes from an unset shell variable. It has to be caught before Typer
    converts it, since an empty path becomes the current folder.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, _ = self.make_parser(ctx).parse_args([*args])
        for parameter in self.params:
            value = given.get(parameter.name or "")
            if "" in (value if isinstance(value, list | tuple) else [value]):
                name = parameter.opts[0]
                name = name if name.startswith("-") else f"the argument {name.upper()}"
                raise UsageError(f"{name} is empty; give it a value, or check your shell variable")
        return super().parse_args(ctx, args)


def with_flag_groups(command: Callable[..., int]) -> Callable[..., int]:
    """Typer wants each flag in the signature. This puts a dataclass's fields in its place."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    def run(**values: Any) -> int:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        return command(**values)

    wrapper: Any = functools.update_wrapper(run, command)
    wrapper.__signature__ = inspect.Signature(parameters)
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def parsed(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


def optional(flag: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    return None if text is None else parsed(flag, text, parse)


def listed(flag: str, text: str | None) -> list[str]:
    items = [item.strip() for item in text.split(",")] if text is not None else []
    if not all(items):
        raise UsageError(f"{flag}: {text!r} has an empty item; write a list like a,b")
    if len(items) > LONGEST_LIST:
        raise UsageError(f"{flag} has more than {LONGEST_LIST:,} items; give fewer")
    return list(dict.fromkeys(items))


def combinations(lists: Mapping[str, Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Returns every combination of the values of several flags, which are the keys."""
    if (count := math.prod(map(len, lists.values()))) > LONGEST_LIST:
        raise UsageError(
            f"{', '.join(lists)} make {count:,} combinations, and the most is {LONGEST_LIST:,}; "
            "give shorter lists"
        )
    return [*product(*lists.values())]


def bucket_sizes(text: str | None) -> list[int | None]:
    """None is the default size."""
    items = listed("--bucket-bytes", text) or ["default"]
    sizes = (None if x == "default" else parsed("--bucket-bytes", x, parse_size) for x in items)
    return [*dict.fromkeys(sizes)]


def wire_dtypes(text: str | None) -> list[str | None]:
    """None is the tensors' own type."""
    items = listed("--wire-dtype", text) or ["none"]
    return [None if x == "none" else parsed("--wire-dtype", x, parse_dtype) for x in items]


def chosen(flag: str, text: str | None, known: Sequence[str]) -> list[str]:
    items = listed(flag, text)
    if unknown := [item for item in items if item not in known]:
        raise UsageError(f"there is no {flag[2:]} {unknown[0]!r}; use {', '.join(known)}")
    return items


def specs(texts: Sequence[str], ranks: int) -> list[Spec]:
    """Of --algorithm, once it is known how many ranks there are."""
    parse = partial(parse_spec, ranks=ranks)
    return [*dict.fromkeys(parsed("--algorithm", text, parse) for text in texts)]


def training_algorithms(text: str | None, strategies: Sequence[str]) -> list[str]:
    items = listed("--algorithm", text)
    if {*items} - {"native"} and not any(
        "algorithm" in STRATEGIES[name].options for name in strategies
    ):
        raise UsageError("--algorithm is for one strategy alone; add allreduce to --strategy")
    return items
