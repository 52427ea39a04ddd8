"""Compares each framework's example, under each kind of plan, with its stock DDP run."""

import sys

import pytest
import torch
from support import ROOT, assert_same
from watching import run

from gradwire import Plan, UsageError, integrations

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.mark.parametrize("example", ["hf_trainer", "accelerate_loop", "lightning_trainer"])
def test_an_example_trains_and_resumes_with_each_plan(example, tmp_path):
    job = [ROOT / "tests/jobs/with_each_plan.py", ROOT / f"examples/{example}.py"]
    process = run(tmp_path, sys.executable, *TORCHRUN, *job)
    assert process.returncode == 0, process.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    whole = {name: each for (name, resumed), each in first.items() if not resumed}
    for name, outcome in whole.items():
        assert_same(outcome["weights"], second[name, False]["weights"], f"{name}, on rank 1")
        resumed = first[name, True]["weights"]
        torch.testing.assert_close(resumed, outcome["weights"], rtol=0, atol=1e-7, msg=name)

    def distance(name):
        """Returns the mean difference from the stock run, in steps of the first learning rate."""
        rate = 5e-5 if example == "hf_trainer" else 3e-3
        return (whole[name]["weights"] - whole["stock"]["weights"]).abs().mean().item() / rate

    assert distance("backend") == 0
    assert distance("ps") < 1e-3 < distance("int8") < 0.5
    assert 0.1 < distance("diloco") < 3
    # Only the last of a step's two micro-batches communicates.
    assert whole["ps"]["rounds"] == 12
    assert whole["stock"]["calls on our backend"] == 0
    assert whole["backend"]["calls on our backend"] >= 12


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_training_ends_with_all_steps_saved_and_the_module_free_to_train_again(framework, tmp_path):
    job = [ROOT / "tests/jobs/in_two_stages.py", framework]
    process = run(tmp_path, sys.executable, *TORCHRUN, *job)
    assert process.returncode == 0, process.stderr
    assert len([*tmp_path.glob("stage-*")]) == 4


def test_what_is_not_a_framework_or_a_plan_is_refused():
    with pytest.raises(UsageError, match=r"cannot be applied to a Linear.*DistributedOptimizer"):
        integrations.apply_plan(torch.nn.Linear(1, 1), Plan())
    with pytest.raises(UsageError, match=r"Plan\.load"):
        integrations.apply_plan(torch.nn.Linear(1, 1), "plan.json")
