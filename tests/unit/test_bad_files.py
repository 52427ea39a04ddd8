"""Tests malformed, deeply nested and huge results, plans and lists of shapes."""

import json
import os

import msgspec
import pytest
import typer
from made_up import command, everything
from support import ROOT, gradwire

from gradwire import Plan, UsageError, load_result
from gradwire.cli.main import app
from gradwire.comm.algorithms.spec import parse_spec
from gradwire.results import environment
from gradwire.results.schema import Measurement, Prediction
from gradwire.results.settings import Settings

GROUP = typer.main.get_command(app)
PREDICT = ["predict", "--hosts", "2", "--link", "10gbit", "--strategy", "ddp"]
READERS = {
    "report": ["report", "a.json", "--out", "a.md"],
    "compare": ["compare", "a.json", "a.json", "--fail-slower", "5%"],
    "predict --from": [*PREDICT, "--params", "10", "--from", "a.json"],
    "predict --model": [*PREDICT, "--model", "a.json"],
    "train --plan": ["train", "--plan", "a.json"],
}
# Where each optional part of a result is, and the fields that it may have.
FIELDS = {
    "row": Measurement.__struct_fields__,
    "settings": Settings.__struct_encode_fields__,
    "prediction": Prediction.__struct_fields__,
    "environment": environment.Environment.__struct_fields__,
    "rank": environment.RankFacts.__struct_fields__,
    "workload": environment.WorkloadFacts.__annotations__,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.main, "get_command", lambda _: GROUP)  # built once, to save time
    return tmp_path


@pytest.fixture(scope="module")
def every_section():
    """Gives a result as JSON text, with two rows of each kind."""
    rows = everything().measurements
    for name in ("imported", "predicted"):
        rows += load_result(ROOT / f"tests/released/result-1-{name}.json").measurements
    kinds = {}
    for row in rows:
        kinds.setdefault((row.benchmark, row.statistic, row.predicted), []).append(row)
    chosen = [row for kind in kinds.values() for row in (kind[0], kind[-1])]
    return msgspec.json.encode(msgspec.structs.replace(everything(), measurements=chosen))


def _changed(text, part, field, value):
    """Sets a field in every other row, so that rows with and without it meet in one table."""
    result = json.loads(text)
    rows = result["measurements"][::2]
    places = {
        "row": rows,
        "settings": [row["settings"] for row in rows],
        "prediction": [row["prediction"] for row in rows if row["prediction"]],
        "environment": [result["environment"]],
        "rank": result["environment"]["ranks"][:1],
        "workload": [result["workload"]],
    }
    assert places[part]
    for place in places[part]:
        place[field] = value
    return json.dumps(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "field"), [(part, field) for part, fields in FIELDS.items() for field in fields]
)
def test_a_field_that_is_null_or_empty_is_read_or_refused(part, field, every_section, folder):
    for value in (None, 0, "", [], [[]], {}, float("nan")):
        (folder / "a.json").write_text(_changed(every_section, part, field, value))
        try:
            load_result("a.json")
        except UsageError as error:
            assert field in str(error)  # noqa: PT017
            continue
        for name in ("report", "compare", "predict --from"):
            status, _, errors = command(*READERS[name])
            assert status == 0 or name != "report", (value, errors)
            assert errors.count("\n") <= 1, (name, value, errors)
            assert "internal error" not in errors, (name, value)


@pytest.mark.parametrize("setting", ["wire_dtype", "bucket_bytes"])
def test_a_null_setting_means_the_same_as_none(setting, every_section, folder):
    def outputs():
        assert command(*READERS["report"])[0] == 0
        compared = command("compare", "plain.json", "a.json")
        return (folder / "a.md").read_text(), compared, command(*READERS["predict --from"])

    for name in ("plain.json", "a.json"):
        (folder / name).write_bytes(every_section)
    plain = outputs()
    (folder / "a.json").write_text(_changed(every_section, "settings", setting, None))
    assert outputs() == plain


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"[" * 100_000, "nested too deeply"),
        (b'{"format": 1, "strategy": %s}' % (b"[" * 900 + b"]" * 900), "a.json"),
        (b"[" * 900 + b"]" * 900, "a.json"),
        (b"[[1%s]]" % (b"0" * 5000), "as JSON"),
        (b"\xff\x00\xfe", "as JSON"),
        (b"", "as JSON"),
        (None, "larger than"),
    ],
    ids=["deep", "deep field", "deep list", "long number", "binary", "empty", "huge"],
)
def test_deep_and_huge_files_are_refused(reader, content, text, folder):
    (folder / "a.json").write_bytes(content or b"")
    if content is None:
        os.truncate(folder / "a.json", 2**33)  # which takes no room on the disk
    status, output, errors = command(*READERS[reader])
    assert (status, output, errors.count("\n")) == (2, "", 1), errors[:300]
    assert text in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "text"),
    [
        ([[10**400]], "the shape in entry 1 of a.json is too large"),
        ([[4], [0, 1e300]], "the shape in entry 2 of a.json is too large"),
        ([[10**8, 10**8]], "is too large"),
        ([[2] * 10**6], "at most 64 dimensions"),
        ([[10**15], [1]], "a.json is too large"),
        ([[]] * (10**6 + 1), "more than 1,000,000 shapes"),
        ([[float("inf")]], "entry 1 of a.json is [inf]"),
        ({"weight_map": {"w": "a\0.safetensors"}}, "there is no file"),
        ({"weight_map": {"w": "\ud800"}}, "there is no file"),
    ],
    ids=range(9),
)
def test_impossible_shapes_are_refused(shapes, text, folder):
    (folder / "a.json").write_text(json.dumps(shapes))
    status, output, errors = command(*READERS["predict --model"])
    assert (status, output, errors.count("\n")) == (2, "", 1), errors
    assert text in errors


@pytest.mark.slow
def test_a_prediction_for_a_list_of_shapes_does_not_load_torch(folder):
    (folder / "a.json").write_text("[[256, 784], [256]]")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    run = gradwire(*READERS["predict --model"], cold=True, env=environment)
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert (run.returncode, "msgspec" in loaded, "torch" in loaded) == (0, True, False)


def test_a_plans_bucket_that_no_result_could_record_is_refused(folder):
    Plan(bucket_bytes=10**30).save("a.json")
    status, _, errors = command(*READERS["train --plan"])
    assert (status, "a.json: bucket_bytes is above" in errors) == (2, True)


@pytest.mark.slow
def test_a_spec_of_very_many_ranges_is_read():
    spec = parse_spec("".join(f"ring:{limit}:" for limit in range(1, 200_001)) + "ps", 2)
    assert (spec.pick(200_000).name, spec.pick(200_001).name) == ("ring", "ps")
