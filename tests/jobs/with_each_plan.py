"""Runs a framework's example as it is and with each plan, resumes each, and saves the outcomes."""

import runpy
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from gradwire import Plan
from gradwire.training.comm_context import CommContext

PLANS = {
    "stock": None,
    "backend": Plan(),
    "int8": Plan(wire_dtype="int8"),
    "ps": Plan(strategy="ps"),
    # The checkpoint of step 6 falls inside a period.
    "diloco": Plan(strategy="diloco", sync_every=4, outer_lr=1.0, outer_momentum=0.1),
}


def save_a_tiny_language_model(folder):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 384, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return folder


def calls_on_our_backend():
    groups = dist.distributed_c10d._world.pg_map
    ours = [each for each in groups if type(each).__name__ == "GradwireGroup"]
    return sum(each._get_sequence_number_for_group() for each in ours)


def main(example):
    train, more = runpy.run_path(example)["train"], []
    dist.init_process_group("gloo")
    if "hf_trainer" in example:
        more = [save_a_tiny_language_model("model") if dist.get_rank() == 0 else "model"]
        dist.barrier()
    calls, compare = Counter(), CommContext.compare
    CommContext.compare = lambda self, call, *rest: (
        calls.update([call]) or compare(self, call, *rest)
    )
    outcomes = {}
    for name, plan in PLANS.items():
        for resume in (False, True):
            before = calls_on_our_backend()
            calls.clear()
            module = train(plan, Path(name), resume, *more)
            outcomes[name, resume] = {
                "weights": torch.nn.utils.parameters_to_vector(module.parameters()).detach(),
                "calls on our backend": calls_on_our_backend() - before,
                "rounds": calls["backward()"],
            }
            dist.barrier()
    torch.save(outcomes, f"rank{dist.get_rank()}.pt")
    dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1])
