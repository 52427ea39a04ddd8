"""Trains a classifier on synthetic data with Lightning.

    python examples/lightning_trainer.py [--plan plan.json] [--resume]

With no plan it is an ordinary DDP job.
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gradwire


class Classifier(lightning.LightningModule):
    """Finds the largest of an input's first ten values."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.94)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(plan: gradwire.Plan | None, folder: Path, resume: bool) -> nn.Module:
    torch.manual_seed(0)
    inputs = torch.randn(768, 64)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :10].argmax(1)), batch_size=32)
    trainer = lightning.Trainer(
        devices=2,
        strategy="ddp",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=False,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    )
    if plan:
        gradwire.integrations.apply_plan(trainer, plan)
    module = Classifier()
    trainer.fit(module, loader, loader, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return module


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=gradwire.Plan.load)
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", action="store_true", help="go on from the halfway checkpoint")
    flags = parser.parse_args()
    train(flags.plan, flags.output, flags.resume)
