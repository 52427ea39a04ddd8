"""Measures what `gradwire watch` costs a DDP job on one GPU. It needs a GPU, so run it by hand:

    python benchmarks/watching_gpu.py

The job trains a transformer first with a batch that keeps the GPU busy, and then with one so small
that the GPU waits for the host. It times its steps with CUDA events.
"""

import json
import os
import subprocess
import sys
from itertools import pairwise
from statistics import median

BATCHES, STEPS, WARM_UP, ROUNDS = (32, 8), 200, 3, 3
JOB = [sys.executable, __file__, "job"]
WATCHED = [sys.executable, "-m", "gradwire", "watch", "--", *JOB]
WAYS = {
    "Not watched": (JOB, {}),
    "Watched": (WATCHED, {}),
    "Watched, never profiled": (WATCHED, {"GRADWIRE_WATCH_PROFILE": "never"}),
}


def train() -> None:
    """Prints the milliseconds of each step, for each batch size."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    layers = (torch.nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True) for _ in range(4))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), []
    for batch in BATCHES:
        inputs = torch.randn(batch, 512, 1024, device="cuda")
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(STEPS)]
        for end in ends:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(inputs).float().square().mean()
            loss.backward()
            optimizer.step()
            end.record()
        torch.cuda.synchronize()
        times.append([a.elapsed_time(b) for a, b in pairwise(ends[WARM_UP - 1 :])])
    print(json.dumps(times))
    dist.destroy_process_group()


def measure() -> None:
    runs: dict[str, list[list[list[float]]]] = {way: [] for way in WAYS}
    for _ in range(ROUNDS):
        for way, (command, variables) in WAYS.items():
            environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo"} | variables
            printed = subprocess.check_output(command, env=environment, timeout=300)
            runs[way].append(json.loads(printed.splitlines()[-1]))
            print(f"{way}: {[*map(median, runs[way][-1])]}", file=sys.stderr, flush=True)
    print("| | Batch 32 | Batch 8 | Lost in longer steps at batch 32 |\n|---|---|---|---|")
    for way, own in runs.items():
        steps = ([median(run[index]) for run in own] for index in range(len(BATCHES)))
        cells = [f"{median(each):.1f} ms ({min(each):.1f} to {max(each):.1f})" for each in steps]
        lost = median(sum(busy) - len(busy) * median(busy) for busy, _ in own) / 1000
        print(f"| {way} | {' | '.join(cells)} | {lost:.2f} s |")


if __name__ == "__main__":
    train() if sys.argv[1:] == ["job"] else measure()
