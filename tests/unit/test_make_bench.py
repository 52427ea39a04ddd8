"""Tests how `make bench` resumes, with parts that only print and count their runs."""

import fcntl
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import everything  # noqa: E402
import resumable  # noqa: E402

# Prints a figure that differs in every run, and then runs the file NAME.sh if a test wrote one.
STAND_IN = """
cd "$1" && test ! -e "$3/result" && touch "$3/result" || exit 9
echo "$2" >> runs
echo "figure $(wc -l < runs) of $2"
if test -e "$2.sh"; then . "./$2.sh"; fi
"""
NAMES = ["sums", "gate-local", "gate-link"]


class Checkout:
    """Holds a tiny source tree, and runs the stand-in parts on it."""

    def __init__(self, root):
        self.root = root
        self.write("src/code.py", "one")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def runner(self):
        parts = [
            resumable.Part(name, 3, ["sh", "-c", STAND_IN, "-", self.root, name, resumable.FOLDER])
            for name in NAMES
        ]
        return resumable.Runner(parts, self.root, [Path("src"), Path("core.so")])

    def bench(self, *names):
        """Runs the parts as `make bench` does, and returns the names of those that ran."""
        log = self.root / "runs"
        log.touch()
        before = len(log.read_text().split())
        self.runner().run([*names])
        return log.read_text().split()[before:]

    def states(self):
        runner = self.runner()
        return [re.match(r"[a-z ]+", runner.state(part))[0].strip() for part in runner.parts]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "a checkout")


def test_a_second_run_prints_the_stored_output_and_says_so(checkout, capsys):
    assert checkout.bench() == NAMES
    first = capsys.readouterr().out
    assert first.count("This part takes about 3 min") == 3
    assert checkout.bench() == []
    second = capsys.readouterr().out
    assert second.count("Skipped") == 3
    assert re.findall("figure.*", second) == re.findall("figure.*", first) != []


def test_a_run_resumes_at_the_part_that_was_interrupted(checkout, monkeypatch):
    real_run = subprocess.run

    def interrupt_after_gate_local(command, **options):
        result = real_run(command, **options)
        if "gate-local" in command:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", interrupt_after_gate_local)
        with pytest.raises(KeyboardInterrupt):
            checkout.bench()
    assert checkout.states() == ["finished", "not finished", "not measured"]
    assert checkout.bench() == ["gate-local", "gate-link"]


@pytest.mark.parametrize("ending", ["exit 1", "kill -9 $$"])
def test_a_failed_part_is_not_finished_and_does_not_stop_the_rest(checkout, capsys, ending):
    checkout.write("gate-local.sh", ending)
    with pytest.raises(SystemExit, match=r"failed.*: gate-local$"):
        checkout.bench()
    assert "of gate-local" not in capsys.readouterr().out
    assert checkout.states() == ["finished", "not finished", "finished"]
    checkout.write("gate-local.sh", "")
    assert checkout.bench() == ["gate-local"]


def test_a_part_that_fails_when_measured_afresh_is_no_longer_finished(checkout):
    checkout.bench()
    checkout.write("sums.sh", "exit 1")
    with pytest.raises(SystemExit):
        checkout.bench("sums")
    assert checkout.states() == ["not finished", "finished", "finished"]


def test_named_parts_are_measured_afresh_and_stored(checkout, capsys):
    checkout.bench()
    assert checkout.bench("sums") == ["sums"]
    assert checkout.bench("gate", "gate-link") == ["gate-local", "gate-link"]
    capsys.readouterr()
    assert checkout.bench() == []
    assert re.findall(r"figure (\d)", capsys.readouterr().out) == ["4", "5", "6"]


def test_an_unknown_name_is_refused_before_anything_runs(checkout):
    with pytest.raises(SystemExit, match="there is no part gat; use sums, gate-local, gate-link"):
        checkout.bench("sums", "gat")
    assert checkout.states() == ["not measured"] * 3


@pytest.mark.parametrize("file", ["src/code.py", "src/new/file.py", "core.so"])
def test_figures_of_other_source_code_are_never_shown(checkout, capsys, file):
    checkout.bench()
    checkout.write(file, "two")
    capsys.readouterr()
    assert checkout.states() == ["out of date"] * 3
    assert checkout.bench() == NAMES
    assert re.findall(r"figure (\d)", capsys.readouterr().out) == ["4", "5", "6"]


def test_docs_bytecode_and_hidden_files_are_not_source_code(checkout):
    checkout.bench()
    for file in ("docs/performance.md", "src/__pycache__/code.pyc", "src/.code.py.swp"):
        checkout.write(file, "new")
    assert checkout.bench() == []


def test_a_part_during_which_the_source_changed_counts_for_neither_version(checkout, capsys):
    checkout.write("sums.sh", "echo two > src/code.py")
    with pytest.raises(SystemExit, match="the source code changed"):
        checkout.bench()
    assert "figure" not in capsys.readouterr().out
    assert checkout.states() == ["not measured"] * 3
    checkout.write("src/code.py", "one")
    assert checkout.states() == ["not finished", "not measured", "not measured"]


def test_a_finished_part_records_its_commit_and_source(checkout, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git = ["git", "-C", checkout.root, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    checkout.write(".gitignore", "build\nruns\n")
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "--short=12", "HEAD"], text=True).strip()
    for code, expected in (("one", commit), ("two", f"{commit} with uncommitted changes")):
        checkout.write("src/code.py", code)
        checkout.bench("sums")
        source = checkout.runner().source
        file = checkout.root / "build/bench" / source / "sums/finished.json"
        record = json.loads(file.read_text())
        assert (record["commit"], record["source"]) == (expected, source)


def test_a_second_run_at_the_same_time_is_refused(checkout):
    checkout.bench("sums")
    with (checkout.root / "build/bench/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(SystemExit, match="another `make bench` is running"):
            checkout.bench("sums")
    assert checkout.states()[0] == "finished"


def test_the_list_gives_each_state_and_the_time_left(checkout, capsys):
    checkout.bench("sums")
    capsys.readouterr()
    checkout.runner().print_states()
    listing = capsys.readouterr().out
    assert re.search(r"sums +about +3 min +finished", listing)
    assert re.search(r"gate-link +about +3 min +not measured", listing)
    assert "About 6 min are left" in listing


def test_every_real_part_is_listed_and_short_enough_for_a_machine_half_as_fast(capsys):
    everything.main(["--list"])
    estimates = re.findall(r"^(\S+) +about +(\d+) min", capsys.readouterr().out, re.MULTILINE)
    assert [name for name, _ in estimates] == [part.name for part in everything.PARTS]
    assert all(2 * int(minutes) < 30 for _, minutes in estimates)


def test_every_part_that_the_docs_name_exists():
    text = (ROOT / "docs/performance.md").read_text()
    names = " ".join(re.findall(r'make bench PARTS="?((?<=")[a-z -]+|[a-z-]+)', text)).split()
    assert len(resumable.select(everything.PARTS, names)) > 10
    assert [part.name for part in resumable.select(everything.PARTS, ["backend"])] == ["backend"]


@pytest.mark.slow
def test_every_script_of_the_benchmarks_loads():
    """They use internals, and run too long for the tests, so a rename could break one unseen."""
    names = [path.stem for path in (ROOT / "benchmarks").glob("*.py")]
    names.remove("standalone")  # it needs arguments, and does not use Gradwire
    assert {"tuning", "figures"} <= set(names)
    code = "import " + ", ".join(names)
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "benchmarks", check=True, timeout=120)
