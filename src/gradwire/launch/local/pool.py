"""Starts ranks on this machine, and calls them over a Unix socket in a private folder."""

import contextlib
import os
import socket
import time
import warnings
from typing import Any

import psutil

from gradwire.errors import GradwireError, RankError, UnavailableError, WaitTimeoutError
from gradwire.launch.channel import Channel, wait_readable
from gradwire.launch.channel_pool import ChannelPool
from gradwire.launch.config import START_SECONDS, LaunchConfig
from gradwire.launch.local.mpiexec import Mpiexec
from gradwire.launch.local.supervisor import Job, worker_command
from gradwire.launch.local.supervisor_client import SupervisorClient, describe_status
from gradwire.launch.local.worker import WorkerConfig
from gradwire.system.cores import capacity, share_out
from gradwire.units import ranks_text


class LocalPool(ChannelPool):
    """Runs ranks on this machine under a supervisor, through the launcher `mpi` if it is given.

    Ranks that would listen on every interface get a private network. That holds under every
    mpiexec, and whenever `exposed` is given, which is the text that says what listens. Where the
    system forbids a private network, `open_network` says whether to go on with a warning.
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
        # A shell that srun started has PMI variables, which our ranks would mistake for their own.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PMI_", "PMIX_"))}
        environment = {**defaults, **inherited, "NCCL_SOCKET_IFNAME": "lo"}
        self._supervisor = SupervisorClient(environment, None if mpi else launch.fork_server)
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(self._supervisor.folder / "control"))
                listener.listen(launch.ranks)
                self._start(open_network and not launch.emulated)
                self._accept_ranks(listener)
        except BaseException:
            self.close(orderly=False)
            raise

    def _start(self, open_network: bool) -> None:
        """Has the supervisor set up the network and start the ranks, or the mpiexec that does."""
        launch = self._launch
        mpiexec = self._mpi and self._mpi.command(launch.emulated or (launch.ranks,))
        job = Job(
            commands=[[*mpiexec, *worker_command(self._supervisor.folder)]] if mpiexec else [],
            ranks=0 if mpiexec else launch.ranks,
            private_network=self._exposure is not None,
            network_optional=open_network,
            links=[*(launch.links or [None] * len(launch.emulated))],
            verbose=launch.verbose,
        )
        reason = self._supervisor.start(job).network_error
        if reason and launch.emulated:
            raise UnavailableError(
                f"cannot emulate hosts here ({reason}); it takes user and network namespaces: "
                "see sysctl user.max_user_namespaces, AppArmor, or your container's seccomp profile"
            )
        if reason:
            exposure = f"{self._exposure} (no private network: {reason})"
            if not open_network:
                raise UnavailableError(f"{exposure}; name it with --backend to accept that")
            warnings.warn(exposure, stacklevel=1)

    def _accept_ranks(self, listener: socket.socket) -> None:
        """Accepts each rank's connection, and sends it the settings and its share of the cores."""
        all_ranks = set(range(self._launch.ranks))
        shares = share_out(self._launch.ranks)
        deadline = time.monotonic() + max(START_SECONDS, self._launch.timeout)
        while missing := sorted(all_ranks - set(self._channels)):
            if not self._wait_readable([listener], deadline):
                raise WaitTimeoutError(
                    f"{ranks_text(missing)} did not start within the timeout; try --verbose"
                )
            channel = Channel(listener.accept()[0])
            channel.socket.settimeout(self._launch.heartbeat_timeout)
            try:
                index, pid = channel.receive_object(tuple[int, int])
                self._channels[index], self._pids[index] = channel, pid
                channel.send_object(WorkerConfig(self._launch, shares[index]))
            except (EOFError, OSError):
                self._raise_first_failure({})

    def _wait_readable(self, sources: list[Any], deadline: float) -> list[Any]:
        ready = wait_readable([*sources, self._supervisor.channel], deadline)
        if self._supervisor.channel in ready:  # a process has ended
            self._supervisor.read_exit()
            self._raise_first_failure({})
        return ready

    def _frozen_ranks(self, silent: list[int]) -> list[int]:
        stopped = []
        for index in silent:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(self._pids[index]).status() == psutil.STATUS_STOPPED:
                    stopped.append(index)
        return stopped

    def _exit_error(self, disconnected: list[int]) -> GradwireError:
        process = 0 if self._mpi else next(iter(disconnected or self._supervisor.statuses), 0)
        self._supervisor.await_exits({process}, 1.0)
        status = self._supervisor.statuses.get(process)
        outcome = "ended" if status is None else describe_status(status)
        if self._mpi:
            # mpiexec ends all ranks once one has died, so the first to disconnect is the cause.
            prefix = f"rank {disconnected[0]} died, and " if disconnected else ""
            return RankError(f"{prefix}mpiexec {outcome}{self._supervisor.describe_output(0)}")
        return RankError(f"rank {process} {outcome}{self._supervisor.describe_output(process)}")

    def abort(self) -> None:
        """Makes a call that is running in another thread fail soon, which ends the ranks."""
        # The supervisor ends the ranks when its channel closes, and the call watches that channel.
        with contextlib.suppress(OSError):
            self._supervisor.channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self, orderly: bool = True) -> None:
        try:
            if orderly and not self.ended:
                self._disconnect()
                self._supervisor.await_exits(set(range(1 if self._mpi else self._launch.ranks)), 10)
        finally:
            self._supervisor.close()
            self._disconnect()
