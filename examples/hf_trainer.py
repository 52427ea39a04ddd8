"""Fine-tunes a language model with Hugging Face's Trainer, on the Python Language Reference.

    torchrun --standalone --nproc-per-node 2 examples/hf_trainer.py [--plan plan.json] [--resume]

With no plan it is an ordinary DDP job. The text is by the Python Software Foundation.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradwire


def train(
    plan: gradwire.Plan | None, folder: Path, resume: bool, name: str, steps: int = 12
) -> torch.nn.Module:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    tokens = torch.tensor(tokenizer(topics["compound"], verbose=False)["input_ids"])
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)]
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=steps // 2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=1.0,
        use_cpu=not torch.cuda.is_available(),
        ddp_backend="nccl" if torch.cuda.is_available() else "gloo",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=samples[16:], eval_dataset=samples[:16])
    if plan:
        gradwire.integrations.apply_plan(trainer, plan)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{steps // 2}"))
    loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss: {loss:.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=gradwire.Plan.load)
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", action="store_true", help="go on from the halfway checkpoint")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    flags = parser.parse_args()
    train(flags.plan, flags.output, flags.resume, flags.model, flags.steps)
    torch.distributed.destroy_process_group()
