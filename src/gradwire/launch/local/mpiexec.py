"""Finds an MPI launcher, and gives the command and settings that run ranks well under it."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from gradwire.errors import UnavailableError
from gradwire.system.files import user_path

_FIX = "load your site's MPI, name its launcher with --mpiexec, or install gradwire's extra 'mpich'"


@dataclass(frozen=True)
class Mpiexec:
    """Holds the path of an MPI launcher, and the name and version of its library."""

    program: str
    library: str

    @property
    def is_open_mpi(self) -> bool:
        return self.library.startswith("Open MPI")

    def command(self, hosts: tuple[int, ...]) -> list[str]:
        """Returns the mpiexec command line, to which the ranks' own command is appended.

        `hosts` has the number of ranks on each emulated host, or on the one real host.
        """
        ranks = sum(hosts)
        # mpiexec must not bind the ranks, which set their own affinity as with other backends.
        if self.is_open_mpi:
            flags = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
            return [self.program, *flags, "--host", f"localhost:{ranks}", "-n", str(ranks)]
        # MPICH's launcher, Hydra, treats each loopback address as a node. Without these flags it
        # would use the nodes of a surrounding Slurm job.
        nodes = ",".join(f"127.0.0.{host + 1}:{count}" for host, count in enumerate(hosts))
        return [self.program, "-launcher", "fork", "-hosts", nodes, "-n", str(ranks)]

    def environment(self, oversubscribed: bool) -> dict[str, str]:
        """Returns default environment variables for the ranks, which the user's own override."""
        settings = mpi4py_settings(self.program, self.is_open_mpi)
        if oversubscribed:
            settings["OMPI_MCA_mpi_yield_when_idle"] = "1"
            settings["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
            settings["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "1"
        return settings


def mpi4py_settings(program: str, open_mpi: bool) -> dict[str, str]:
    """Returns the environment variables that make mpi4py load the MPI library of `program`.

    Without them it would load the first MPI that it finds.
    """
    prefix = Path(program).resolve().parent.parent
    library = "libmpi.so.40" if open_mpi else "libmpi.so.12"
    candidates = [prefix / "lib" / library, prefix / "lib64" / library, library, "libmpich.so.12"]
    # Where `program` is only a wrapper around the rank, the extra `mpich` is a last resort.
    search = os.pathsep.join(map(str, [*candidates, Path(sys.prefix, "lib", library)]))
    settings = {"MPI4PY_LIBMPI": search} if sys.platform == "linux" else {}
    # At mpi4py's default thread level, Open MPI does not use a UCX that was built without threads.
    # MPICH keeps the default, since it measured 1.7x slower at any lower level.
    return settings | ({"MPI4PY_RC_THREAD_LEVEL": "serialized"} if open_mpi else {})


def _parse_library(banner: str) -> str | None:
    """Returns the MPI's name and version from the output of `mpiexec --version`, if known."""
    version = re.search(r"\d+\.\d+(\.\d+)?", banner)
    for marker, name in (("Open", "Open MPI"), ("Intel", "Intel MPI"), ("HYDRA", "MPICH")):
        if version and marker in banner[:60]:
            return f"{name} {version[0]}"
    return None


def find_mpiexec(name: str = "mpiexec") -> Mpiexec:
    """Finds and identifies an MPI launcher.

    A bare name is looked for beside this Python, and then on the PATH.
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which(user_path(name), path=path)
    if program is None:
        raise UnavailableError(f"{name} was not found; {_FIX}")
    try:
        banner = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"{program} does not run ({error}); {_FIX}") from None
    library = _parse_library(banner)
    if library is None:
        raise UnavailableError(f"{program} is not the mpiexec of MPICH or Open MPI; {_FIX}")
    return Mpiexec(str(Path(program).absolute()), library)
