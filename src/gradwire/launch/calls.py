"""Encodes remote function calls and their replies as bytes, and runs such a call on a rank.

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

# `Rank` loads torch, which a local rank may do only after it has set its cores and threads.
if TYPE_CHECKING:
    from gradwire.launch.rank import Rank

T = TypeVar("T")


class _Call(msgspec.Struct):
    """Names a module-level function, and holds its arguments other than the rank."""

    module: str
    function: str
    arguments: dict[str, Any]


class Value(msgspec.Struct, tag=True):
    """Carries the encoded return value of a call."""

    data: bytes


class Raised(msgspec.Struct, tag=True):
    """Carries a call's exception: its time, its class in `gradwire.errors` and its message."""

    when: float
    kind: str
    text: str


class Heartbeat(msgspec.Struct, tag=True):
    """Tells the coordinator that a rank has started, or that a long call is making progress."""


Reply = Value | Raised | Heartbeat
decode_reply: Callable[[bytes], Reply] = msgspec.msgpack.Decoder(Reply).decode


def earliest_error(raised: dict[int, Raised], same_clock: bool) -> errors.GradwireError:
    """Returns the error of the rank that failed first, with that rank named in its message.

    Timestamps decide if the ranks have the `same_clock`. Otherwise the order of `raised` does,
    which is the order of arrival.
    """
    rank = min(raised, key=lambda rank: raised[rank].when) if same_clock else next(iter(raised))
    kind: type[errors.GradwireError] = getattr(errors, raised[rank].kind)
    return kind(f"rank {rank}: {raised[rank].text}")


def encode_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bytes:
    """Encodes a call of `function`, leaving out its first argument, which each rank supplies."""
    _rank, *arguments = inspect.signature(function).bind(None, *args, **kwargs).arguments.items()
    return msgspec.msgpack.encode(_Call(function.__module__, function.__name__, dict(arguments)))


def decode_results(function: Callable[..., T], results: list[bytes]) -> list[T]:
    """Decodes each rank's return value as the return type that `function` is annotated with."""
    kind = get_type_hints(function).get("return", Any)
    return [msgspec.msgpack.decode(result, type=kind) for result in results]


def with_traceback(error: BaseException) -> str:
    """Returns the type and message of `error`, followed by its traceback."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    return f"{type(error).__name__}: {error}\n{trace}"


def describe_exception(error: BaseException) -> Raised:
    """Converts an exception on a rank into the reply that reports it to the coordinator."""
    if isinstance(error, errors.GradwireError):
        # Input is checked before ranks start, so a usage error in one is a failure like others.
        raised = errors.RankError if isinstance(error, errors.UsageError) else type(error)
        # The coordinator knows only the classes of `errors`, and not a user's subclass of one.
        kind = next(base for base in raised.__mro__ if base.__module__ == errors.__name__)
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


def run_call(rank: "Rank", data: bytes) -> Value | Raised:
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
