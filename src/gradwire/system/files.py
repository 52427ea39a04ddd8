"""Reading and writing files, so that a crash or a full disk never costs the previous version."""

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
    """Unlike Path.expanduser, this leaves the `~name` of an unknown user as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def real_path(path: Path) -> Path:
    """Follows symbolic links. Unlike Path.resolve, it does not raise an error on a loop of them."""
    return Path(os.path.realpath(path))


def read_at_most(path: Path | None, most: int, fix: str) -> bytes:
    """All of a user's file, or of standard input if `path` is None."""
    name = path or "standard input"
    try:
        with path.open("rb") if path else open(0, "rb", closefd=False) as file:
            known = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if known > most else file.read(most + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}; {fix}") from None
    if max(known, len(data)) > most:
        raise UsageError(f"cannot read {name}: it is larger than {format_size(most)}; {fix}")
    return data


def parse_json(data: bytes | str, name: object, fix: str) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise UsageError(f"cannot read {name} as JSON: it is nested too deeply; {fix}") from None
    except ValueError as error:
        raise UsageError(
            f"cannot read {name} as JSON, so it may be truncated or mistyped: {error}; {fix}"
        ) from None


def read_json(path: Path, fix: str, most: int = LARGEST_JSON) -> Any:
    """A user's JSON file, in whichever Unicode encoding their editor saved it."""
    return parse_json(read_at_most(path, most, fix), path, fix)


def check_format(version: object, newest: int, path: object, kind: str, fix: str) -> None:
    if type(version) is not int or version < 1:
        found = "" if version is None else f", only {reprlib.repr(version)}"
        raise UsageError(f"{path} is not a {kind}: it has no format number{found}; {fix}")
    if version > newest:
        raise UsageError(f"{path} has format {version}, newer than {newest}; upgrade gradwire")


def read_versioned(
    path: Path, newest: int, kind: str, fix: str, most: int = LARGEST_JSON
) -> dict[str, Any]:
    content = read_json(path, fix, most)
    fields = content if isinstance(content, dict) else {}
    check_format(fields.get("format"), newest, path, kind, fix)
    return fields


def _beside(target: Path) -> Path:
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
        trial = _beside(target)
        trial.touch(exist_ok=False)
        trial.unlink()
    except OSError as error:
        raise UsageError(
            f"cannot write {flag} {path}: {error.strerror}; "
            "name a file in a folder that exists and that you can write to"
        ) from None


def _fill(file: BinaryIO, chunks: Iterable[bytes]) -> None:
    file.writelines(chunks)
    file.flush()
    os.fsync(file.fileno())


def _write_unnamed(draft: Path, chunks: Iterable[bytes]) -> bool:
    """The file gets its name only once it is whole, so that a kill leaves no part of it behind.

    Returns False where the system or its file system cannot do that.
    """
    with contextlib.ExitStack() as stack:
        try:
            own = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, own)
            descriptor = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):
            return False
        _fill(stack.enter_context(os.fdopen(descriptor, "wb")), chunks)
        try:
            os.link(str(descriptor), draft, src_dir_fd=own)
        except OSError:
            return False
    return True


def write_whole(path: Path, data: bytes) -> None:
    """Replaces the file in one step. A link is followed rather than replaced."""
    write_whole_in_chunks(path, lambda: [data])


def write_whole_in_chunks(path: Path, make_chunks: Callable[[], Iterable[bytes]]) -> None:
    """Does as `write_whole` for content too large for memory. It may ask for the chunks twice."""
    target = real_path(path)
    draft = _beside(target)
    try:
        if not _write_unnamed(draft, make_chunks()):
            with draft.open("xb") as file:
                _fill(file, make_chunks())
        with contextlib.suppress(OSError):  # a private file stays private
            shutil.copymode(target, draft)
        draft.replace(target)
    except GradwireError:  # from making the chunks; a timeout is an OSError too
        raise
    except OSError as error:
        raise GradwireError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):  # its folder may be the very problem
            draft.unlink()


def write_in_folder(path: Path, data: bytes) -> None:
    """Makes the folder too."""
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
