"""Checks the files and folders that a command is asked to write, before it does any work."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.system.files import check_writable, real_path, user_path


def _model_files(model: str) -> set[Path]:
    """Returns every file that this value of `--model` may refer to."""
    named = user_path(model.removeprefix("hf:"))
    return {
        real_path(each)
        for each in (named, named / "config.json", user_path(model.rpartition(":")[0]))
    }


def checked_folder(given: Path, flag: str) -> Path:
    """Returns the absolute path of a folder that exists or can be made, without making it."""
    folder = user_path(os.fspath(given)).absolute()
    try:
        with contextlib.suppress(FileNotFoundError):
            folder.stat()  # this fails for a loop of links, or a path that is too long
        nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        with tempfile.TemporaryDirectory(dir=nearest) as trial:
            for name in folder.relative_to(nearest).parts:
                Path(trial, name).mkdir(exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot write {flag} {given}: {error.strerror}; name a folder that you can write to"
        ) from None
    return folder


def checked_outputs(
    paths: dict[str, Path | None],
    model: str | None = None,
    logdir: Path | None = None,
    inputs: Sequence[Path] = (),
) -> list[Path | None]:
    """Returns the paths of the output files, which `paths` gives by flag, once they are checked.

    Each must be writable, and must not replace another output, an input, the model's file or
    `logdir`. The paths are made absolute, since the user's code may change the working folder.
    """
    taken = dict.fromkeys(_model_files(model) if model else (), "the model's file")
    taken |= {real_path(path): f"the input {path}" for path in inputs}
    checked: list[Path | None] = []
    for flag, given in paths.items():
        path = given and user_path(os.fspath(given)).absolute()
        checked.append(path)
        if path:
            check_writable(path, flag)
            if logdir and real_path(user_path(os.fspath(logdir))).is_relative_to(real_path(path)):
                raise UsageError(f"{flag} {given} is in the way of --logdir; name another file")
            if (other := taken.setdefault(real_path(path), flag)) != flag:
                raise UsageError(f"{flag} {given} would replace {other}; name another file")
    return checked
