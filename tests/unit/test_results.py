"""Tests the loading and saving of result files, and that the manual lists every finding."""

import ast
import json
import os
import re

import pytest
from support import ROOT

import gradwire
from gradwire.results.schema import Interval, Measurement, Result
from gradwire.system.files import check_writable, save_json

# Only the fields that every writer must give.
SMALLEST = {
    "format": 1,
    "complete": True,
    "environment": {},
    "measurements": [
        {
            "benchmark": "allreduce",
            "backend": "gloo",
            "ranks": 2,
            "hosts": 1,
            "bytes": 102228128,
            "settings": {"model": "resnet50", "buffers": "ordinary"},
            "status": "ok",
            "seconds": {"median": 0.076, "low": None, "high": None},
            "statistic": "mean_rank",
            "samples": [[[0.076, 0.075]]],
        }
    ],
}


def test_a_result_loads_and_survives_saving(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(SMALLEST))
    result = gradwire.load_result(str(tmp_path / "a.json"))
    assert isinstance(result.measurements[0], Measurement)
    assert result.measurements[0].seconds == Interval(0.076)
    (tmp_path / "link.json").symlink_to("b.json")
    save_json(result, tmp_path / "link.json")
    assert gradwire.load_result(tmp_path / "b.json") == result


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (json.dumps(SMALLEST)[:-9], "as JSON"),
        (json.dumps({**SMALLEST, "format": 2}), "upgrade gradwire"),
        (json.dumps({**SMALLEST, "measurements": [{}]}), "missing required field"),
        (json.dumps(SMALLEST).replace("0.076", "NaN"), "seconds.median"),
        ("[]", "no format number"),
    ],
)
def test_other_files_are_refused(tmp_path, content, text):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(gradwire.UsageError, match=text):
        gradwire.load_result(tmp_path / "a.json")


def test_a_full_disk_leaves_the_previous_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.json").write_text("before")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gradwire.GradwireError, match="No space"):
        save_json(Result(complete=True, measurements=[]), tmp_path / "a.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.json", "before")]


def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent/a.json"):
        with pytest.raises(gradwire.UsageError, match="--out"):
            check_writable(path, "--out")
    check_writable(tmp_path / "a.json", "--out")
    assert [path.name for path in tmp_path.iterdir()] == ["pipe"]


def test_a_replaced_file_keeps_its_mode(tmp_path):
    (path := tmp_path / "a.json").touch(0o600)
    save_json({}, path)
    assert (path.stat().st_mode & 0o777, path.read_text()) == (0o600, "{}\n")


def test_a_result_opens_whatever_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("gradwire.results.loading.LARGEST_JSON", 20)
    save_json(Result(complete=True, measurements=[]), tmp_path / "a.json")
    assert gradwire.load_result(tmp_path / "a.json").complete
    (tmp_path / "b.json").write_text("[]" + " " * 20)
    with pytest.raises(gradwire.UsageError, match="larger than"):
        gradwire.load_result(tmp_path / "b.json")


def finding_ids_in_the_source():
    """Yields the `id` of each call of `Finding(...)`, or of `partial(Finding, ...)`."""
    for path in (ROOT / "src/gradwire").rglob("*.py"):
        calls = [node for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Call]
        for call in calls:
            if any(getattr(name, "id", "") == "Finding" for name in [call.func, *call.args[:1]]):
                ids = [node for k in call.keywords if k.arg == "id" for node in ast.walk(k.value)]
                yield from (node.value for node in ids if type(node) is ast.Constant)


def test_the_manual_lists_every_finding_id_and_no_other():
    table = (ROOT / "docs/results.md").read_text().partition("### Kinds of finding")[2]
    listed = re.findall(r"(?m)^\| `([a-z-]+)` \|", table)
    assert sorted(listed) == sorted(set(finding_ids_in_the_source()))
    assert {"straggler", "unreachable-host"} <= set(listed)
