"""Lists the backends. A new one is a file in this folder and an entry here.

The table names their code without importing it, so that plans and --help need no torch.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """Describes how to connect to one backend, and what it needs."""

    # The ways to connect, each as `module:callable`. A benchmark tries each and keeps the fastest;
    # other callers use the first.
    variants: tuple[str, ...]
    devices: tuple[str, ...] = ("cpu",)
    # Sizes in which to try cutting a long message, so that adding one piece overlaps the next.
    # There are none for a backend that adds as the bytes arrive.
    pieces: tuple[int, ...] = ()
    # The module that it imports, the name by which users know that, and our extra that has it.
    needs: tuple[str, str, str] | None = None


_PIECES = (2**18, 2**20, 2**23)

BACKENDS = {
    "gradwire": Backend(("gradwire.comm.connect:join_engine",)),
    "tcp": Backend(("gradwire.comm.backends.tcp:Tcp",), pieces=_PIECES),
    "gloo": Backend(
        ("gradwire.comm.backends.gloo:Gloo", "gradwire.comm.backends.gloo:with_two_connections"),
        devices=("cpu", "cuda"),
        pieces=_PIECES[1:],
    ),
    "nccl": Backend(("gradwire.comm.backends.nccl:Nccl",), devices=("cuda",), pieces=(2**25,)),
    "mpi": Backend(("gradwire.comm.backends.mpi:Mpi",), pieces=_PIECES),
    "grpc": Backend(("gradwire.comm.backends.grpc:Grpc",), needs=("grpc", "grpcio", "grpc")),
    "ray": Backend(
        ("gradwire.comm.backends.ray:Ray",), pieces=(2**23, 2**25), needs=("ray", "Ray", "ray")
    ),
}
# The backends that torch.distributed, and so DDP, can run on.
TORCH_BACKENDS = ("gloo", "nccl", "gradwire")
