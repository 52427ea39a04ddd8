"""A pool whose ranks take their calls over sockets, and the loop at the ranks' end."""

import contextlib
import socket
import time
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from gradwire.errors import GradwireError, RankError
from gradwire.launch.calls import (
    Heartbeat,
    Raised,
    Reply,
    Value,
    decode_reply,
    describe_exception,
    first_raised,
    perform,
)
from gradwire.launch.channel import Channel, readable
from gradwire.launch.pool import INQUEST_SECONDS, START_SECONDS, LaunchConfig, Pool, silence

if TYPE_CHECKING:
    from gradwire.launch.rank import Rank


def serve(channel: Channel, make_rank: Callable[[Callable[[], None]], "Rank"]) -> bool:
    """Answers calls until the coordinator hangs up. True if it said goodbye: an empty call."""
    last_heartbeat = time.monotonic()

    def heartbeat() -> None:
        nonlocal last_heartbeat
        if time.monotonic() - last_heartbeat > 1:
            last_heartbeat = time.monotonic()
            channel.post(Heartbeat())

    # The wait for the next call ends when the coordinator does.
    channel.socket.settimeout(None)
    with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as stack:
        try:
            rank = stack.enter_context(contextlib.closing(make_rank(heartbeat)))
        except Exception as error:
            channel.post(describe_exception(error))
            return not channel.receive()
        channel.post(Heartbeat())
        while call := channel.receive():
            channel.post(perform(rank, call))
        return True
    return False


class ChannelPool(Pool):
    def __init__(self, launch: LaunchConfig) -> None:
        self._launch = launch
        self._channels: dict[int, Channel] = {}
        self._ready = self._failed = False

    @property
    def ended(self) -> bool:
        return not self._channels

    @abstractmethod
    def _loss(self, vanished: list[int]) -> GradwireError:
        """The error for ranks whose sockets closed, in the order in which they did."""

    def _stopped(self, silent: list[int]) -> list[int]:
        """Those that are known to be frozen."""
        return []

    def _readable(self, sources: list[Any], deadline: float) -> list[Any]:
        return readable(sources, deadline)

    def _exchange(self, call: bytes) -> list[bytes]:
        if self.ended:
            raise RankError("the ranks have ended; start new ones")
        try:
            self._await_start()
            for channel in self._channels.values():
                # A rank that has gone is found below, with its cause.
                with contextlib.suppress(OSError):
                    channel.send(call)
            values: dict[int, bytes] = {}
            while waiting := set(self._channels) - set(values):
                replies = self._next_replies(waiting, self._launch.patience)
                values |= {i: each.data for i, each in replies.items() if isinstance(each, Value)}
            return [values[index] for index in sorted(values)]
        except BaseException:
            self._failed = True
            self.close(orderly=False)
            raise

    def _await_start(self) -> None:
        """Left until the first call, so that several pools load torch at the same time."""
        waiting = set() if self._ready else set(self._channels)
        while waiting:
            waiting -= set(self._next_replies(waiting, max(START_SECONDS, self._launch.timeout)))
        self._ready = True

    def _next_replies(self, waiting: set[int], seconds: float) -> dict[int, Reply]:
        indices = {self._channels[index]: index for index in sorted(waiting)}
        ready = self._readable([*indices], time.monotonic() + seconds)
        if not ready:
            raise silence(self._stopped(sorted(waiting)), sorted(waiting))
        replies: dict[int, Reply] = {}
        for index in (indices[channel] for channel in ready):
            reply = self._read(index)
            if reply is None or isinstance(reply, Raised):
                self._fail({index: reply})
            replies[index] = reply
        return replies

    def _read(self, index: int) -> Reply | None:
        try:
            return decode_reply(self._channels[index].receive())
        except (EOFError, OSError):
            return None

    def _fail(self, failures: dict[int, Raised | None]) -> NoReturn:
        """`failures` holds what each rank raised, or None if it vanished, in order of arrival."""
        deadline = time.monotonic() + INQUEST_SECONDS
        while quiet := {each: i for i, each in self._channels.items() if i not in failures}:
            if not (ready := readable(quiet, deadline)):
                break
            for index in (quiet[channel] for channel in ready):
                reply = self._read(index)
                if reply is None or isinstance(reply, Raised):
                    failures[index] = reply
        raised = {index: each for index, each in failures.items() if each}
        # A rank that raises stays alive, so one that vanished did not follow from it.
        vanished = [index for index in failures if index not in raised]
        if vanished or not raised:
            raise self._loss(vanished)
        raise first_raised(raised, one_clock=self._launch.launcher == "local")

    def _hang_up(self) -> None:
        while self._channels:
            _, channel = self._channels.popitem()
            with contextlib.suppress(OSError):
                if not self._failed:
                    channel.send(b"")
                channel.socket.shutdown(socket.SHUT_RDWR)
            channel.socket.close()
