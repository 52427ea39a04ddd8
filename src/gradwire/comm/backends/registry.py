"""The table of backends. A new one is a file under comm/ and an entry here.

It names their code without importing it, so that plans and --help need no torch.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    # Ways to connect, as `file:callable` under comm/. A benchmark tries each and keeps the
    # fastest; other callers use the first.
    variants: tuple[str, ...]
    devices: tuple[str, ...] = ("cpu",)
    # Sizes in which to try cutting a long message, so that adding one piece overlaps the next.
    # There are none for a backend that adds as the bytes arrive.
    pieces: tuple[int, ...] = ()
    # The module that it imports, the name by which users know that, and our extra that has it.
    needs: tuple[str, str, str] | None = None


_PIECES = (2**18, 2**20, 2**23)

BACKENDS = {
    "gradwire": Backend(("connect:join_engine",)),
    "tcp": Backend(("backends.tcp:Tcp",), pieces=_PIECES),
    "gloo": Backend(
        ("backends.gloo:Gloo", "backends.gloo:with_two_connections"), ("cpu", "cuda"), _PIECES[1:]
    ),
    "nccl": Backend(("backends.nccl:Nccl",), ("cuda",), (2**25,)),
    "mpi": Backend(("backends.mpi:Mpi",), pieces=_PIECES),
    "grpc": Backend(("backends.grpc:Grpc",), needs=("grpc", "grpcio", "grpc")),
    "ray": Backend(("backends.ray:Ray",), pieces=(2**23, 2**25), needs=("ray", "Ray", "ray")),
}
# Those that torch.distributed can run on, and so DDP.
TORCH_BACKENDS = ("gloo", "nccl", "gradwire")
