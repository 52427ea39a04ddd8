"""Trains one module with one Trainer after another, and checks what each stage leaves."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

import gradwire

SAMPLES = [{"x": torch.full((4,), index / 8), "labels": torch.ones(1)} for index in range(8)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x).float() - labels).square().mean()}


def trainer_of_transformers(net, plan, folder):
    """Returns the weights in the last checkpoint."""
    from safetensors.torch import load_file
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=1, bf16=True,
        num_train_epochs=1, learning_rate=0.01, eval_strategy="epoch", save_strategy="epoch",
        load_best_model_at_end=True,
    )  # fmt: skip
    KEPT.append(trainer := Trainer(net, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES))
    if plan:
        gradwire.integrations.apply_plan(trainer, plan)
    trainer.train()
    trainer.evaluate()
    return load_file(f"{folder}/checkpoint-4/model.safetensors")["layer.weight"]


def trainer_of_lightning(net, plan, folder):
    """Returns the weights in the last checkpoint."""
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        devices=2, strategy="ddp", max_epochs=1, precision="bf16-mixed", gradient_clip_val=1,
        default_root_dir=folder, logger=False,
    )  # fmt: skip
    KEPT.append(trainer)
    if plan:
        gradwire.integrations.apply_plan(trainer, plan)
    module = Module()
    module.net = net
    trainer.fit(module, torch.utils.data.DataLoader(SAMPLES))
    trainer.save_checkpoint(f"{folder}/afterwards.ckpt")
    assert torch.load(f"{folder}/afterwards.ckpt")["optimizer_states"][0]["state"][0]["step"] == 4
    return torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]["net.layer.weight"]


def assert_same_on_all_ranks(net, label):
    weights = [None] * dist.get_world_size()
    dist.all_gather_object(weights, parameters_to_vector(net.parameters()).tolist())
    assert weights[0] == weights[1], label


def train_a_prepared_module(plan, compile_backend):
    """Checks that the ranks stay equal after Accelerate has prepared the module without DDP."""
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "twice", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=1, max_steps=2,
        learning_rate=0.01, save_strategy="no", torch_compile_backend=compile_backend,
        remove_unused_columns=False,
    )  # fmt: skip
    trainer = Trainer(net := Net(), arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES)
    gradwire.integrations.apply_plan(trainer, plan)
    trainer.evaluate()
    for run in range(2):
        trainer.train()
        assert_same_on_all_ranks(net, (plan.strategy, compile_backend, run))
    if plan.strategy == "ps":
        Trainer(net, arguments, train_dataset=SAMPLES).train()
        assert_same_on_all_ranks(net, ("no plan", compile_backend))


# A script's earlier trainers usually live on, in its variables.
KEPT = []

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net, train = Net(), globals()[f"trainer_of_{sys.argv[1]}"]
    # The four steps are fewer than a period of diloco.
    for stage, strategy in enumerate(["ps", "ps", "diloco", None]):
        before = parameters_to_vector(net.parameters()).detach()
        saved = train(net, strategy and gradwire.Plan(strategy=strategy), f"stage-{stage}")
        after = parameters_to_vector(net.parameters()).detach()
        assert (after - before).abs().min() > 0.005, strategy
        assert torch.equal(saved, net.layer.weight), strategy
        dist.barrier()
    if sys.argv[1] == "transformers":
        for strategy in ("allreduce", "ps"):
            for backend in (None, "eager"):
                train_a_prepared_module(gradwire.Plan(strategy=strategy), backend)
