"""What an all-reduce benchmark will run: its buckets, their tensors and their algorithms."""

from typing import Any

from gradwire.comm.algorithms.spec import Spec
from gradwire.harness.workload import Workload
from gradwire.units import DTYPE_BYTES


def describe_graph(workload: Workload, specs: list[Spec], ranks: int) -> dict[str, Any]:
    def bucket(index: int, count: int) -> dict[str, Any]:
        pieces = workload.buckets[index] if workload.buckets else []
        return {
            "elements": count,
            "bytes": count * DTYPE_BYTES[workload.dtype],
            "algorithms": [str(spec.pick(count)) for spec in specs],
            "tensors": [
                {"name": name, "shape": shape, "start": piece.start, "stop": piece.stop}
                for piece in pieces
                for name, shape in [workload.tensors[piece.tensor]]
            ],
        }

    return {
        "ranks": ranks,
        "dtype": workload.dtype,
        **workload.settings.to_dict(),
        "specs": [str(spec) for spec in specs],
        "operations": [
            {"buckets": [bucket(*each) for each in enumerate(operation)]}
            for operation in workload.operations
        ],
    }
