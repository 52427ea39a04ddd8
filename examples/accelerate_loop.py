"""Trains a classifier on synthetic data with Accelerate.

    torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py [--plan FILE] [--resume]

With no plan it is an ordinary DDP job.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradwire


def train(plan: gradwire.Plan | None, folder: Path, resume: bool) -> nn.Module:
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    if plan:
        gradwire.integrations.apply_plan(accelerator, plan)
    torch.manual_seed(0)
    inputs = torch.randn(768, 64)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :10].argmax(1)), batch_size=32)
    network = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    model, optimizer, loader, scheduler = accelerator.prepare(network, optimizer, loader, scheduler)
    if resume:
        accelerator.load_state(folder / "epoch-0")
    for epoch in range(int(resume), 2):
        for batch, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := nn.functional.cross_entropy(model(batch), labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(folder / f"epoch-{epoch}")
        accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
    accelerator.wait_for_everyone()
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=gradwire.Plan.load)
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", action="store_true", help="go on from the halfway checkpoint")
    flags = parser.parse_args()
    train(flags.plan, flags.output, flags.resume)
    torch.distributed.destroy_process_group()
