"""Finding an MPI, and starting ranks under it at its best."""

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
    program: str
    library: str

    @property
    def is_open_mpi(self) -> bool:
        return self.library.startswith("Open MPI")

    def command(self, hosts: tuple[int, ...]) -> list[str]:
        """`hosts` has the ranks of each emulated host, or of the one real one."""
        ranks = sum(hosts)
        # Our ranks take their cores themselves, as under every other backend.
        if self.is_open_mpi:
            flags = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
            return [self.program, *flags, "--host", f"localhost:{ranks}", "-n", str(ranks)]
        # Hydra takes each loopback address for a node. Left alone, it would use a Slurm job's.
        nodes = ",".join(f"127.0.0.{host + 1}:{count}" for host, count in enumerate(hosts))
        return [self.program, "-launcher", "fork", "-hosts", nodes, "-n", str(ranks)]

    def environment(self, crowded: bool) -> dict[str, str]:
        """Defaults, which a user's own settings override."""
        settings = mpi4py_settings(self.program, self.is_open_mpi)
        if crowded:
            settings["OMPI_MCA_mpi_yield_when_idle"] = "1"
            settings["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
            settings["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "1"
        return settings


def mpi4py_settings(program: str, open_mpi: bool) -> dict[str, str]:
    """It would take the first MPI that it finds, which may not be that of `program`."""
    prefix = Path(program).resolve().parent.parent
    library = "libmpi.so.40" if open_mpi else "libmpi.so.12"
    places = [prefix / "lib" / library, prefix / "lib64" / library, library, "libmpich.so.12"]
    # Where `program` is only a wrapper around the rank, the extra `mpich` is a last resort.
    search = os.pathsep.join(map(str, [*places, Path(sys.prefix, "lib", library)]))
    settings = {"MPI4PY_LIBMPI": search} if sys.platform == "linux" else {}
    # At mpi4py's default level Open MPI gives up a UCX that was built without threads. At any
    # lower one, MPICH measured 1.7x slower.
    return settings | ({"MPI4PY_RC_THREAD_LEVEL": "serialized"} if open_mpi else {})


def _library(banner: str) -> str | None:
    version = re.search(r"\d+\.\d+(\.\d+)?", banner)
    for mark, name in (("Open", "Open MPI"), ("Intel", "Intel MPI"), ("HYDRA", "MPICH")):
        if version and mark in banner[:60]:
            return f"{name} {version[0]}"
    return None


def find_mpiexec(name: str = "mpiexec") -> Mpiexec:
    """A bare name is looked for beside this Python, and then on the path."""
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
    library = _library(banner)
    if library is None:
        raise UnavailableError(f"{program} is not the mpiexec of MPICH or Open MPI; {_FIX}")
    return Mpiexec(str(Path(program).absolute()), library)
