"""Calls and their answers as bytes.

A call is a function's name and plain data, rebuilt from the function's annotations. Nothing is
pickled, so the same messages can cross a socket, a store or Ray.
"""

import importlib
import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, get_type_hints

import msgspec

from gradwire import errors
from gradwire.system.imports import describe_load_failure

if TYPE_CHECKING:
    from gradwire.launch.rank import Rank

T = TypeVar("T")


class _Call(msgspec.Struct):
    module: str
    function: str
    arguments: dict[str, Any]


class Value(msgspec.Struct, tag=True):
    data: bytes


class Raised(msgspec.Struct, tag=True):
    when: float
    kind: str
    text: str


class Heartbeat(msgspec.Struct, tag=True):
    """A long call is making progress."""


Reply = Value | Raised | Heartbeat


def first_raised(raised: dict[int, Raised], one_clock: bool) -> errors.GradwireError:
    """`raised` is in order of arrival, which has to do where the ranks' clocks may differ."""
    rank = min(raised, key=lambda rank: raised[rank].when) if one_clock else next(iter(raised))
    kind: type[errors.GradwireError] = getattr(errors, raised[rank].kind)
    return kind(f"rank {rank}: {raised[rank].text}")


def decode_reply(data: bytes) -> Reply:
    reply: Reply = msgspec.msgpack.decode(data, type=Reply)
    return reply


def encode_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bytes:
    _rank, *arguments = inspect.signature(function).bind(None, *args, **kwargs).arguments.items()
    return msgspec.msgpack.encode(_Call(function.__module__, function.__name__, dict(arguments)))


def decode_answers(function: Callable[..., T], answers: list[bytes]) -> list[T]:
    kind = get_type_hints(function).get("return", Any)
    return [msgspec.msgpack.decode(answer, type=kind) for answer in answers]


def with_traceback(error: BaseException) -> str:
    trace = "".join(traceback.format_exception(error)).rstrip()
    return f"{type(error).__name__}: {error}\n{trace}"


def describe_exception(error: BaseException) -> Raised:
    if isinstance(error, errors.GradwireError):
        # Input is checked before ranks start, so a usage error in one is a failure like others.
        kind = errors.RankError if isinstance(error, errors.UsageError) else type(error)
        return Raised(time.time(), kind.__name__, str(error))
    return Raised(time.time(), "RankError", describe_load_failure(error) or with_traceback(error))


def _exit_forked_child(error: BaseException | None) -> NoReturn:
    """Ends a child that the user's code forked, which would otherwise answer for the rank."""
    status = 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        status = error.code or 0
    elif error:
        traceback.print_exception(error)
        status = 1
    try:
        sys.stdout.flush()
    finally:
        os._exit(status)


def perform(rank: "Rank", data: bytes) -> Value | Raised:
    """Runs an encoded call on this rank, and returns its reply."""
    own_pid, failure = os.getpid(), None
    try:
        call = msgspec.msgpack.decode(data, type=_Call)
        function = getattr(importlib.import_module(call.module), call.function)
        hints = get_type_hints(function)
        arguments = {
            name: msgspec.convert(value, hints.get(name, Any))
            for name, value in call.arguments.items()
        }
        return Value(msgspec.msgpack.encode(function(rank, **arguments)))
    except BaseException as error:
        failure = error
        return describe_exception(error)
    finally:
        if os.getpid() != own_pid:
            _exit_forked_child(failure)
