"""Output that cannot be written, libraries that do not load, and errors in ranks: one line each."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import typer
from made_up import command
from support import COLD_GRADWIRE, GRADWIRE, ROOT, gradwire

from gradwire import load_result
from gradwire.cli.main import app, main

RESULT = ROOT / "tests/released/result-1-imported.json"
SUM = ["allreduce", "--sizes", "1KiB", "--iters", "1"]
UNWRITTEN = "gradwire: the output could not be written: "
PROGRESS = ("gradwire: starting ranks", "gradwire: warming up", "gradwire: measuring")


def _errors(run):
    return [line for line in run.stderr.splitlines() if line not in PROGRESS]


def _in_shell(script, *arguments, program=COLD_GRADWIRE, **options):
    words = ["sh", "-c", script, program, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=200, **options)


@pytest.mark.parametrize(
    "words",
    [
        "--help",
        "--version",
        *(f"{name} --help" for name in typer.main.get_command(app).commands),
        "predict --params 7B --link 10gbit --hosts 2",
        "compare {0} {0}",
        "report {0} --out a.md",
    ],
)
def test_a_full_output_gets_one_line(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = ["gradwire", *(word.format(RESULT) for word in words.split())]
    with (
        open("/dev/full", "w") as full,  # noqa: PTH123
        mock.patch.multiple(sys, argv=arguments, stdout=full),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    assert (stop.value.code, capsys.readouterr().err) == (
        1,
        UNWRITTEN + "No space left on device\n",
    )


@pytest.mark.parametrize(
    ("redirection", "reason"),
    [(">/dev/full", "No space left on device"), (">&-", "Bad file descriptor")],
)
def test_python_adds_nothing_as_it_exits(redirection, reason, tmp_path):
    (tmp_path / "a.log").write_text("# OSU MPI Latency Test v7.5\n# Size Avg Latency(us)\n1 1.50\n")
    run = _in_shell(f'"$0" import a.log --out a.json {redirection}', cwd=tmp_path)
    assert (run.returncode, run.stderr) == (1, f"{UNWRITTEN}{reason}\n")
    assert load_result(tmp_path / "a.json").measurements[0].seconds.median == pytest.approx(1.5e-6)


def test_a_pipe_with_no_reader_fails_silently_as_for_head():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        options = {"stdout": pipe, "stderr": subprocess.PIPE, "text": True, "timeout": 60}
        run = subprocess.run([COLD_GRADWIRE, "--help"], **options)
    assert (run.returncode, run.stderr) == (1, "")


def test_errors_do_not_go_to_the_output_when_their_own_stream_is_closed():
    run = _in_shell('"$0" import absent.log 2>&- <&-')
    assert (run.returncode, run.stdout) == (2, "")


def test_a_run_whose_streams_are_full_still_writes_its_files(tmp_path):
    flags = [*SUM, "--backend", "gloo", "--out", "a.json", "--trace-file", "trace.json"]
    run = _in_shell('"$0" "$@" >/dev/full 2>&1', *flags, program=GRADWIRE, cwd=tmp_path)
    assert run.returncode == 1
    assert load_result(tmp_path / "a.json").complete
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def _breaking(tmp_path, library, source='raise OSError("libx.so: cannot open shared object")'):
    """Returns an environment in which importing `library` runs `source`."""
    (tmp_path / library).mkdir()
    (tmp_path / library / "__init__.py").write_text(source)
    return os.environ | {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("library", "words"),
    [
        ("torch", SUM),
        ("psutil", ["doctor"]),
        ("pydantic", SUM),
        ("typer", ["--help"]),
        ("msgspec", ["compare", RESULT, RESULT]),
        ("rich", ["predict", "--params", "7B"]),
        ("matplotlib", ["report", RESULT, "--out", "a.html"]),
    ],
)
def test_a_library_that_does_not_load_is_named(library, words, tmp_path):
    run = gradwire(*words, cold=True, cwd=tmp_path, env=_breaking(tmp_path, library))
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert line.startswith(f"gradwire: cannot load {library} (OSError: libx.so: cannot open")


def test_a_memory_limit_that_keeps_torch_from_loading_is_named():
    run = _in_shell('ulimit -v 300000; exec "$0" "$@"', *SUM)
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert "cannot load " in line
    assert "the memory limit is 307.2 MB (ulimit -v)" in line


def test_a_library_that_fails_only_as_ranks_start_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "ranks = {'gradwire.launch.local.fork_server', 'gradwire.launch.local.worker'}\n"
        "if ranks & {*sys.orig_argv}:\n"
        "    sys.modules['torch'] = None\n"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = gradwire(*SUM, "--backend", "gloo", cold=True, env=environment)
    (line,) = _errors(run)
    assert run.returncode == 1
    assert "cannot load torch" in line


def test_a_library_that_ends_the_process_as_it_loads_is_quoted(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib, os, sys\n"
        "def crash():\n"
        "    os.write(2, b'libx: cannot start')\n"
        "    os._exit(1)\n"
        "if 'gradwire.launch.local.fork_server' in sys.orig_argv:\n"
        "    real = importlib.import_module\n"
        "    importlib.import_module = lambda n, *a: crash() if n == 'numpy' else real(n, *a)\n"
    )
    run = gradwire(*SUM, "--backend", "gloo", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    (line,) = _errors(run)
    assert run.returncode == 1
    assert line.endswith("ranks failed; its last output was: libx: cannot start")


@pytest.mark.parametrize("backend", ["grpc", "ray"])
def test_a_backends_library_that_does_not_load_is_named(backend, tmp_path):
    run = gradwire(*SUM, "--backend", backend, env=_breaking(tmp_path, backend))
    (line,) = _errors(run)
    assert run.returncode != 0
    assert f"cannot load {backend} (OSError: libx.so" in line


_FAILING_LOSS = """import torch, gradwire
def loss(module, batch):
    return module(batch @ batch)
def create(worker, device):
    module = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    return gradwire.Replica(module, optimizer, [torch.ones(5, 3)], loss)
"""


def test_an_error_in_a_rank_names_the_users_line_and_verbose_adds_the_traceback(tmp_path):
    (tmp_path / "model.py").write_text(_FAILING_LOSS)
    flags = ["train", "--model", "model.py:create", "--iters", 1]
    run = gradwire(*flags, cwd=tmp_path)
    (line,) = _errors(run)
    assert run.returncode == 1
    assert re.search("RuntimeError: .*mat1 and mat2 shapes cannot be multiplied", line)
    assert line.endswith(" at model.py:3; --verbose shows the traceback")
    assert 'model.py", line 3, in loss' in gradwire(*flags, "--verbose", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (MemoryError(), "gradwire: out of memory; "),
        (OSError(24, "Too many open files"), "gradwire: a system call failed: Too many open files"),
        (KeyError("a"), "gradwire: internal error at cli/compare.py:"),
    ],
)
def test_any_other_exception_is_a_failure_in_one_line(error, text):
    with mock.patch("gradwire.results.diff.diff_results", side_effect=error):
        status, output, errors = command("compare", RESULT, RESULT)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith(text)
