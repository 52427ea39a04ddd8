"""Reading and writing files, so that a crash or a full disk never costs the previous version."""

import contextlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gradwire.errors import GradwireError, UsageError
from gradwire.units import format_size

LARGEST_JSON = 256 * 2**20


def user_path(text: str) -> Path:
    """Unlike Path.expanduser, this leaves the `~name` of an unknown user as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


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
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"cannot read {name} as JSON, so it may be truncated: {error}; {fix}"
        ) from None


def read_json(path: Path, fix: str, most: int = LARGEST_JSON) -> Any:
    """A user's JSON file, in whichever Unicode encoding their editor saved it."""
    return parse_json(read_at_most(path, most, fix), path, fix)


def check_format(version: object, newest: int, path: object, kind: str, fix: str) -> None:
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} is not a {kind}: it has no format number; {fix}")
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
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise UsageError(f"{flag} {path} is not a regular file; name one, such as run.json")
        if target.exists() and not os.access(target, os.W_OK):
            raise UsageError(f"{flag} {path} is read-only; name another file")
        trial = _beside(target)
        trial.touch(exist_ok=False)
        trial.unlink()
    except OSError as error:
        raise UsageError(
            f"cannot write {flag} {path}: {error.strerror}; "
            "name a file in a folder that exists and that you can write to"
        ) from None


def _fill(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _write_unnamed(draft: Path, data: bytes) -> bool:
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
        _fill(stack.enter_context(os.fdopen(descriptor, "wb")), data)
        try:
            os.link(str(descriptor), draft, src_dir_fd=own)
        except OSError:
            return False
    return True


def write_whole(path: Path, data: bytes) -> None:
    """Replaces the file in one step. A link is followed rather than replaced."""
    target = Path(os.path.realpath(path))
    draft = _beside(target)
    try:
        if not _write_unnamed(draft, data):
            with draft.open("xb") as file:
                _fill(file, data)
        with contextlib.suppress(OSError):  # a private file stays private
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise GradwireError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def write_in_folder(path: Path, data: bytes) -> None:
    """Makes the folder too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GradwireError(f"cannot make {path.parent}: {error.strerror}") from None
    write_whole(path, data)


def save_json(content: object, path: Path) -> None:
    write_whole(path, msgspec.json.encode(content) + b"\n")
