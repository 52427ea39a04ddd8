"""Implements both ends of a pool whose ranks receive their calls over sockets."""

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
    earliest_error,
    run_call,
)
from gradwire.launch.channel import Channel, wait_readable
from gradwire.launch.config import START_SECONDS, LaunchConfig
from gradwire.launch.pool import FAILURE_GRACE_SECONDS, Pool, timeout_error

# `Rank` loads torch, which a local rank may do only after it has set its cores and threads.
if TYPE_CHECKING:
    from gradwire.launch.rank import Rank


def serve(channel: Channel, make_rank: Callable[[Callable[[], None]], "Rank"]) -> bool:
    """Runs the coordinator's calls on this rank until the coordinator disconnects.

    `make_rank` is given the heartbeat function. Returns True after an orderly shutdown, which the
    coordinator signals with an empty message.
    """
    last_heartbeat = time.monotonic()

    def heartbeat() -> None:
        nonlocal last_heartbeat
        if time.monotonic() - last_heartbeat > 1:
            last_heartbeat = time.monotonic()
            channel.send_object(Heartbeat())

    # The wait for the next call needs no timeout, since the socket closes if the coordinator ends.
    channel.socket.settimeout(None)
    with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as stack:
        try:
            rank = stack.enter_context(contextlib.closing(make_rank(heartbeat)))
        except Exception as error:
            channel.send_object(describe_exception(error))
            return not channel.receive()
        channel.send_object(Heartbeat())
        while call := channel.receive():
            channel.send_object(run_call(rank, call))
        return True
    return False


class ChannelPool(Pool):
    """Sends calls over one `Channel` per rank, and works out which rank caused a failure.

    Subclasses start the ranks and fill `_channels`.
    """

    def __init__(self, launch: LaunchConfig) -> None:
        self._launch = launch
        self._channels: dict[int, Channel] = {}
        self._ready = self._failed = False

    @property
    def ended(self) -> bool:
        return not self._channels

    @abstractmethod
    def _exit_error(self, disconnected: list[int]) -> GradwireError:
        """Returns the error for the ranks whose sockets closed, given in the order of closing."""

    def _frozen_ranks(self, silent: list[int]) -> list[int]:
        """Returns the ranks in `silent` whose processes are known to be stopped."""
        return []

    def _wait_readable(self, sources: list[Any], deadline: float) -> list[Any]:
        """Calls `wait_readable`. Subclasses override this to watch for other events too."""
        return wait_readable(sources, deadline)

    def _exchange(self, call: bytes) -> list[bytes]:
        if self.ended:
            raise RankError("the ranks have ended; start new ones")
        try:
            self._await_start()
            for channel in self._channels.values():
                # If a rank has died, reading its reply below fails too, and reports the cause.
                with contextlib.suppress(OSError):
                    channel.send(call)
            values: dict[int, bytes] = {}
            while waiting := set(self._channels) - set(values):
                replies = self._next_replies(waiting, self._launch.heartbeat_timeout)
                values |= {i: r.data for i, r in replies.items() if isinstance(r, Value)}
            return [values[index] for index in sorted(values)]
        except BaseException:
            self._failed = True
            self.close(orderly=False)
            raise

    def _await_start(self) -> None:
        """Waits until every rank has reported that it is ready.

        This is left until the first call, so that several pools load torch at the same time.
        """
        waiting = set() if self._ready else set(self._channels)
        while waiting:
            waiting -= set(self._next_replies(waiting, max(START_SECONDS, self._launch.timeout)))
        self._ready = True

    def _next_replies(self, waiting: set[int], seconds: float) -> dict[int, Reply]:
        """Returns the next replies of the `waiting` ranks. Raises on a failure or a timeout."""
        indices = {self._channels[index]: index for index in sorted(waiting)}
        ready = self._wait_readable([*indices], time.monotonic() + seconds)
        if not ready:
            raise timeout_error(self._frozen_ranks(sorted(waiting)), sorted(waiting))
        replies: dict[int, Reply] = {}
        for index in (indices[channel] for channel in ready):
            reply = self._read(index)
            if reply is None or isinstance(reply, Raised):
                self._raise_first_failure({index: reply})
            replies[index] = reply
        return replies

    def _read(self, index: int) -> Reply | None:
        """Returns the next reply of a rank, or None if its socket has closed."""
        try:
            return decode_reply(self._channels[index].receive())
        except (EOFError, OSError):
            return None

    def _raise_first_failure(self, failures: dict[int, Raised | None]) -> NoReturn:
        """Briefly collects the other ranks' failures, and raises the one that caused the rest.

        `failures` holds what each rank raised, or None if it disconnected, in order of arrival.
        """
        deadline = time.monotonic() + FAILURE_GRACE_SECONDS
        while remaining := {c: i for i, c in self._channels.items() if i not in failures}:
            if not (ready := wait_readable(remaining, deadline)):
                break
            for index in (remaining[channel] for channel in ready):
                reply = self._read(index)
                if reply is None or isinstance(reply, Raised):
                    failures[index] = reply
        raised = {index: error for index, error in failures.items() if error}
        # A rank that raises stays alive, so a rank that died is the cause and not a consequence.
        disconnected = [index for index in failures if index not in raised]
        if disconnected or not raised:
            raise self._exit_error(disconnected)
        raise earliest_error(raised, same_clock=self._launch.launcher == "local")

    def _disconnect(self) -> None:
        """Closes every channel, after signalling an orderly shutdown unless a call has failed."""
        while self._channels:
            _, channel = self._channels.popitem()
            with contextlib.suppress(OSError):
                if not self._failed:
                    channel.send(b"")
                channel.socket.shutdown(socket.SHUT_RDWR)
            channel.socket.close()
