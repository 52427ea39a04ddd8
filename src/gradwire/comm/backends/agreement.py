"""Finds out, across hosts, whether and how the ranks disagree about a collective."""

import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwire.comm.base import Comm
from gradwire.errors import MismatchError

_CALL_BYTES = 128


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def compare_calls(comm: Comm, call: str, name_of: Callable[[int], int]) -> None:
    """Gathers all ranks' descriptions, and raises with the first that differs from `call`."""
    own = torch.frombuffer(bytearray(call.encode().ljust(_CALL_BYTES)), dtype=torch.uint8)
    calls = torch.empty(comm.size, _CALL_BYTES, dtype=torch.uint8)
    comm.all_gather(calls, own)
    for rank, row in enumerate(calls.numpy()):
        if (theirs := row.tobytes().decode().rstrip()) != call:
            raise MismatchError(
                f"the ranks disagree: rank {name_of(comm.rank)} called {call} but rank "
                f"{name_of(rank)} called {theirs}; every rank must make the same calls "
                "in the same order"
            )


def counts_checksum(rank: int, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> int:
    """Returns a number whose sum over all ranks is 0 if each expects the counts that it is sent.

    Summing one number scales to many ranks, where gathering every pair's count would not.
    """

    def of(sender: int, receiver: int, part: Tensor) -> int:
        # A CRC is linear, so two errors could cancel. Its square is not.
        return zlib.crc32(b"%d %d %d" % (sender, receiver, part.numel())) ** 2 % (2**40 - 87)

    sent = sum(of(rank, peer, part) for peer, part in enumerate(inputs))
    return sent - sum(of(peer, rank, part) for peer, part in enumerate(outputs))


def counts_mismatch(
    comm: Comm,
    kind: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    name_of: Callable[[int], int],
) -> MismatchError:
    """Gathers all ranks' counts, and returns the error for the first pair that disagrees."""
    counts = torch.empty(comm.size, 2, comm.size, dtype=torch.int64)
    comm.all_gather(counts, torch.tensor([part.numel() for part in (*inputs, *outputs)]))
    sent, expected = counts[:, 0], counts[:, 1].t()
    sender, receiver = (sent != expected).nonzero()[0].tolist()
    return MismatchError(
        f"the ranks disagree: in {kind}, rank {name_of(sender)} sends "
        f"{int(sent[sender, receiver])} x {dtype_name(inputs[0])} to rank {name_of(receiver)}, "
        f"which expects {int(expected[sender, receiver])}; give both the same size for that part"
    )
