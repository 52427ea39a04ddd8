"""Bad values for every flag of every command. The flags are listed by Typer, so new ones count."""

import ctypes
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import typer
from made_up import command
from safetensors.torch import save_file
from support import ROOT, SLOW_LOADERS, gradwire

from gradwire import load_result
from gradwire.cli.main import app
from gradwire.launch.local.supervisor_client import SupervisorClient

GROUP = typer.main.get_command(app)
COMMANDS = GROUP.commands
RESULT = str(ROOT / "tests/released/result-1-imported.json")
# Valid values for each command's arguments, and for flags that it cannot do without.
NEEDED = {
    "survey": {"model": "mlp-small"},
    "train": {"model": "mlp-small"},
    "tune": {"model": "mlp-small"},
    "predict": {"model": "mlp-small", "link": "10gbit"},
    "import": {"log": "osu.log"},
    "compare": {"old": RESULT, "new": RESULT},
    "report": {"results": RESULT, "out": "report.md"},
}
NUMBERS = ["-1", "nan", "inf", "-inf", "9" * 23, "1e400", "9" * 5000]
NOT_UTF8 = os.fsdecode(b"\xff")


def _flags(wanted):
    return [
        pytest.param(name, each, id=f"{name} {each.opts[0]}")
        for name, known in COMMANDS.items()
        for each in known.params
        if not getattr(each, "is_flag", False) and wanted(each)
    ]


def _is_path(flag):
    """Whether it is an argument, all of which are files, or a flag for a file or a folder."""
    return not flag.opts[0].startswith("-") or (flag.metavar or "").startswith(("FILE", "FOLDER"))


def _run(name, flag, value):
    words = []
    values = NEEDED.get(name, {}) | {flag.name: value}
    for each in COMMANDS[name].params:
        if each.name in values:
            words += [each.opts[0]] * each.opts[0].startswith("-") + [values[each.name]]
    return command(name, *words)


def _assert_refused(outcome, text=""):
    status, output, errors = outcome
    assert (status, output, errors.count("\n")) == (2, "", 1), errors[:500]
    assert text in errors


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder but for a valid log. Starting a rank fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(SupervisorClient, "__init__", lambda *_: pytest.fail("a rank was started"))
    # To save time, the flags' parsers are built once, and no process loads torch ahead of ranks.
    monkeypatch.setattr(typer.main, "get_command", lambda _: GROUP)
    monkeypatch.setenv("OMP_PROC_BIND", "false")
    title = "# OSU MPI Latency Test v7.5\n# Size Avg Latency(us)\n"
    (tmp_path / "osu.log").write_text(title + "1 1.50\n2 1.60\n")
    return tmp_path


@pytest.fixture
def without_privileges():
    """Makes file permissions bind root too, by clearing this thread's effective capabilities."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective, sets[0] = sets[0], 0
    assert libc.capset(header, sets) == 0
    yield
    sets[0] = effective
    assert libc.capset(header, sets) == 0


@pytest.fixture
def bad_paths(folder, without_privileges):
    """Gives paths with the wanted suffix that can be neither read nor written."""
    (folder / "locked").mkdir(0)

    def make(suffix):
        Path(f"loop{suffix}").symlink_to(f"loop{suffix}")
        stems = ["loop", f"loop{suffix}/a", "locked/a", "osu.log/a", "n" * 300, "a/" * 3000 + "a"]
        return [stem + suffix for stem in [*stems, f"absent/{'n' * 300}", f"locked/{NOT_UTF8}\n"]]

    yield make
    (folder / "locked").chmod(0o700)


@pytest.mark.parametrize("name", ["predict", "import", "compare", "report"])
def test_the_values_that_these_tests_start_from_are_valid(name, folder):
    (flag, value), *_ = NEEDED[name].items()
    assert (
        _run(name, next(each for each in COMMANDS[name].params if each.name == flag), value)[0] == 0
    )


@pytest.mark.parametrize(("name", "flag"), _flags(lambda _: True))
def test_an_empty_value_is_named(name, flag, folder):
    called = flag.opts[0] if flag.opts[0].startswith("-") else flag.name.upper()
    _assert_refused(_run(name, flag, ""), f"{called} is empty")
    assert [path.name for path in folder.iterdir()] == ["osu.log"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag"), _flags(lambda flag: not _is_path(flag) and flag.name != "ray_address")
)
def test_a_number_that_is_huge_negative_or_not_finite_is_refused(name, flag, folder):
    for number in NUMBERS:
        _assert_refused(_run(name, flag, number))


def test_the_largest_value_is_given(folder):
    _assert_refused(command("allreduce", "--iters", "9" * 23), "less than or equal to 100000000")


@pytest.mark.parametrize(("name", "flag"), _flags(_is_path))
def test_a_path_that_cannot_be_used_is_named(name, flag, bad_paths):
    suffix = ".md" if (name, flag.name) == ("report", "out") else ".json"
    Path(f"folder{suffix}").mkdir()
    for path in bad_paths(suffix) + [f"folder{suffix}"] * (flag.name != "logdir"):
        _assert_refused(_run(name, flag, path), path[:6])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["{}.json", "{}.safetensors", "{}.py:create", "hf:./{}.d"])
@pytest.mark.parametrize("name", ["predict", "allreduce"])
def test_a_model_that_cannot_be_read_is_named(name, form, bad_paths):
    suffix = "." + form.rpartition(".")[2].removesuffix(":create")
    Path(f"folder{suffix}").mkdir()
    for path in [*bad_paths(suffix), f"folder{suffix}"]:
        model = form.format(path.removesuffix(suffix))
        _assert_refused(command(name, "--model", model, "--out", "out.json"), path[:6])


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("doctor --ranks 1000000", "fewer --ranks"),
        ("allreduce --launcher ray --ranks 1000000", "fewer --ranks"),
        ("train --num-workers 999999999999 --ray-address auto", "more than 1,000,000 ranks"),
        ("allreduce --model mlp --bucket-bytes 1e30", "use a smaller size"),
        ("matmul --batch-size {0} --num-features {0} --num-hidden {0}", "27,000,000 combinations"),
        ("predict --params 7B --hosts {1}", "more than 10,000 values"),
        ("allreduce --backend {1}", "more than 10,000 items"),
    ],
)
def test_more_than_can_be_done_is_refused(words, text, folder):
    lists = (",".join(map(str, range(1, count + 1))) for count in (300, 10_001))
    _assert_refused(command(*words.format(*lists).split()), text)


def test_a_list_of_results_may_be_longer_than_a_files_name(folder):
    names = [shutil.copy(RESULT, f"{letter * 100}.json") for letter in "abc"]
    flags = ["--params", "7B", "--link", "10gbit", "--from"]
    outcome = command("predict", *flags, ",".join(names))
    assert outcome[0] == 0
    assert outcome == command("predict", *flags, RESULT)


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_a_models_name_that_is_not_utf8_is_escaped(suffix, folder):
    Path("a.json").write_text("[[4]]")
    save_file({"weight": torch.zeros(4)}, "a.safetensors")
    model = Path(f"a{suffix}").rename(NOT_UTF8 + suffix)
    out = f"{NOT_UTF8}-out.json"
    assert command("predict", "--model", model, "--hosts", 1, "--out", out)[0] == 0
    rows = load_result(out).measurements
    assert {(row.settings["model"], row.bytes) for row in rows} == {(f"\\udcff{suffix}", 16)}
    assert command("report", out, "--out", f"{NOT_UTF8}.md")[0] == 0


@pytest.mark.slow
def test_a_run_on_a_model_whose_name_is_not_utf8_writes_all_its_files(tmp_path):
    (tmp_path / f"{NOT_UTF8}.json").write_text("[[4]]")
    flags = ["--model", f"{NOT_UTF8}.json", "--backend", "gloo", "--iters", 1, "--out", "a.json"]
    flags += ["--graph-file", "graph.json", "--trace-file", "trace.json", "--logdir", NOT_UTF8]
    run = gradwire("allreduce", *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert load_result(tmp_path / "a.json").measurements[0].settings["model"] == "\\udcff.json"
    assert all(json.loads((tmp_path / name).read_text()) for name in ("graph.json", "trace.json"))


@pytest.mark.slow
def test_code_that_ranks_must_load_needs_a_utf8_name(tmp_path):
    (tmp_path / f"{NOT_UTF8}.py").write_text(SLOW_LOADERS)
    run = gradwire("train", "--model", f"{NOT_UTF8}.py:late", "--iters", 1, cwd=tmp_path)
    assert run.returncode == 2
    assert run.stderr.splitlines()[-1] == "gradwire: \\udcff.py:late is not valid UTF-8; rename it"
