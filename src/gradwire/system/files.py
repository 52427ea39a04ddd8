"""Reads files with clear errors, and writes them so that a crash never costs the old version."""

import contextlib
import json
import os
import reprlib
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gradwire.errors import GradwireError, UsageError
from gradwire.units import format_size, map_text, printable

LARGEST_JSON = 256 * 2**20


def user_path(text: str) -> Path:
    """Returns the path that a user typed, with `~` expanded.

    Unlike Path.expanduser, it leaves the `~name` of an unknown user as it is.
    """
    return Path(os.path.expanduser(text))  # noqa: PTH111


def real_path(path: Path) -> Path:
    """Follows symbolic links. Unlike Path.resolve, it does not raise an error on a loop of them."""
    return Path(os.path.realpath(path))


def read_or_empty(path: Path) -> str:
    """Returns the stripped text of a small system file, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_at_most(path: Path | None, max_bytes: int, fix: str) -> bytes:
    """Returns the bytes of a user's file, or of standard input if `path` is None.

    Raises a UsageError that ends with `fix` if the file is unreadable or larger than `max_bytes`.
    """
    name = path or "standard input"
    try:
        with path.open("rb") if path else open(0, "rb", closefd=False) as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > max_bytes else file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}; {fix}") from None
    if max(size, len(data)) > max_bytes:
        raise UsageError(f"cannot read {name}: it is larger than {format_size(max_bytes)}; {fix}")
    return data


def parse_json(data: bytes | str, name: object, fix: str) -> Any:
    """Parses JSON. Raises a UsageError with the file's `name` and the `fix` if it is invalid."""
    try:
        return json.loads(data)
    except RecursionError:
        raise UsageError(f"cannot read {name} as JSON: it is nested too deeply; {fix}") from None
    except ValueError as error:
        raise UsageError(
            f"cannot read {name} as JSON, so it may be truncated or mistyped: {error}; {fix}"
        ) from None


def read_json(path: Path, fix: str, max_bytes: int = LARGEST_JSON) -> Any:
    """Reads a user's JSON file, in any of the Unicode encodings that `json.loads` accepts."""
    return parse_json(read_at_most(path, max_bytes, fix), path, fix)


def check_format(version: object, newest: int, path: object, kind: str, fix: str) -> None:
    """Raises a UsageError unless `version` is a format number from 1 to `newest`."""
    if type(version) is not int or version < 1:
        detail = "" if version is None else f", only {reprlib.repr(version)}"
        raise UsageError(f"{path} is not a {kind}: it has no format number{detail}; {fix}")
    if version > newest:
        raise UsageError(f"{path} has format {version}, newer than {newest}; upgrade gradwire")


def read_versioned(
    path: Path, newest: int, kind: str, fix: str, max_bytes: int = LARGEST_JSON
) -> dict[str, Any]:
    """Reads a JSON object from a file, and checks its `format` field with `check_format`."""
    content = read_json(path, fix, max_bytes)
    fields = content if isinstance(content, dict) else {}
    check_format(fields.get("format"), newest, path, kind, fix)
    return fields


def _temporary_path(target: Path) -> Path:
    """Returns a random name in the folder of `target`, from which a rename to it is atomic."""
    return target.with_name(f".gradwire-{secrets.token_hex(6)}.tmp")


def check_writable(path: Path, flag: str) -> None:
    """Refuses a path that `write_whole` would fail on, and leaves what is there untouched."""
    try:
        target = real_path(path)
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise UsageError(f"{flag} {path} is not a regular file; name one, such as run.json")
            if not os.access(target, os.W_OK):
                raise UsageError(f"{flag} {path} is read-only; name another file")
        probe = _temporary_path(target)
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise UsageError(
            f"cannot write {flag} {path}: {error.strerror}; "
            "name a file in a folder that exists and that you can write to"
        ) from None


def _write_and_sync(file: BinaryIO, chunks: Iterable[bytes]) -> None:
    file.writelines(chunks)
    file.flush()
    os.fsync(file.fileno())


def _write_unnamed(temporary: Path, chunks: Iterable[bytes]) -> bool:
    """Writes a file that gets its name only once it is whole, so a kill leaves no part behind.

    Returns False where the system or its file system cannot do that.
    """
    with contextlib.ExitStack() as stack:
        try:
            fd_folder = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, fd_folder)
            descriptor = os.open(temporary.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):
            return False
        _write_and_sync(stack.enter_context(os.fdopen(descriptor, "wb")), chunks)
        try:
            os.link(str(descriptor), temporary, src_dir_fd=fd_folder)
        except OSError:
            return False
    return True


def write_whole(path: Path, data: bytes) -> None:
    """Replaces the file's content atomically. A symbolic link is followed, not replaced."""
    write_whole_in_chunks(path, lambda: [data])


def write_whole_in_chunks(path: Path, make_chunks: Callable[[], Iterable[bytes]]) -> None:
    """Replaces the file's content atomically, with data that may be too large for memory.

    `make_chunks` may be called twice.
    """
    target = real_path(path)
    temporary = _temporary_path(target)
    try:
        if not _write_unnamed(temporary, make_chunks()):
            with temporary.open("xb") as file:
                _write_and_sync(file, make_chunks())
        with contextlib.suppress(OSError):  # a private file stays private
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except GradwireError:  # from making the chunks; a timeout is an OSError too
        raise
    except OSError as error:
        raise GradwireError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):  # its folder may be the very problem
            temporary.unlink()


def write_in_folder(path: Path, data: bytes) -> None:
    """Writes a file atomically, after creating its folder if necessary."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GradwireError(f"cannot make {path.parent}: {error.strerror}") from None
    write_whole(path, data)


def save_json(content: object, path: Path) -> None:
    """Writes `content` as JSON, with escapes for any name in it that is not valid UTF-8."""
    try:
        data = msgspec.json.encode(content)
    except UnicodeEncodeError:
        # Only when needed: this copies every sample, and a result is saved after each round.
        data = msgspec.json.encode(map_text(msgspec.to_builtins(content), printable))
    write_whole(path, data + b"\n")
