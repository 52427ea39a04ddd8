"""Declares the types of the C++ core in csrc/, which moves tensors between ranks.

Tensors are passed as raw addresses, which the core cannot check. `count` is in elements, and
`type`, `op` and `kind` are positions in the lists below.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

TYPES: list[str]
OPS: list[str]
COLLECTIVES: list[str]
# What `Group.post` can start: "send", "receive", and "add", which adds what it receives.
REQUEST_KINDS: list[str]
# The number of variants of `rewrite`.
REWRITE_KERNELS: int

def rewrite(kernel: int, data: int, nbytes: int, /) -> None:
    """Inverts every bit in place. Benchmarks time this as the hardware limit of an all-reduce."""

def scan(data: int, nbytes: int, /) -> int:
    """Reads every byte, and returns their bitwise OR. Benchmarks time this as a sender's limit."""

def quantize(bits: int, values: int, encoded: int, blocks: int, portable: bool, /) -> None:
    """Encodes blocks as comm/quantization/codec.py describes. `portable` turns AVX2 off."""

def dequantize(
    bits: int, encoded: int, values: int, blocks: int, add: bool, portable: bool, /
) -> None:
    """Decodes blocks into `values`, or adds them to it."""

class Request:
    """Tracks one send or receive."""

    @property
    def matched(self) -> bool:
        """Returns whether a message has begun to arrive for this receive."""

    @property
    def done(self) -> bool: ...

class ReceiveOptions:
    """Says whether a receive takes a shorter message, and whether it is one from any rank.

    Of all the receives that are posted with one `any_source` object, only one takes a message.
    """

    def __init__(self, may_be_shorter: bool, any_source: bool, /) -> None: ...

class _Messages:
    """Declares the sends and receives, which `Group` and `Mesh` both have."""

    def post(
        self,
        kind: int,
        data: int,
        count: int,
        type: int,
        peer: int,
        tag: int,
        options: ReceiveOptions,
        /,
    ) -> Request:
        """Starts a send or receive. `data` must stay alive until it is done or `close` returns."""

    def poll(self) -> None:
        """Moves what can be moved without blocking."""

    def wait(self, request: Request, timeout: float, /) -> None:
        """Blocks until `request` is done, and raises if nothing moves for `timeout` seconds."""

# An address and a count.
_Span = tuple[int, int]

class Group(_Messages):
    """Holds one rank's side of a group whose ranks share memory.

    Blocking calls release the GIL. Only one collective may run at a time.
    """

    def __init__(
        self,
        fd: int,
        rank: int,
        user_ranks: list[int],
        timeout: float,
        chunk_bytes: int,
        portable: bool,
        /,
    ) -> None:
        """Maps the memfd `fd`, and takes ownership of it.

        `user_ranks` holds each rank's number in the user's group, for error messages. `portable`
        selects the baseline kernels even on a processor that has faster ones.
        """

    @property
    def instructions(self) -> str:
        """Returns the instruction set of the kernels in use: "avx2" or "portable"."""

    def close(self) -> None:
        """Leaves the group, and stops the thread that moves messages."""

    def allocate(self, count: int, type: int, fits: bool, /) -> NDArray[np.uint8]:
        """Returns shared memory that `all_reduce` reduces with no copy. All ranks must call it.

        It raises on every rank if one lacks the memory, or passes `fits=False`.
        """

    def abort(self, timed_out: bool, reason: str, /) -> None:
        """Fails the group from any thread, with a `WaitTimeoutError` or else a `RankError`."""

    def set_timeout(self, seconds: float, /) -> None:
        """Sets the longest that one step of a collective may wait."""

    def set_in_background(self, in_background: bool, /) -> None:
        """Says whether calls come from a background thread, which must not yield its core."""

    def wait_for_peers(self, seconds: float, /) -> bool:
        """Announces the next collective, and returns whether all ranks do so within `seconds`."""

    def barrier(self) -> None: ...
    def all_reduce(self, data: int, count: int, type: int, op: int, /) -> None: ...
    def broadcast(self, data: int, count: int, type: int, root: int, /) -> None: ...
    def reduce_scatter(self, out: int, parts: list[int], count: int, type: int, op: int, /) -> None:
        """Reduces `parts[r]` of all ranks into `out` of rank r. Each has `count` elements."""

    def all_gather(self, parts: list[int], source: int, count: int, type: int, /) -> None:
        """Copies `source` of rank r into `parts[r]` of all ranks. Each has `count` elements."""

    def reduce(self, out: int, source: int, count: int, type: int, op: int, root: int, /) -> None:
        """Reduces `source` of all ranks into `out` of the root, which may be its `source`."""

    def all_to_all(
        self, out: list[_Span], source: list[_Span], type: int, kind: int, root: int, /
    ) -> None:
        """Copies `source[r]` to rank r, and fills `out[r]` from it. None may overlap an `out`.

        `kind`, a position in `COLLECTIVES`, and `root` only have to be the same on all ranks.
        """

# A step's send and its receive, each as a host, a start and a stop; and whether the receive adds.
_Step = tuple[tuple[int, int, int], tuple[int, int, int], bool]

class Schedule:
    """Holds one host's steps in an all-reduce of `count` elements, in segments of `segment`."""

    def __init__(
        self,
        count: int,
        segment: int,
        steps: Sequence[_Step],
        last_steps: Sequence[_Step],
        segments_per_step: int,
        /,
    ) -> None: ...

class Mesh(_Messages):
    """Holds one rank's TCP connections to the ranks of other hosts.

    Blocking calls release the GIL. A collective also takes the `Group` of this rank's `host`.
    """

    def __init__(
        self,
        rank: int,
        sockets: list[int],
        names: list[str],
        host_names: list[str],
        hosts: list[list[int]],
        small_bytes: int,
        /,
    ) -> None:
        """Takes ownership of `sockets`, which has one for each rank, or -1 for one of this host.

        The names are by rank, and are for errors. If each of the `hosts` has one rank, an
        all-reduce of up to `small_bytes` takes one step.
        """

    def close(self) -> None: ...
    def abort(self, timed_out: bool, reason: str, /) -> None:
        """Fails the mesh from any thread, and ends its connections."""

    def set_in_background(self, in_background: bool, /) -> None:
        """Says whether calls come from a background thread, which sleeps as soon as it waits."""

    def agree(self, host: Group, call: str, timeout: float, /) -> bool:
        """Returns whether all ranks give the same `call`. They all get the same answer."""

    def all_reduce(
        self,
        host: Group,
        call: str,
        schedule: Schedule,
        data: int,
        type: int,
        op: int,
        timeout: float,
        /,
    ) -> bool:
        """Does `agree`, and reduces `data` in place if they do. `op` must not be an average."""
