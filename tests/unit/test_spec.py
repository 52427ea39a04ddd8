"""Tests the parsing of algorithm specs, and the translation of tf_cnn_benchmarks' flags."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.cli.old_flags import translate
from gradwire.comm.algorithms.spec import parse_spec
from gradwire.errors import UsageError


def test_limits_count_elements_and_are_inclusive():
    spec = parse_spec("pscpu:2k:pscpu#2:64K:xring", 2)
    picked = [str(spec.pick(count)) for count in (1, 2048, 2049, 65536, 65537)]
    assert picked == ["ps#1", "ps#1", "ps#2", "ps#2", "ring"]


def test_the_algorithm_names_of_tf_cnn_benchmarks_are_accepted():
    old = "psgpu#2:1:nccl:2:collective:1M:nccl/xring:1G:nccl/rechd:1T:nccl/pscpu:2T:pscpu/pscpu"
    assert [str(algorithm) for algorithm in parse_spec(old, 2).algorithms] == [
        "ps#2", "native", "native", "native/ring", "native/halving", "native/ps", "ps/ps"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xring:2k", "'2k', field 2 of .* ends the spec"),
        ("xring:2k:tree", "'tree', field 3 of .* not an algorithm"),
        ("ring:2k:ps:2048:ring", "'2048', field 4 of .* does not ascend"),
        ("ring:2m:ps", "'2m', field 2 of .* not a limit"),
        ("ring#0", "use 1 to 4"),
        ("ring:1:ps#5", "'ps#5', field 3 of .* use 1 to 4"),
        ("", "not an algorithm"),
    ],
)
def test_an_error_names_the_bad_field(text, message):
    with pytest.raises(UsageError, match=message):
        parse_spec(text, 4)


@given(st.lists(st.sampled_from(["ring", "pscpu", "#", "2", "k", ":", ":4:", "/", "²", "-"])))
def test_any_text_is_refused_or_prints_as_a_spec_that_means_the_same(parts):
    spec = None
    with contextlib.suppress(UsageError):
        spec = parse_spec("".join(parts), 4)
    assert spec is None or parse_spec(str(spec), 4) == spec


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--num-gpus=4", "--ranks 4 --device cuda"),
        ("--num-gpus 4 --device CPU", "--device cpu --ranks 4"),
        ("--device=gpu --num-batches 7", "--device cuda --iters 7"),
        ("--model=alexnet --data-name=cifar10", "--model tfcnn:cifar10/alexnet"),
        ("--model m --all-reduce-spec xring", "--model m --algorithm xring --bucket-bytes 0"),
        (
            "--model m --all-reduce-spec xring --gradient-repacking=0",
            "--model m --gradient-repacking 0 --algorithm xring --bucket-bytes 0",
        ),
        ("--hierarchical-copy=True --nouse-fp16", "--algorithm hierarchical"),
        ("--use-fp16 --compact-gradient-transfer", "--wire-dtype float16"),
        ("--use-fp16=false --variable-update=replicated --variable-consistency strong", ""),
    ],
)
def test_old_flags(old, new):
    assert translate("allreduce", old.split(), pytest.fail) == new.split()


def test_no_old_flag_is_ignored_silently():
    notices = []
    assert (
        translate("allreduce", ["--batch-size", "64", "--task-index=0", "--xla"], notices.append)
        == []
    )
    assert [notice.split()[0] for notice in notices] == ["--batch-size", "--task-index", "--xla"]


@pytest.mark.parametrize(
    ("old", "fix"),
    [
        ("--variable-update=parameter_server", "use replicated"),
        ("--variable-consistency=relaxed", "use strong"),
        ("--worker-hosts=a,b", "torchrun"),
        ("--num-gpus 2 --ranks 3", "give one"),
        ("--hierarchical-copy --all-reduce-spec=nccl", "give one"),
        ("--use-fp16=maybe", "neither true nor false"),
        ("--num-batches --verbose", "needs a value"),
        ("--data-name=cifar10", "give --model"),
    ],
)
def test_old_flags_that_are_refused(old, fix):
    with pytest.raises(UsageError, match=fix):
        translate("allreduce", old.split(), pytest.fail)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--data-mb 0.5 --iters=3 --noprofile", "--iters 3 --sizes 0.5MB"),
        ("--logdir-prefix=a --name /b --profile=true", "--profile --logdir a/b"),
        ("--logdir-prefix=a --verbose", "--verbose --logdir a/default"),
    ],
)
def test_the_old_flags_of_transfer(old, new):
    assert translate("transfer", old.split(), pytest.fail) == new.split()
