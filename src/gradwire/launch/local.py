"""The local launcher: ranks on this machine, reached over a Unix socket in a private folder."""

import contextlib
import os
import socket
import time
import warnings
from typing import Any, NoReturn

import msgspec
import psutil

from gradwire.errors import GradwireError, RankError, UnavailableError, WaitTimeoutError
from gradwire.launch.calls import Raised, Reply, Value, decode_reply
from gradwire.launch.channel import Channel, readable
from gradwire.launch.keeper import Job
from gradwire.launch.kept import Kept, describe_status, python_module
from gradwire.launch.mpiexec import Mpiexec
from gradwire.launch.pool import START_SECONDS, Launch, Pool
from gradwire.launch.worker import Seat
from gradwire.system.cores import capacity, share_out
from gradwire.units import ranks_text

# One rank's failure makes its peers fail too. This is how long to look for the first.
_INQUEST_SECONDS = 0.3

_LOOPBACK_ONLY = {"NCCL_SOCKET_IFNAME": "lo"}


class LocalPool(Pool):
    """With `mpi`, that launcher starts the ranks.

    Every mpiexec listens on all interfaces, so it is given a private network. Where the system
    forbids one, `open_network` says whether to go on regardless.
    """

    def __init__(
        self, launch: Launch, mpi: Mpiexec | None = None, open_network: bool = False
    ) -> None:
        self._launch, self._mpi = launch, mpi
        self._channels: dict[int, Channel] = {}
        self._pids: dict[int, int] = {}
        self._ready = False
        defaults = mpi.environment(launch.ranks > capacity()) if mpi else {}
        self._kept = Kept({**_LOOPBACK_ONLY, **defaults, **os.environ})
        try:
            self._start(open_network)
        except BaseException:
            self.close(orderly=False)
            raise

    @property
    def ended(self) -> bool:
        return not self._channels

    def _start(self, open_network: bool) -> None:
        ranks = self._launch.ranks
        worker = [*python_module("gradwire.launch.worker"), str(self._kept.folder)]
        if self._mpi:
            commands = [[*self._mpi.command(ranks), *worker]]
        else:
            commands = [[*worker, str(index)] for index in range(ranks)]
        job = Job(
            commands=commands,
            private_network=self._mpi is not None,
            network_optional=open_network,
            verbose=self._launch.verbose,
        )
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._kept.folder / "control"))
            listener.listen(ranks)
            if forbidden := self._kept.start(job).forbidden:
                exposure = f"mpiexec listens on every interface (no private network: {forbidden})"
                if not open_network:
                    raise UnavailableError(f"{exposure}; name it with --backend to accept that")
                warnings.warn(exposure, stacklevel=1)
            self._seat_ranks(listener)

    def _seat_ranks(self, listener: socket.socket) -> None:
        everyone = set(range(self._launch.ranks))
        shares = share_out(self._launch.ranks)
        deadline = time.monotonic() + max(START_SECONDS, self._launch.timeout)
        while absent := sorted(everyone - set(self._channels)):
            if not self._readable([listener], deadline):
                raise WaitTimeoutError(f"{ranks_text(absent)} did not start; try --verbose")
            channel = Channel(listener.accept()[0])
            channel.socket.settimeout(self._launch.patience)
            try:
                index, pid = msgspec.msgpack.decode(channel.receive(), type=tuple[int, int])
                self._channels[index], self._pids[index] = channel, pid
                channel.post(Seat(self._launch, shares[index]))
            except (EOFError, OSError):
                self._fail({})

    def _readable(self, sources: list[Any], deadline: float) -> list[Any]:
        """Those of `sources` with news; none at the deadline. Raises if a process ends."""
        ready = readable([*sources, self._kept.channel], deadline)
        if self._kept.channel in ready:
            self._kept.read_exit()
            self._fail({})
        return ready

    def _next_replies(self, waiting: set[int], deadline: float) -> dict[int, Reply]:
        ready = self._readable([self._channels[index] for index in waiting], deadline)
        if not ready:
            raise self._silence(sorted(waiting))
        replies: dict[int, Reply] = {}
        for index in waiting:
            if self._channels[index] in ready:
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
                replies = self._next_replies(waiting, time.monotonic() + self._launch.patience)
                values |= {i: each.data for i, each in replies.items() if isinstance(each, Value)}
            return [values[index] for index in sorted(values)]
        except BaseException:
            self.close(orderly=False)
            raise

    def _await_start(self) -> None:
        """Left until the first call, so that several pools load torch at the same time."""
        waiting = set() if self._ready else set(self._channels)
        while waiting:
            deadline = time.monotonic() + max(START_SECONDS, self._launch.timeout)
            waiting -= set(self._next_replies(waiting, deadline))
        self._ready = True

    def _silence(self, waiting: list[int]) -> WaitTimeoutError:
        """A stopped rank is the cause, where there is one; the others only wait for it."""
        stopped = []
        for index in waiting:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(self._pids[index]).status() == psutil.STATUS_STOPPED:
                    stopped.append(index)
        state = "was stopped and " if stopped else ""
        return WaitTimeoutError(
            f"{ranks_text(stopped or waiting)} {state}did not answer in time; "
            "if one call can take that long, raise --timeout"
        )

    def _fail(self, failures: dict[int, Raised | None]) -> NoReturn:
        """`failures` holds what each rank raised, or None if it vanished, in order of arrival."""
        deadline = time.monotonic() + _INQUEST_SECONDS
        while quiet := {each: i for i, each in self._channels.items() if i not in failures}:
            if not (ready := readable(quiet, deadline)):
                break
            for index in (quiet[channel] for channel in ready):
                reply = self._read(index)
                if reply is None or isinstance(reply, Raised):
                    failures[index] = reply
        raise self._first(failures)

    def _first(self, failures: dict[int, Raised | None]) -> GradwireError:
        raised = {index: each for index, each in failures.items() if each}
        # A rank that raises stays alive, so one that vanished did not follow from it.
        vanished = [index for index in failures if index not in raised]
        if raised and not vanished:
            index = min(raised, key=lambda index: raised[index].when)
            return raised[index].error(index)
        process = 0 if self._mpi else next(iter(vanished or self._kept.statuses), 0)
        self._kept.await_exits({process}, 1.0)
        status = self._kept.statuses.get(process)
        how = "ended" if status is None else describe_status(status)
        if self._mpi:
            # It ends all ranks once one has gone, so the first to go is the cause.
            who = f"rank {vanished[0]} died, and " if vanished else ""
            return RankError(f"{who}mpiexec {how}{self._kept.last_words(0)}")
        return RankError(f"rank {process} {how}{self._kept.last_words(process)}")

    def close(self, orderly: bool = True) -> None:
        try:
            if orderly and self._channels:
                for channel in self._channels.values():
                    with contextlib.suppress(OSError):
                        channel.socket.shutdown(socket.SHUT_RDWR)
                self._kept.await_exits(set(range(1 if self._mpi else len(self._channels))), 10)
        finally:
            self._kept.close()
            while self._channels:
                self._channels.popitem()[1].socket.close()
