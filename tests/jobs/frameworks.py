"""Trains a tiny model for 12 steps in each way that `watch` has to follow, with no edit for it.

Rank 1's data loader is slow. Each rank prints a hash of its weights at the end.
"""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

STEPS = 12


class Samples(Dataset):
    def __init__(self, count=STEPS):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(0.1 * (os.environ.get("RANK", os.environ.get("LOCAL_RANK")) == "1"))
        return {"x": torch.full((8,), index / 10)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        # DDP broadcasts it before each forward pass, and a late rank is waited for there.
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        return {"loss": (self.layers(x) * self.scale).square().mean()}


def loop(model, optimizer=None, step=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for batch in DataLoader(Samples()):
        optimizer.zero_grad()
        model(batch["x"] + dist.get_rank())["loss"].backward()
        (step or optimizer.step)()
    return model


def ddp():
    return loop(DistributedDataParallel(Net()))


def compiled():
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.AdamW(model.parameters())
    step = torch.compile(optimizer.step, backend="eager")
    return loop(torch.compile(model, backend="aot_eager"), optimizer, step)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    return loop(fully_shard(Net(), mesh=dist.init_device_mesh("cpu", (2,))))


def own_optimizer():
    import gradwire

    model = Net()
    wrapped = gradwire.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()), model, strategy="ps"
    )
    return loop(model, wrapped)


def by_hand():
    """Has no optimizer at all."""
    model = Net()
    for batch in DataLoader(Samples()):
        model(batch["x"] + dist.get_rank())["loss"].backward()
        works = [dist.all_reduce(each.grad, async_op=True) for each in model.parameters()]
        for work, each in zip(works, model.parameters(), strict=True):
            work.wait()
            each.data -= 0.01 * each.grad
            each.grad = None
    return model


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(Samples(4 * STEPS))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    return model


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=1, num_train_epochs=1, report_to=[],
        save_strategy="no", disable_tqdm=True, ddp_backend="gloo",
    )  # fmt: skip
    Trainer(model := Net(), arguments, train_dataset=Samples(2 * STEPS)).train()
    return model


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    fitter.fit(model := Module(), DataLoader(Samples(2 * STEPS)))
    return model


if __name__ == "__main__":
    name, *backend = sys.argv[1:]
    if backend == ["gradwire"]:
        import gradwire.backend  # noqa: F401
    if name not in ("accelerate", "trainer", "lightning"):
        dist.init_process_group(*backend or ["gloo"])
    weights = [getattr(p, "_local_tensor", p).detach() for p in globals()[name]().parameters()]
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()
    os.write(1, f"weights of rank {dist.get_rank()}: {digest}\n".encode())
    dist.barrier()
    dist.destroy_process_group()
