"""A stand-in for `python` that has torch loaded already.

The tests start several hundred processes, and importing torch costs each of them seconds. The
stand-in hands its arguments, files, environment and namespaces to a server, which forks. The rest
is real: each rank is a process, and torchrun, mpiexec and Ray start them.

Such a process is no descendant of the one that started it. Tests of what a run prints on start-up,
whom it calls and what it leaves behind therefore use the real Python, as all do with COLD=1.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
REAL = Path(sysconfig.get_path("scripts"))


def _fill(programs):
    """With the environment's programs, of which those in Python run on the stand-in."""
    scripts = {"python": f"#!{sys.executable} -IS\n{(HERE / 'client.py').read_text()}"}
    for name, module in (("gradwire", "gradwire"), ("torchrun", "torch.distributed.run")):
        scripts[name] = f'#!/bin/sh\nexec {programs}/python -P -m {module} "$@"\n'
    for name, text in scripts.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    for program in REAL.iterdir():
        if program.name not in scripts:
            (programs / program.name).symlink_to(program)


@contextlib.contextmanager
def warm_programs():
    """A folder to use in place of the environment's `bin`."""
    programs = Path(tempfile.mkdtemp(prefix="warm-", dir="/tmp"))
    _fill(programs)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(programs / "socket"))
        listener.listen(100)
        server = subprocess.Popen(
            [sys.executable, "-P", HERE / "server.py"],
            stdin=listener.fileno(),
            # torch reads these as it loads. No pool of threads may start before a fork.
            env=os.environ | {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"},
            start_new_session=True,
        )
    try:
        yield programs
    finally:
        server.kill()
        server.wait(30)
        shutil.rmtree(programs)
