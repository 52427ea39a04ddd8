"""A process that imports torch once, and forks a supervisor for each pool, which forks its ranks.

Importing takes each rank seconds, and a run has many. Ranks of one fork_server share its layout in
memory and its hash seed, so it starts afresh once all its pools have ended: launches must differ
as separate runs do.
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

import msgspec
import psutil

from gradwire.launch.channel import Channel, readable
from gradwire.launch.local import supervisor
from gradwire.launch.local.supervisor_client import Order, startup_log
from gradwire.system.imports import freeze_gc

# With these, OpenMP would bind every rank to the cores that the fork_server had.
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# torch's optimizers load this when the first is made.
FOR_TRAINING = ("torch._dynamo",)


@contextmanager
def fork_server(modules: Sequence[str] = ()) -> Iterator[str | None]:
    """Its address, for `LaunchConfig.fork_server`. None where forking is not safe."""
    if sys.platform != "linux" or any(name in os.environ for name in _BINDING):
        yield None
        return
    folder = supervisor.private_folder()
    address = str(folder / "socket")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        process = subprocess.Popen(
            [
                *supervisor.python_module("gradwire.launch.local.fork_server"),
                str(os.getpid()),
                *modules,
            ],
            stdin=listener.fileno(),
            # No pool of threads may start before a fork. Each rank sets its own number.
            env={**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)},
            start_new_session=True,
        )
    try:
        yield address
    finally:
        process.kill()
        process.wait(30)
        shutil.rmtree(folder, ignore_errors=True)


def _become_supervisor(channel: Channel, parent: int, loaded: bool) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    order = msgspec.msgpack.decode(channel.receive(), type=Order)
    os.environ.clear()
    os.environb.update(order.environment)
    os.chdir(order.working_folder)
    tempfile.tempdir = None
    supervisor.keep(channel, parent, forks=loaded)


def _serve(listener: socket.socket, owner: int, loaded: bool) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no supervisor lingers as a zombie
    own, used = os.getpid(), False
    while os.getppid() == owner:
        if not readable([listener], time.monotonic() + 0.5):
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
                _become_supervisor(Channel(connection), own, loaded)
            except (EOFError, ConnectionError):
                pass  # the launcher has given up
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
    errors = os.dup(2)
    with log.open("wb") as file:
        os.dup2(file.fileno(), 2)
    try:
        with freeze_gc():
            for module in (
                "numpy",
                "gradwire.launch.local.worker",
                "gradwire.launch.rank",
                *modules,
            ):
                importlib.import_module(module)
    except Exception:
        return False
    finally:
        os.dup2(errors, 2)
        os.close(errors)
    return True


def main() -> None:
    owner, *modules = sys.argv[1:]
    listener = socket.socket(fileno=os.dup(0))
    address = listener.getsockname()
    _serve(listener, int(owner), _preload(modules, startup_log(address)))
    shutil.rmtree(Path(address).parent, ignore_errors=True)


if __name__ == "__main__":
    main()
