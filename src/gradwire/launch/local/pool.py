"""The local launcher: ranks on this machine, reached over a Unix socket in a private folder."""

import contextlib
import os
import socket
import time
import warnings
from typing import Any

import msgspec
import psutil

from gradwire.errors import GradwireError, RankError, UnavailableError, WaitTimeoutError
from gradwire.launch.channel import Channel, readable
from gradwire.launch.channel_pool import ChannelPool
from gradwire.launch.local.mpiexec import Mpiexec
from gradwire.launch.local.supervisor import Job, worker_command
from gradwire.launch.local.supervisor_client import SupervisorClient, describe_status
from gradwire.launch.local.worker import WorkerConfig
from gradwire.launch.pool import START_SECONDS, LaunchConfig
from gradwire.system.cores import capacity, share_out
from gradwire.units import ranks_text


class LocalPool(ChannelPool):
    """With `mpi`, that launcher starts the ranks.

    Every mpiexec listens on all interfaces, as does whatever `exposed` names, so those get a
    private network. Where the system forbids one, `open_network` says whether to go on regardless.
    """

    def __init__(
        self,
        launch: LaunchConfig,
        mpi: Mpiexec | None = None,
        open_network: bool = False,
        exposed: str | None = None,
    ) -> None:
        super().__init__(launch)
        self._mpi = mpi
        self._exposure = "mpiexec listens on every interface" if mpi else exposed
        self._pids: dict[int, int] = {}
        defaults = mpi.environment(launch.ranks > capacity()) if mpi else {}
        # A shell that srun started has these, and our ranks would take them for their own.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PMI_", "PMIX_"))}
        environment = {**defaults, **inherited, "NCCL_SOCKET_IFNAME": "lo"}
        self._kept = SupervisorClient(environment, None if mpi else launch.fork_server)
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(self._kept.folder / "control"))
                listener.listen(launch.ranks)
                self._start(open_network and not launch.emulated)
                self._seat_ranks(listener)
        except BaseException:
            self.close(orderly=False)
            raise

    def _start(self, open_network: bool) -> None:
        launch = self._launch
        mpiexec = self._mpi and self._mpi.command(launch.emulated or (launch.ranks,))
        job = Job(
            commands=[[*mpiexec, *worker_command(self._kept.folder)]] if mpiexec else [],
            ranks=0 if mpiexec else launch.ranks,
            private_network=self._exposure is not None,
            network_optional=open_network,
            links=[*(launch.links or [None] * len(launch.emulated))],
            verbose=launch.verbose,
        )
        forbidden = self._kept.start(job).forbidden
        if forbidden and launch.emulated:
            raise UnavailableError(
                f"cannot emulate hosts here ({forbidden}); it takes user and network namespaces: "
                "see sysctl user.max_user_namespaces, AppArmor, or your container's seccomp profile"
            )
        if forbidden:
            exposure = f"{self._exposure} (no private network: {forbidden})"
            if not open_network:
                raise UnavailableError(f"{exposure}; name it with --backend to accept that")
            warnings.warn(exposure, stacklevel=1)

    def _seat_ranks(self, listener: socket.socket) -> None:
        everyone = set(range(self._launch.ranks))
        shares = share_out(self._launch.ranks)
        deadline = time.monotonic() + max(START_SECONDS, self._launch.timeout)
        while absent := sorted(everyone - set(self._channels)):
            if not self._readable([listener], deadline):
                raise WaitTimeoutError(
                    f"{ranks_text(absent)} did not start within the timeout; try --verbose"
                )
            channel = Channel(listener.accept()[0])
            channel.socket.settimeout(self._launch.patience)
            try:
                index, pid = msgspec.msgpack.decode(channel.receive(), type=tuple[int, int])
                self._channels[index], self._pids[index] = channel, pid
                channel.post(WorkerConfig(self._launch, shares[index]))
            except (EOFError, OSError):
                self._fail({})

    def _readable(self, sources: list[Any], deadline: float) -> list[Any]:
        ready = readable([*sources, self._kept.channel], deadline)
        if self._kept.channel in ready:  # a process has ended
            self._kept.read_exit()
            self._fail({})
        return ready

    def _stopped(self, silent: list[int]) -> list[int]:
        stopped = []
        for index in silent:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(self._pids[index]).status() == psutil.STATUS_STOPPED:
                    stopped.append(index)
        return stopped

    def _loss(self, vanished: list[int]) -> GradwireError:
        process = 0 if self._mpi else next(iter(vanished or self._kept.statuses), 0)
        self._kept.await_exits({process}, 1.0)
        status = self._kept.statuses.get(process)
        how = "ended" if status is None else describe_status(status)
        if self._mpi:
            # It ends all ranks once one has gone, so the first to go is the cause.
            who = f"rank {vanished[0]} died, and " if vanished else ""
            return RankError(f"{who}mpiexec {how}{self._kept.last_words(0)}")
        return RankError(f"rank {process} {how}{self._kept.last_words(process)}")

    def abort(self) -> None:
        """Makes a call that is running in another thread fail soon, which ends the ranks."""
        # The supervisor takes this as the order to end them, and the call is watching it.
        with contextlib.suppress(OSError):
            self._kept.channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self, orderly: bool = True) -> None:
        try:
            if orderly and not self.ended:
                self._hang_up()
                self._kept.await_exits(set(range(1 if self._mpi else self._launch.ranks)), 10)
        finally:
            self._kept.close()
            self._hang_up()
