"""Opens the files that `import` is given: plain, gzipped, in folders or in tar archives.

Nothing is unpacked to disk, and nothing is held in memory as a whole.
"""

import codecs
import gzip
import io
import json
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

from gradwire.errors import UsageError
from gradwire.units import format_size, printable

MOST_FILE_BYTES, MOST_FILES = 16 * 2**30, 100_000
# Real traces and logs expand up to 30 times, and a decompression bomb hundreds of times.
_MOST_EXPANSION, _ALWAYS_EXPANDED = 150, 64 * 2**20
_HEAD_BYTES, _CHUNK_BYTES, _MOST_NESTING = 2**16, 2**21, 3
_OTHER_ARCHIVES = {
    b"PK\3\4": "zip",
    b"BZh9": "bzip2",
    b"\xfd7zX": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}


class DamagedFileError(UsageError):
    """Says that a gzipped file or a tar archive is truncated or corrupt."""


class _LimitedReader(io.RawIOBase):
    """Counts the bytes that are read from a stream, and refuses more than the limits allow."""

    def __init__(
        self, stream: io.BufferedIOBase, name: str, packed: "_LimitedReader | None"
    ) -> None:
        """`packed` is the file on disk from which `stream` is being unpacked, if any."""
        self._stream, self._name, self._packed = stream, name, packed
        self.count: int = 0
        self._began = packed.count if packed else 0
        self._damage: DamagedFileError | None = None

    def readable(self) -> bool:
        return True

    def _read_head(self, size: int) -> bytes:
        """Returns the first bytes, even of a damaged file, so that its kind can be told.

        The next read then raises the error.
        """
        data = b""
        try:
            with _read_errors_reported(self._name):
                while len(data) < size and (piece := self._stream.read1(size - len(data))):
                    data += piece
        except DamagedFileError as error:
            if not data:
                raise
            self._damage = error
        return data

    def readinto(self, buffer: Any) -> int:
        if self._damage:
            raise self._damage
        with _read_errors_reported(self._name):
            data = self._stream.read(len(buffer)) if self.count else self._read_head(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        packed = self._packed.count - self._began if self._packed else self.count
        if self.count > max(_MOST_EXPANSION * packed, _ALWAYS_EXPANDED):
            raise UsageError(
                f"{self._name} expands to over {_MOST_EXPANSION} times its size, which no real "
                "trace, dump or log does; if it is one, unpack it first"
            )
        return len(data)


@contextmanager
def _read_errors_reported(name: str) -> Iterator[None]:
    """Turns the errors of gzip, tarfile and the system into usage errors that name the file."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise DamagedFileError(
            f"{name} is truncated or damaged: {printable(str(error))}; copy it again"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}; check the path") from None


@dataclass
class Source:
    """Holds one unpacked file, which can be read once, and only until the next is opened."""

    name: str
    # Its first bytes, which `stream` gives too.
    head: bytes
    stream: IO[bytes]
    # Whether the user named this very file. A folder or an archive may hold others too.
    is_named: bool

    def text_chunks(self, already_read: bytes = b"") -> Iterator[str]:
        """Yields the file as text, from what was `already_read` on. A stray byte becomes U+FFFD."""
        pieces = chain([already_read], iter(lambda: self.stream.read(_CHUNK_BYTES), b""))
        count = 0
        for chunk in codecs.iterdecode(pieces, json.detect_encoding(self.head), "replace"):
            if (count := count + len(chunk)) > MOST_FILE_BYTES:
                raise _too_large(self.name)
            yield chunk

    @property
    def head_text(self) -> str:
        return self.head.decode(json.detect_encoding(self.head), errors="replace")


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} is larger than {format_size(MOST_FILE_BYTES)}; record fewer steps")


def _unpacked(
    name: str,
    stream: io.BufferedIOBase,
    is_named: bool,
    packed: _LimitedReader | None = None,
    depth: int = 0,
) -> Iterator[Source]:
    """Yields the stream itself, or the files that are packed in it."""
    limited = _LimitedReader(stream, name, packed)
    buffered = io.BufferedReader(limited, _HEAD_BYTES)
    head, packed = buffered.peek(_HEAD_BYTES), packed or limited
    is_gzip, is_tar = head.startswith(b"\x1f\x8b"), head[257:262] == b"ustar"
    if (is_gzip or is_tar) and depth > _MOST_NESTING:
        raise UsageError(f"{name} has archives within archives; unpack it first")
    if is_gzip:
        yield from _unpacked(name, gzip.GzipFile(fileobj=buffered), is_named, packed, depth + 1)
    elif is_tar:
        with (
            _read_errors_reported(name),
            tarfile.open(fileobj=buffered, mode="r|", bufsize=_HEAD_BYTES) as archive,
        ):
            for number, member in enumerate(archive):
                inner = f"{name}/{printable(member.name)}"
                if number >= MOST_FILES:
                    raise UsageError(f"{name} holds more than {MOST_FILES:,} files; give fewer")
                if member.size > MOST_FILE_BYTES:
                    raise _too_large(inner)
                is_plain = member.isfile() and not member.issparse()
                # macOS adds a hidden file for each real one.
                if is_plain and not Path(member.name).name.startswith("."):
                    content: Any = archive.extractfile(member)
                    yield from _unpacked(inner, content, False, packed, depth + 1)
            # The reader takes a header that was cut off for the end, which is a block of zeros.
            if not archive.fileobj.read(1):
                raise EOFError("the archive has no end")
    elif is_named and head[:4] in _OTHER_ARCHIVES:
        raise UsageError(f"{name} is packed with {_OTHER_ARCHIVES[head[:4]]}; unpack it first")
    else:
        yield Source(name, head, buffered, is_named)


def files_in(folder: Path) -> list[Path]:
    """Returns the files in a folder and its subfolders, without hidden ones."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += filter(os.path.isfile, paths)
        if len(found) > MOST_FILES:
            raise UsageError(
                f"{folder} holds more than {MOST_FILES:,} files; name a smaller folder"
            )
    return sorted(found)


def open_sources(path: Path | None, is_named: bool) -> Iterator[Source]:
    """Yields the file at `path`, or those packed in it. None is standard input."""
    name = printable(str(path or "standard input"))
    with (
        _read_errors_reported(name),
        path.open("rb") if path else open(0, "rb", closefd=False) as file,
    ):
        for source in _unpacked(name, file, is_named):
            if source.name == name and os.fstat(file.fileno()).st_size > MOST_FILE_BYTES:
                raise _too_large(name)
            yield source
