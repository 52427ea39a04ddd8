"""Tests the checkpoint file: its format, damage to it, and the memory that it takes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import PRIVATE_NETWORK, assert_same, decode_checkpoint

from gradwire import DistributedSGD, Replica, UsageError
from gradwire.system.files import write_whole_in_chunks
from gradwire.system.linux import peak_memory, reset_peak_memory
from gradwire.training.checkpoint.format import PARTS, Reader, Writer, layout


def encode(state):
    """Returns the whole checkpoint file of a state that is small and all in this process."""
    writer = Writer(state)
    header, runs = layout([writer.manifest])
    return header + writer.read(sum(count for _, count in runs))


TENSORS = {
    "flags": torch.tensor([True, False, True]),
    "transposed": torch.arange(6.0).view(2, 3).t(),
    "scalar": torch.tensor(7),
    "empty": torch.empty(0, 3),
    "narrow": torch.arange(5, dtype=torch.bfloat16),
    "strided": torch.arange(4.0, dtype=torch.float64)[::2],
}
STATE = dict.fromkeys(PARTS) | {"steps": 12, "module": TENSORS, "scheduler": {"rate": 0.25}}
FILE = encode(STATE)
BODY = 8 + int.from_bytes(FILE[:8], "little")


def test_safetensors_reads_the_file_and_finds_every_tensor_aligned():
    assert_same(safetensors.torch.load(FILE), {f"module.{k}": v for k, v in TENSORS.items()})
    header = json.loads(FILE[8:BODY])
    for name, tensor in TENSORS.items():
        assert (BODY + header[f"module.{name}"]["data_offsets"][0]) % tensor.itemsize == 0


@given(st.integers(1, len(FILE)))
def test_it_is_read_from_chunks_of_any_size(size):
    reader = Reader("it")
    for start in range(0, len(FILE), size):
        reader.add(FILE[start : start + size])
    assert_same(reader.finish(), STATE)


@pytest.mark.slow
def test_every_flipped_bit_is_refused():
    for position in range(len(FILE)):
        for bit in range(8):
            damaged = bytearray(FILE)
            damaged[position] ^= 1 << bit
            with pytest.raises(UsageError):
                decode_checkpoint(bytes(damaged), "it")


def _with_header(change):
    header = json.loads(FILE[8:BODY])
    change(header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + FILE[BODY:]


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (FILE[:BODY] + bytes(8) + FILE[BODY + 8 :], "tensor module.scalar does not match"),
        (FILE.replace(b"0.25", b"0.75"), "metadata does not match"),
        (_with_header(lambda h: h["__metadata__"].pop("gradwire_crc32")), "metadata does not"),
        (_with_header(lambda h: h["module.transposed"].update(shape=[2, 3])), "transposed does"),
        (_with_header(lambda h: h["module.scalar"].update(dtype="F64")), "scalar does not match"),
        (_with_header(lambda h: h.pop("module.empty")), "module.empty"),
        (FILE + b"\0", "goes on after its last tensor"),
        (bytes(len(FILE)), "does not start with a safetensors header"),
    ],
    ids=["tensor", "tree", "checksum", "shape", "type", "entry", "longer", "zeros"],
)
def test_the_error_says_what_is_damaged(damaged, message):
    with pytest.raises(UsageError, match=f"it is damaged.*{message}"):
        decode_checkpoint(damaged, "it")


def test_a_tensor_that_the_format_lacks_is_refused_when_saving():
    for tensor in (torch.eye(2).to_sparse(), torch.zeros(2, dtype=torch.complex128)):
        with pytest.raises(UsageError, match=r"cannot hold the tensor at module\.odd"):
            encode(STATE | {"module": {"odd": tensor}})


def test_the_file_is_written_again_where_an_unnamed_one_cannot_be_linked(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    write_whole_in_chunks(tmp_path / "file", lambda: iter([b"one ", b"two"]))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"one two"]


class Large(torch.nn.Linear):
    """It may have as much extra state, which differs from rank to rank, as weights."""

    def __init__(self, worker, extra):
        super().__init__(1500, 1500)
        self.own = torch.full((1500, 1500 if extra else 1), float(worker))

    def get_extra_state(self):
        return self.own

    def set_extra_state(self, state):
        self.own = state


def _reset(_=None):
    assert reset_peak_memory()
    return peak_memory()


def _sums(replica):
    return replica.module.weight.sum().item(), replica.module.own.sum().item()


def measure(strategy, extra, ray_address):
    """Prints how much each process grows to save and to restore, in sizes of the file."""

    def create(worker, device):
        module = Large(worker, extra)
        # Of torch's optimizers this has the most state.
        optimizer = torch.optim.Adam(module.parameters(), amsgrad=True)
        return Replica(module, optimizer, [torch.ones(1500)], lambda m, batch: m(batch).sum())

    growths = []
    with DistributedSGD(create, strategy=strategy, ray_address=ray_address) as sgd:
        sums = []
        for action in (sgd.save_checkpoint, sgd.restore_checkpoint):
            sgd.step()
            before = [_reset(), *sgd.foreach_model(_reset)]
            action("run.ckpt")
            after = [peak_memory(), *sgd.foreach_model(lambda _: peak_memory())]
            size = Path("run.ckpt").stat().st_size
            growths += [round((a - b) / size, 2) for a, b in zip(after, before, strict=True)]
            sums.append(sgd.foreach_model(_sums))
        assert sums[0] == sums[1]
    print(json.dumps(growths))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "extra", "ray_address"),
    [
        ("ps", False, None),
        ("allreduce", True, None),
        ("simple", False, None),
        ("ps", False, "local"),
    ],
)
def test_no_process_grows_by_twice_the_file(strategy, extra, ray_address, tmp_path):
    script = f"import {__name__}; {__name__}.measure{strategy, extra, ray_address}"
    command = [*PRIVATE_NETWORK, sys.executable, "-c", script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr
    growths = json.loads(run.stdout.splitlines()[-1])
    print(growths)
    assert len(growths) == 6
    assert max(growths) < 2, growths
