"""Moves a checkpoint between the caller's file and the ranks, which need not share its disk.

It travels in chunks. The caller holds one chunk at a time, and a rank one copy of the state.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from gradwire.errors import RankError, UsageError
from gradwire.launch.pool import Pool
from gradwire.system.files import check_writable, write_whole_in_chunks
from gradwire.training.checkpoint.format import Manifest, layout
from gradwire.training.sgd import worker
from gradwire.units import printable


def _chunk_bytes(file_bytes: int) -> int:
    """Returns a chunk size that is small compared with the file.

    A message is copied a few times, and Ray may hold on to the last hundred in its object store.
    """
    return min(max(file_bytes // 256, 2**16), 2**23)


@contextlib.contextmanager
def _transfer(pool: Pool) -> Iterator[None]:
    """Makes the ranks free their copy of the checkpoint at the end of the block."""
    try:
        yield
    except Exception:
        with contextlib.suppress(RankError):  # the first error may have ended them
            pool.call(worker.end_transfer)
        raise
    pool.call(worker.end_transfer)


def _chunks_from(pool: Pool) -> Iterator[bytes]:
    """Yields the file's bytes, fetching each chunk from the rank that holds it."""
    replies = worker.values_of(pool.call(worker.begin_save))
    header, runs = layout([msgspec.msgpack.decode(each, type=Manifest) for each in replies])
    yield header
    chunk_bytes = _chunk_bytes(sum(count for _, count in runs))
    for owner, count in runs:
        for start in range(0, count, chunk_bytes):
            size = min(chunk_bytes, count - start)
            yield from worker.values_of(pool.call(worker.next_chunk, owner, size))


def save(pool: Pool, path: Path) -> None:
    """Writes the ranks' state to `path`, and keeps any old file until the new one is whole."""
    check_writable(path, "the checkpoint")
    with _transfer(pool):
        write_whole_in_chunks(path, lambda: _chunks_from(pool))


@contextlib.contextmanager
def _reading(path: object) -> Iterator[None]:
    """Turns an error from reading `path` into a UsageError."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # such as a TimeoutError from the caller's signal handler
            raise
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None


def open_to_restore(path: Path) -> BinaryIO:
    with _reading(path):
        return path.open("rb")


def _chunks_in(file: BinaryIO) -> Iterator[bytes]:
    with _reading(file.name):
        chunk_bytes = _chunk_bytes(os.fstat(file.fileno()).st_size)
        while chunk := file.read(chunk_bytes):
            yield chunk


def restore(pool: Pool, file: BinaryIO) -> int:
    """Loads `file` on every rank and closes it. Returns the number of steps that had been taken."""
    with file, _transfer(pool):
        pool.call(worker.begin_restore, printable(file.name))
        for chunk in _chunks_in(file):
            worker.values_of(pool.call(worker.add_chunk, chunk))
        worker.values_of(pool.call(worker.check_checkpoint))
        return pool.call(worker.restore)[0]
