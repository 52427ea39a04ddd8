"""Runs a long benchmark in parts, and skips those that have finished on the same source code.

A part works in build/bench/SOURCE/PART/, where SOURCE is a hash of the files that can affect a
figure. Its standard output goes to output.txt there. finished.json is written last, and only if
the part succeeded and the source did not change meanwhile.
"""

import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# In a part's command, this word stands for the part's folder.
FOLDER = "{folder}"
OUTPUT, RECORD = "output.txt", "finished.json"
# This only ends a part that hangs, so it is far above every estimate.
TIMEOUT_SECONDS = 7200


@dataclass(frozen=True)
class Part:
    """Describes a command that prints some of the figures, and its estimated duration."""

    name: str
    minutes: int
    command: Sequence[object]


def select(parts: list[Part], names: list[str]) -> list[Part]:
    """Returns the named parts. A name such as `gate` that no part has selects every `gate-*`."""
    selected = {}
    for name in names:
        matches = [part for part in parts if part.name == name]
        matches = matches or [part for part in parts if part.name.startswith(f"{name}-")]
        if not matches:
            sys.exit(f"there is no part {name}; use {', '.join(part.name for part in parts)}")
        selected |= {part.name: part for part in matches}
    return [*selected.values()]


def hash_files(root: Path, paths: list[Path]) -> str:
    """Returns a hash of the names and contents of the given files, and of those in given folders.

    It leaves out bytecode and hidden files, such as an editor's, within those folders.
    """
    digest = hashlib.sha256()
    for path in paths:
        for file in [root / path, *sorted((root / path).rglob("[!.]*"))]:
            if file.is_file() and file.parent.name != "__pycache__":
                digest.update(f"{path / file.relative_to(root / path)}\0".encode())
                digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def describe_commit(root: Path) -> str:
    """Returns the commit that is checked out, with a remark if the files differ from it."""
    try:
        commit, changes = (
            subprocess.check_output(["git", *words], cwd=root, text=True, stderr=subprocess.DEVNULL)
            for words in (["rev-parse", "--short=12", "HEAD"], ["status", "--porcelain"])
        )
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return commit.strip() + (" with uncommitted changes" if changes else "")


def describe_record(path: Path) -> str:
    """Returns when a finished part was measured, on which commit, and how long it took."""
    record = json.loads(path.read_text())
    return "{finished} on commit {commit}, in {minutes:.1f} min".format_map(record)


class Runner:
    """Runs and lists the parts for the source code in `root` as it is at construction.

    `source_paths` are the files and folders that can affect a figure, from `root` or absolute.
    """

    def __init__(self, parts: list[Part], root: Path, source_paths: list[Path]) -> None:
        self.parts, self.root, self.source_paths = parts, root, source_paths
        self.source = hash_files(root, source_paths)
        self.store = root / "build/bench"

    def folder(self, part: Part) -> Path:
        return self.store / self.source / part.name

    def is_finished(self, part: Part) -> bool:
        return all((self.folder(part) / name).exists() for name in (OUTPUT, RECORD))

    def state(self, part: Part) -> str:
        """Returns a phrase that says whether the part has finished on this source code."""
        if self.is_finished(part):
            return f"finished {describe_record(self.folder(part) / RECORD)}"
        if self.folder(part).exists():
            return "not finished: it failed, was interrupted or is running"
        if any(self.store.glob(f"*/{part.name}/{RECORD}")):
            return "out of date: it was measured on other source code"
        return "not measured"

    def print_states(self) -> None:
        for part in self.parts:
            print(f"{part.name:18} about {part.minutes:2} min   {self.state(part)}")
        left = sum(part.minutes for part in self.parts if not self.is_finished(part))
        print(f"\nAbout {left} min are left to measure.")

    def run(self, names: list[str]) -> None:
        """Measures the named parts afresh, or with no names every part that is not finished.

        A part that fails does not stop the later ones, but the run then exits with an error.
        """
        parts = select(self.parts, names) if names else self.parts
        due = [part for part in parts if names or not self.is_finished(part)]
        self.store.mkdir(parents=True, exist_ok=True)
        failed = []
        with (self.store / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                sys.exit("another `make bench` is running in this checkout; wait for it to end")
            print(f"Measuring {len(due)} of {len(self.parts)} parts", end=", ")
            print(f"in about {sum(part.minutes for part in due)} min.")
            for part in parts:
                print(f"\n## {part.name}\n")
                if part not in due:
                    print(f"Skipped, as this source was measured already: {self.state(part)}.")
                    print(f"Its stored output:\n\n{(self.folder(part) / OUTPUT).read_text()}")
                elif not self.measure(part):
                    failed.append(part.name)
        if failed:
            sys.exit(f"these parts failed, and `make bench` will retry them: {', '.join(failed)}")

    def measure(self, part: Part) -> bool:
        """Runs a part in an empty folder, prints its output, and returns whether it succeeded."""
        self.require_same_source()
        folder = self.folder(part)
        # The record goes first, so that an interruption cannot leave it beside partial results.
        (folder / RECORD).unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        print(f"This part takes about {part.minutes} min. Its files go to {folder}.\n", flush=True)
        command = [str(folder if word == FOLDER else word) for word in part.command]
        commit, start = describe_commit(self.root), time.monotonic()
        try:
            with (folder / OUTPUT).open("w") as output:
                subprocess.run(command, stdout=output, check=True, timeout=TIMEOUT_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            print(f"{part.name} failed: {error}\nIts output so far is in {folder / OUTPUT}.")
            return False
        self.require_same_source()
        record = {
            "source": self.source,
            "commit": commit,
            "finished": time.strftime("%Y-%m-%d %H:%M"),
            "minutes": (time.monotonic() - start) / 60,
        }
        # Renaming is atomic, so the record is either whole or absent.
        (folder / "record.tmp").write_text(json.dumps(record, indent=2))
        (folder / "record.tmp").replace(folder / RECORD)
        print(f"{(folder / OUTPUT).read_text()}\nThis part {self.state(part)}.", flush=True)
        return True

    def require_same_source(self) -> None:
        if hash_files(self.root, self.source_paths) != self.source:
            sys.exit("the source code changed during the run; run `make bench` again")
