"""How flags reach a command, and how their text becomes values."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from gradwire.errors import UsageError
from gradwire.plan.spec import Spec, parse_spec
from gradwire.units import parse_dtype, parse_size

T = TypeVar("T")


def spliced(command: Callable[..., int]) -> Callable[..., int]:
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
    return list(dict.fromkeys(items))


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
    if {*items} - {"native"} and "allreduce" not in strategies:
        raise UsageError("--algorithm is for one strategy alone; add allreduce to --strategy")
    return items
