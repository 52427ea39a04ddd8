"""An ordinary DDP training script, whose flags make the changes that `predict --from` replays."""

import argparse
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from gradwire.models.replicas import make_replica


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("batch", type=int)
    parser.add_argument("--bucket-mb", type=int)
    parser.add_argument("--float16", action="store_true")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--delay", type=float, default=0, help="seconds that rank 1 is late")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    replica = make_replica(options.model, dist.get_rank(), 0, options.batch, torch.device("cpu"))
    model = torch.nn.parallel.DistributedDataParallel(
        replica.module, bucket_cap_mb=options.bucket_mb
    )
    if options.float16:
        model.register_comm_hook(None, fp16_compress_hook)
    batch = next(iter(replica.batches))
    for _ in range(1000):
        replica.optimizer.zero_grad()
        time.sleep(options.delay * dist.get_rank())
        for left in reversed(range(options.accumulate)):
            with model.no_sync() if left else nullcontext():
                replica.loss(model, batch).backward()
        replica.optimizer.step()


if __name__ == "__main__":
    main()
