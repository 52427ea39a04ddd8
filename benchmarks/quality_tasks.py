"""Defines the two training tasks on which quality.py compares the lossy options."""

import gzip
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import system_packages

CONTEXT = 64
Data = tuple[Tensor, Tensor]


class Task(NamedTuple):
    """Describes a model, its data as inputs and labels, and how to train it with AdamW."""

    module: Callable[[], nn.Module]
    # Returns the training set and the held-out set.
    load: Callable[[], tuple[Data, Data]]
    batch: int
    steps: int
    learning_rate: float


def fashion_mnist() -> tuple[Data, Data]:
    """Loads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), which `make setup` fetches."""

    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((system_packages.fashion_mnist() / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    train, test = (
        (read(f"{part}-images-idx3", 16).view(-1, 784) / 255, read(f"{part}-labels-idx1", 8).long())
        for part in ("train", "t10k")
    )
    return train, test


def python_reference() -> tuple[Data, Data]:
    """Loads the Python Language Reference, by the Python Software Foundation, as Python ships it.

    Its topics repeat each other, so each paragraph is kept once. Every tenth is held out.
    """
    paragraphs = [part for name in sorted(topics) for part in topics[name].split("\n\n")]
    unique = [*dict.fromkeys(" ".join(each.split()) for each in paragraphs)]

    def windows(held_out: bool, step: int) -> Data:
        text = "\n".join(each for i, each in enumerate(unique) if (i % 10 == 0) == held_out)
        rows = torch.tensor([*text.encode("ascii", "replace")]).unfold(0, CONTEXT + 1, step)
        return rows[:, :-1], rows[:, 1:]

    return windows(False, 1), windows(True, CONTEXT)


class LanguageModel(nn.Module):
    """Predicts each next character with a transformer of two layers."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        for table in (self.characters, self.positions):
            nn.init.normal_(table.weight, std=0.05)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.characters(text) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def _classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


TASKS = {
    "fashion": Task(_classifier, fashion_mnist, batch=128, steps=1800, learning_rate=2e-3),
    "text": Task(LanguageModel, python_reference, batch=8, steps=1200, learning_rate=4e-3),
}
