"""Runs a loop of all-reduces in which rank 1 goes wrong in its sixth step, in the way named."""

import atexit
import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

fault, rank = sys.argv[1], int(os.environ["RANK"])
# torch aborts if Python exits while Gloo's thread still needs the GIL to free a tensor.
atexit.register(time.sleep, 0.2)
if (fault, rank) == ("never-joins", 1):
    time.sleep(600)  # never joins
dist.init_process_group("gloo", timeout=timedelta(seconds=5 if fault == "timeout" else 200))
dist.barrier()
for step in range(20):
    tensor = torch.ones(10)
    if (fault, rank, step) == ("native", 0, 4):
        time.sleep(1)  # so that rank 1 last reports from inside a collective
    if (rank, step) == (1, 5):
        if fault == "native":
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
        elif fault == "stopped":
            time.sleep(0.6) or os.kill(os.getpid(), signal.SIGSTOP)  # stops
        elif fault == "timeout":
            time.sleep(600)  # sleeps
        elif fault == "pause":
            time.sleep(5)
        elif fault == "size":
            tensor = torch.ones(1000)
        elif fault == "finishes":
            break
        elif fault == "raises":
            raise ValueError("a bad batch")
        elif fault == "exits":
            exit(3)
    dist.all_reduce(tensor)  # reduces
dist.destroy_process_group()
