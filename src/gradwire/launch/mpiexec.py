"""Finding an MPI, and starting ranks under it at its best."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from gradwire.errors import UnavailableError

_FIX = "load your site's MPI, name its launcher with --mpiexec, or install gradwire's extra 'mpich'"


@dataclass(frozen=True)
class Mpiexec:
    program: str
    library: str

    @property
    def _is_open_mpi(self) -> bool:
        return self.library.startswith("Open MPI")

    def command(self, ranks: int) -> list[str]:
        # Our ranks take their cores themselves, as under every other backend.
        if self._is_open_mpi:
            flags = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
            return [self.program, *flags, "--host", f"localhost:{ranks}", "-n", str(ranks)]
        # Inside a Slurm job, Hydra would otherwise spread the ranks over the job's nodes.
        return [self.program, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", str(ranks)]

    def environment(self, crowded: bool) -> dict[str, str]:
        """Defaults, which a user's own settings override."""
        # mpi4py would take the first MPI that it finds, which may not be this launcher's.
        prefix = Path(self.program).resolve().parents[1]
        library = "libmpi.so.40" if self._is_open_mpi else "libmpi.so.12"
        places = [prefix / "lib" / library, prefix / "lib64" / library, library, "libmpich.so.12"]
        # The thread level stays mpi4py's default: at a lower one MPICH measured 1.7x slower.
        settings = {}
        if sys.platform == "linux":
            settings["MPI4PY_LIBMPI"] = os.pathsep.join(map(str, places))
        if crowded:
            settings["OMPI_MCA_mpi_yield_when_idle"] = "1"
            settings["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
            settings["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "1"
        return settings


def _library(banner: str) -> str | None:
    version = re.search(r"\d+\.\d+(\.\d+)?", banner)
    for mark, name in (("Open", "Open MPI"), ("Intel", "Intel MPI"), ("HYDRA", "MPICH")):
        if version and mark in banner[:60]:
            return f"{name} {version[0]}"
    return None


def find_mpiexec(name: str = "mpiexec") -> Mpiexec:
    """A bare name is looked for beside this Python, and then on the path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which(os.path.expanduser(name), path=path)  # noqa: PTH111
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
