"""Passes flags to a command, and turns their text into values."""

import dataclasses
import functools
import inspect
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar

from typer.core import TyperCommand

from gradwire.comm.algorithms.spec import AlgorithmSpec, parse_spec
from gradwire.comm.wire import parse_wire_type
from gradwire.errors import UsageError
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.training.strategies.spec import Option
from gradwire.units import LONGEST_LIST, link_ports, parse_rate, parse_size

T = TypeVar("T")

_MAX_EMULATED_HOSTS = 200
# The most ranks that `watch` starts itself.
MOST_LOCAL_RANKS = 1024


class Command(TyperCommand):
    """Refuses an empty value for any of a command's flags and arguments.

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
    """Returns `command` with each dataclass parameter replaced by that dataclass's fields.

    Typer needs every flag in the signature. The command still receives the dataclass.
    """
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
    """Parses a value that depends on another flag, and names its own flag in any error."""
    try:
        return parse(text)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


def check_command(command: Sequence[str], name: str) -> None:
    """Refuses a user's command that cannot be started. `name` is our command that was to run it."""
    fix = f"write it like: gradwire {name} -- python train.py"
    if not command:
        raise UsageError(f"there is no command; {fix}")
    if shutil.which(command[0]):
        return
    if re.match(r"\w+=", command[0]):
        fix = "set variables in front of gradwire, or put env in front of them"
    elif " " in command[0]:
        fix = "leave out the quotes around the command"
    raise UsageError(f"{command[0]} is not a program; {fix}")


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Returns a parser of comma-separated values, which keeps their order and drops repeats."""

    def parse_list(text: str) -> list[T]:
        items = [item.strip() for item in text.split(",")]
        if not all(items):
            raise UsageError(f"{text!r} has an empty item; write a list like a,b")
        if len(items) > LONGEST_LIST:
            raise UsageError(f"the list has more than {LONGEST_LIST:,} items; give fewer")
        return [*dict.fromkeys(map(parse, items))]

    return parse_list


names = list_of(str)
# None stands for the default size, and for the tensors' own type.
bucket_sizes = list_of(lambda item: None if item == "default" else parse_size(item))
wire_dtypes = list_of(lambda item: None if item == "none" else parse_wire_type(item))


def strategies_among(known: Sequence[str]) -> Callable[[str], list[str]]:
    """Returns the parser of `--strategy` for a command that accepts the `known` names."""

    def check(name: str) -> str:
        if name not in known:
            raise UsageError(f"there is no strategy {name!r}; use {', '.join(known)}")
        return name

    return list_of(check)


class Link(NamedTuple):
    """Holds the value of `--link`: the bytes a second of all its ports, and their number."""

    rate: float | None = None
    ports: int = 1


def link(text: str) -> Link:
    """Parses a link such as `10gbit` or `8x400gbit`."""
    return Link(parse_rate(text), link_ports(text))


def emulated_hosts(text: str, ranks: int | None) -> tuple[int, ...]:
    """Returns the number of ranks on each emulated host, from the text of `--emulate-hosts`.

    The text is a number of hosts, or a list of each host's number of ranks.
    """
    if not re.fullmatch("[1-9][0-9]{0,4}(,[1-9][0-9]{0,4})*", text):
        raise UsageError(
            f"--emulate-hosts {text}: give a number of hosts, or each one's ranks: 3,1"
        )
    numbers = tuple(map(int, text.split(",")))
    hosts = len(numbers) if len(numbers) > 1 else numbers[0]
    if not 2 <= hosts <= _MAX_EMULATED_HOSTS:
        raise UsageError(f"--emulate-hosts {text}: use 2 to {_MAX_EMULATED_HOSTS} hosts")
    if len(numbers) == 1:
        each, extra = divmod(ranks or hosts, hosts)
        numbers = tuple(max(1, each + (host < extra)) for host in range(hosts))
    if ranks not in (None, sum(numbers)):
        raise UsageError(
            f"--emulate-hosts {text} needs {sum(numbers)} ranks, not {ranks}; change one"
        )
    return numbers


def hosts_and_links(
    ranks: int | None, emulate_hosts: str | None, link: str | None
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Returns the ranks to start on each host, if any, and the rates that `--link` gives."""
    texts = [] if link is None else link.split(",")
    rates = tuple(parsed("--link", text, parse_rate) for text in texts)
    hosts = emulated_hosts(emulate_hosts, ranks) if emulate_hosts else ()
    if len(rates) not in (0, 1, len(hosts)):
        raise UsageError(f"--link has {len(rates)} rates; give one, or one per emulated host")
    if rates and ranks and not hosts:
        raise UsageError("one host has no link; add --emulate-hosts 2, or leave out --link")
    if sum(hosts) > MOST_LOCAL_RANKS:
        raise UsageError(f"--emulate-hosts makes more than {MOST_LOCAL_RANKS} ranks; use fewer")
    if hosts:
        return hosts, (rates * len(hosts))[: len(hosts)]
    return (ranks,) if ranks else (), rates


def specs(texts: Sequence[str], ranks: int, flag: str = "--algorithm") -> list[AlgorithmSpec]:
    """Parses algorithm specs. Whether one is valid depends on the number of ranks."""
    parse = partial(parse_spec, ranks=ranks)
    return [*dict.fromkeys(parsed(flag, text, parse) for text in texts)]


def combinations(lists: Mapping[str, Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Returns every combination of the values of several flags, which are the keys."""
    if (count := math.prod(map(len, lists.values()))) > LONGEST_LIST:
        raise UsageError(
            f"{', '.join(lists)} make {count:,} combinations, and the most is {LONGEST_LIST:,}; "
            "give shorter lists"
        )
    return [*product(*lists.values())]


def strategies_with(option: Option) -> str:
    """Names the strategies that take an option, as in `ps or allreduce`."""
    return " or ".join(name for name, spec in STRATEGIES.items() if option in spec.options)


def require_strategy_with(option: Option, strategies: Sequence[str]) -> None:
    """Refuses the option's flag if none of the chosen strategies takes it."""
    if not any(option in STRATEGIES[name].options for name in strategies):
        flag = "--" + option.replace("_", "-")
        raise UsageError(
            f"{flag} would have no effect; add {strategies_with(option)} to --strategy"
        )
