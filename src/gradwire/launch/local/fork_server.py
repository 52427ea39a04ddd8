"""Runs a process that imports torch once, and then forks a supervisor for each pool.

The supervisor forks the pool's ranks in turn. This saves the seconds that each of a run's many
ranks would spend importing. Ranks from one fork server share its memory layout and its hash seed,
so it restarts once all its pools have ended: launches must differ as separate runs do.
"""

import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from gradwire.launch.channel import Channel, wait_readable
from gradwire.launch.local import supervisor
from gradwire.launch.local.supervisor_client import LauncherState, startup_log
from gradwire.system.imports import freeze_gc

# If one of these is set, OpenMP would bind every rank to the cores that the fork server had.
_AFFINITY_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RANK_MODULES = ("numpy", "gradwire.launch.local.worker", "gradwire.launch.rank")
# The modules to preload for training. torch imports this one when the first optimizer is created.
FOR_TRAINING = ("torch._dynamo",)


@contextmanager
def fork_server(modules: Sequence[str] = ()) -> Iterator[str | None]:
    """Starts a fork server that preloads `modules` too, and ends it after the block.

    Yields its address, for `LaunchConfig.fork_server`, or None where forking is not safe.
    """
    if sys.platform != "linux" or any(name in os.environ for name in _AFFINITY_VARIABLES):
        yield None
        return
    folder = supervisor.make_private_folder()
    address = str(folder / "socket")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        process = subprocess.Popen(
            [*supervisor.module_command(__name__), str(os.getpid()), *modules],
            stdin=listener.fileno(),
            # No thread pool may start before a fork. Each rank sets its own number of threads.
            env={**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)},
            start_new_session=True,
        )
    try:
        yield address
    finally:
        process.kill()
        process.wait(30)
        shutil.rmtree(folder, ignore_errors=True)


def _become_supervisor(channel: Channel, parent_pid: int, preloaded: bool) -> None:
    """Adopts the launcher's environment and folder in a forked child, and runs a supervisor."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    state = channel.receive_object(LauncherState)
    os.environ.clear()
    os.environb.update(state.environment)
    os.chdir(state.working_folder)
    tempfile.tempdir = None
    supervisor.supervise(channel, parent_pid, forks=preloaded)


def _serve(listener: socket.socket, owner_pid: int, preloaded: bool) -> None:
    """Forks a supervisor for each connection, for as long as the server's parent lives."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no supervisor lingers as a zombie
    own_pid, used = os.getpid(), False
    while os.getppid() == owner_pid:
        if not wait_readable([listener], time.monotonic() + 0.5):
            continue
        if used and not psutil.Process().children():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.execv(sys.executable, sys.orig_argv)
        used = True
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            try:
                listener.close()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                _become_supervisor(Channel(connection), own_pid, preloaded)
            except (EOFError, ConnectionError):
                pass  # the launcher has disconnected
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)


def _preload(modules: Sequence[str], log: Path) -> bool:
    """Imports what ranks need, and returns whether all of it loaded.

    If not, ranks start as new processes. They meet the same error, and the launcher reports it.
    What libraries print as they load goes to `log`. The launcher quotes that if one of them
    crashes this process, unless it has met the same problem itself.
    """
    saved_stderr = os.dup(2)
    with log.open("wb") as file:
        os.dup2(file.fileno(), 2)
    try:
        with freeze_gc():
            for module in (*_RANK_MODULES, *modules):
                importlib.import_module(module)
    except Exception:
        return False
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
    return True


def main() -> None:
    owner_pid, *modules = sys.argv[1:]
    listener = socket.socket(fileno=os.dup(0))
    address = listener.getsockname()
    _serve(listener, int(owner_pid), _preload(modules, startup_log(address)))
    shutil.rmtree(Path(address).parent, ignore_errors=True)


if __name__ == "__main__":
    main()
