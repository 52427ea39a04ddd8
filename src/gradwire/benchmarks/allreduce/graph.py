"""Describes the buckets of an all-reduce, with their tensors and algorithms, for `--graph-file`."""

from typing import Any

from gradwire.comm.algorithms.spec import AlgorithmSpec
from gradwire.harness.workload import Workload
from gradwire.units import DTYPE_BYTES


def describe_graph(workload: Workload, specs: list[AlgorithmSpec], ranks: int) -> dict[str, Any]:
    """Returns the content of the graph file."""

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
