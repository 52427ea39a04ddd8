"""What a release promises: its names, its flags, and that its files open for good.

The files in released/ are never changed. A new name or flag is added to interface.json.
"""

import inspect
import json
from importlib import import_module

import msgspec
import pytest
import torch
import typer
from hypothesis import given
from hypothesis import strategies as st
from made_up import command
from support import ROOT, decode_checkpoint

import gradwire
from gradwire import hooks, integrations
from gradwire.cli.main import app
from gradwire.models.resolve import load_shapes

RELEASED = ROOT / "tests/released"


def _arguments(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def interface():
    found = {}
    public = {name: getattr(gradwire, name) for name in gradwire.__all__}
    for prefix, module in (("hooks", hooks), ("integrations", integrations)):
        public |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in public.items():
        if isinstance(value, type) and issubclass(value, Exception):
            found[name] = " ".join(base.__name__ for base in value.__bases__)
            continue
        found[name] = _arguments(value)
        for member in vars(value) if isinstance(value, type) else ():
            if not member.startswith("_") and callable(getattr(value, member)):
                found[f"{name}.{member}"] = _arguments(getattr(value, member))
    for name, each in typer.main.get_command(app).commands.items():
        found[f"gradwire {name}"] = " ".join(sorted(p.opts[0] for p in each.params))
    return found


def test_the_public_names_and_the_flags():
    assert interface() == json.loads((RELEASED / "interface.json").read_text())
    assert import_module("gradwire.backend").__all__ == []


def _holds(loaded, stored):
    if isinstance(stored, dict):
        return all(key in loaded and _holds(loaded[key], each) for key, each in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(_holds, loaded, stored))
    return loaded == stored


def test_results_of_format_1_open_whole(tmp_path):
    files = sorted(RELEASED.glob("result-1-*.json"))
    assert len(files) == 12
    for file in files:
        loaded = json.loads(msgspec.json.encode(gradwire.load_result(file)))
        assert _holds(loaded, json.loads(file.read_text()))
    assert command("report", *files, "--out", tmp_path / "a.md")[0] == 0


def test_records_of_format_1_merge(tmp_path):
    assert command("import", RELEASED, "--out", tmp_path / "a.json")[0] == 0
    merged = gradwire.load_result(tmp_path / "a.json")
    assert (merged.job.steps, merged.findings[0].id, merged.findings[0].ranks) == (
        12,
        "straggler",
        (1,),
    )
    assert merged.job.ranks[1].breakdown["data"] > 0.1


def test_a_plan_of_format_1_opens():
    assert gradwire.Plan.load(RELEASED / "plan-1.json") == gradwire.Plan(
        backend="gloo", algorithm="ps#1:2k:ring", bucket_bytes=2**22, wire_dtype="bfloat16"
    )
    outer = {"sync_every": 4, "overlap_steps": 1, "outer_lr": 0.8, "outer_momentum": 0.5}
    assert gradwire.Plan.load(RELEASED / "plan-1-diloco.json") == gradwire.Plan(
        strategy="diloco", wire_dtype="int4", **outer
    )


def create(worker, device):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).double()
    optimizer = torch.optim.AdamW(module.parameters(), 0.1)
    batches = [(torch.arange(12.0).double() * (n + worker + 1)).sin().view(4, 3) for n in range(5)]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return gradwire.Replica(module, optimizer, batches, lambda m, x: m(x).exp().mean(), scheduler)


def test_a_checkpoint_of_format_1_trains_on_as_it_did(tmp_path):
    """Both files hold the same state, one without checksums and one with them."""
    expected = json.loads((RELEASED / "checkpoint-1-losses.json").read_text())
    checked = (RELEASED / "checkpoint-1-checksums.ckpt").read_bytes()
    (tmp_path / "damaged").write_bytes(checked[:-8] + bytes([0xFF] * 8))
    with gradwire.DistributedSGD(create) as sgd:
        for name in ("checkpoint-1.ckpt", "checkpoint-1-checksums.ckpt"):
            assert sgd.restore_checkpoint(RELEASED / name) == 3
            with pytest.raises(gradwire.UsageError, match="does not match its checksum"):
                sgd.restore_checkpoint(tmp_path / "damaged")
            losses = [sgd.step(fetch_stats=True)["loss"] for _ in range(4)]
            torch.testing.assert_close(losses, expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize("name", ["diloco", "int8"])
def test_a_checkpoint_of_a_lossy_plan_trains_on_as_it_did(name):
    """That of diloco was saved while a fragment was under way."""
    plan = gradwire.Plan(wire_dtype="int8")
    if name == "diloco":
        plan = gradwire.Plan.load(RELEASED / "plan-1-diloco.json")
    expected = json.loads((RELEASED / f"checkpoint-1-{name}-losses.json").read_text())
    with gradwire.DistributedSGD(create, plan=plan) as sgd:
        assert sgd.restore_checkpoint(RELEASED / f"checkpoint-1-{name}.ckpt") == 7
        losses = [sgd.step(fetch_stats=True)["loss"] for _ in range(6)]
    torch.testing.assert_close(losses, expected, rtol=1e-6, atol=0)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


def _read_or_refused(read, content, folder):
    (path := folder / "any.json").write_text(json.dumps(content))
    try:
        return read(str(path))
    except gradwire.UsageError:
        return None


@given(
    st.sampled_from(["format", "strategy", "backend", "algorithm", "bucket_bytes", "wire_dtype"]),
    ANY_JSON,
)
def test_a_plan_with_any_value_is_refused_or_survives_saving(tmp_path_factory, field, value):
    folder = tmp_path_factory.getbasetemp()
    if plan := _read_or_refused(gradwire.Plan.load, {"format": 1, field: value}, folder):
        plan.save(folder / "again.json")
        assert gradwire.Plan.load(folder / "again.json") == plan


@given(ANY_JSON | st.lists(st.lists(st.integers(-1, 9), max_size=3), max_size=4))
def test_any_json_is_refused_as_shapes_or_read_as_written(tmp_path_factory, content):
    if shapes := _read_or_refused(load_shapes, content, tmp_path_factory.getbasetemp()):
        assert [*map(list, shapes.tensors.values())] == content


@given(st.data())
def test_a_checkpoint_cut_anywhere_is_refused(data):
    whole = (RELEASED / "checkpoint-1.ckpt").read_bytes()
    try:
        decode_checkpoint(whole[: data.draw(st.integers(0, len(whole) - 1))], "cut")
    except gradwire.UsageError:
        return
    raise AssertionError("it was read")
