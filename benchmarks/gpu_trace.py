"""Makes up the profiler traces of a DDP job on GPUs, in the shape in which torch writes them.

The job's true times are known, so the tests check the reader against it. The benchmark of the
reader uses it for traces of any size. All times here are microseconds.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

Event = dict[str, Any]
_NODE = "autograd::engine::evaluate_function: "
_MAIN, _AUTOGRAD, _COMPUTE_STREAM, _NCCL_STREAM = 100, 101, 7, 20
_KERNEL = {"queued": 0, "device": 0, "context": 1, "grid": [128, 1, 1], "block": [256, 1, 1]}


@dataclass
class MadeUpJob:
    """Describes the job. A layer's backward kernel takes twice as long as its forward one."""

    ranks: int = 2
    steps: int = 4
    layers: int = 8
    forward: float = 2000
    buckets: int = 2
    bucket_elements: int = 5_000_000
    transfer: float = 5000
    optimizer: float = 1000
    data: float = 500
    # By how many times some ranks' kernels are slower.
    slower: dict[int, float] = field(default_factory=dict)
    # Whether the host waits for the GPU in each step, as for loss.item(), or runs ahead of it.
    synchronises: bool = True
    # What the host takes to launch a kernel.
    launch: float = 20
    # Whether a short kernel on another stream follows each all-reduce, as with DDP's 16-bit hooks.
    has_hook: bool = False

    def _bucket_ends(self) -> list[float]:
        """Returns when each all-reduce ends, from the start of the step's forward pass."""
        forward, ends = self.forward * max(self.slower.values(), default=1), [0.0]
        for bucket in range(1, self.buckets + 1):
            ready = forward * self.layers * (1 + 2 * bucket / self.buckets)
            ends.append(max(ready, ends[-1]) + self.transfer)
        return ends[1:]

    def events(self, rank: int) -> Iterator[Event]:
        """Yields one rank's events. Its clock is far from those of the other ranks."""
        numbers, origin = count(1), 1.7e12 + 1e9 * rank
        host, device = origin, origin + self.data + self.launch
        forward = self.forward * self.slower.get(rank, 1)

        def span(cat: str, name: str, tid: int, start: float, end: float, **args: Any) -> Event:
            pid = 0 if tid < _MAIN else 1234
            times = {"ts": round(start, 3), "dur": round(end - start, 3)}
            args = {"External id": next(numbers), **args}
            return {
                "ph": "X",
                "cat": cat,
                "name": name,
                "pid": pid,
                "tid": tid,
                **times,
                "args": args,
            }

        def kernel(
            name: str, tid: int, stream: int, start: float, end: float, **args: Any
        ) -> Iterator[Event]:
            nonlocal host
            number = next(numbers)
            yield span(
                "cuda_runtime", "cudaLaunchKernel", tid, host + 4, host + 9, correlation=number
            )
            yield {
                "ph": "s",
                "id": number,
                "pid": 1234,
                "tid": tid,
                "ts": host,
                "cat": "ac2g",
                "name": "ac2g",
            }
            yield span(
                "kernel",
                name,
                stream,
                start,
                end,
                stream=stream,
                correlation=number,
                **_KERNEL,
                **args,
            )
            host += self.launch

        def operator(name: str, tid: int, length: float) -> Iterator[Event]:
            nonlocal device
            shapes = {"Input Dims": [[512, 1024], [1024, 1024]], "Input type": ["float", "float"]}
            yield span("cpu_op", name, tid, host + 2, host + 12, **shapes)
            start = max(device, host + 10)
            device = start + length
            yield from kernel("ampere_sgemm_128x64_nn", tid, _COMPUTE_STREAM, start, device)

        def all_reduce(start: float, end: float) -> Iterator[Event]:
            sizes = {
                "In msg nelems": self.bucket_elements,
                "dtype": "Float",
                "Group size": self.ranks,
            }
            details = {"Collective name": "allreduce", "Process Group Name": "0", **sizes}
            shapes = {"Input Dims": [[self.bucket_elements]], "Input type": ["float"]}
            yield span(
                "cpu_op", f"{_NODE}torch::autograd::AccumulateGrad", _AUTOGRAD, host, host + 15
            )
            yield span("cpu_op", "c10d::allreduce_", _AUTOGRAD, host + 1, host + 14)
            yield span("cpu_op", "record_param_comms", _AUTOGRAD, host + 2, host + 13, **details)
            yield span(
                "user_annotation", "nccl:all_reduce", _AUTOGRAD, host + 3, host + 12, **shapes
            )
            name = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
            yield from kernel(name, _AUTOGRAD, _NCCL_STREAM, start, end, **details)
            if self.has_hook:
                yield from kernel("copy_kernel", _AUTOGRAD, _NCCL_STREAM + 1, end - 1, end)

        for step in range(self.steps):
            began = host
            loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
            yield span("user_annotation", loader, _MAIN, host, host := host + self.data)
            device = max(device, host + 10)
            ends, link_free = [device + each for each in self._bucket_ends()], 0.0
            for _ in range(self.layers):
                yield from operator("aten::mm", _MAIN, forward)
            for layer in range(1, self.layers + 1):
                yield span("cpu_op", f"{_NODE}MmBackward0", _AUTOGRAD, host, host + 15)
                yield from operator("aten::mm", _AUTOGRAD, 2 * forward)
                if layer % (self.layers // self.buckets) == 0:
                    start = max(device, link_free)
                    link_free = max(ends.pop(0), start + self.transfer)
                    yield from all_reduce(start, link_free)
            device = link_free
            yield span("user_annotation", "Optimizer.step#SGD.step", _MAIN, host, host + 15)
            yield from operator("aten::_foreach_add_", _MAIN, self.optimizer)
            host = device if self.synchronises else host
            yield span("user_annotation", f"ProfilerStep#{10 + step}", _MAIN, began, host)

    def header(self, rank: int) -> dict[str, Any]:
        info = {"backend": "nccl", "rank": rank, "world_size": self.ranks}
        return {"schemaVersion": 1, "deviceProperties": [], "distributedInfo": info}

    def trace(self, rank: int) -> dict[str, Any]:
        return {**self.header(rank), "traceEvents": [*self.events(rank)]}

    def write(self, folder: Path) -> Path:
        """Writes each rank's trace into the folder, an event at a time, and returns the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(self.ranks):
            with (folder / f"rank{rank}.pt.trace.json").open("w") as file:
                file.write(json.dumps(self.header(rank), indent=2)[:-2] + ',\n  "traceEvents": [')
                for number, event in enumerate(self.events(rank)):
                    file.write(f"{',' * bool(number)}\n  {json.dumps(event)}")
                file.write("\n  ]\n}")
        return folder
