"""Selects the backends of a fetch: the usual ones, TensorFlow's gRPC, and no transport at all."""

import warnings
from functools import partial

from gradwire.benchmarks.fetch import tensorflow
from gradwire.comm.backends.registry import BACKENDS
from gradwire.errors import UnavailableError
from gradwire.harness.backends import BackendChoice, BackendSelection
from gradwire.harness.cases import PoolFactory
from gradwire.harness.run import Run
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.pool import LocalPool
from gradwire.results.schema import LOCAL, TF_GRPC


def _choose_tensorflow(launch: LaunchConfig, main_pool: PoolFactory, named: bool) -> BackendChoice:
    """Returns the choice for TensorFlow's gRPC, whose servers get a private network if possible."""
    if reason := tensorflow.why_unavailable(launch.device):
        raise UnavailableError(reason)
    if launch.launcher == "local":
        start = partial(LocalPool, launch, open_network=named, exposed=tensorflow.EXPOSURE)
        return BackendChoice(
            TF_GRPC, PoolFactory(start, lambda pool: pool.call(tensorflow.load), not named)
        )
    if not named:
        raise UnavailableError(f"{tensorflow.EXPOSURE}; name it with --backend to accept that")
    warnings.warn(tensorflow.EXPOSURE, stacklevel=1)
    return BackendChoice(TF_GRPC, main_pool)


def select_fetch_backends(run: Run) -> BackendSelection:
    """Returns the backends that are named, or with no names all that can run."""
    own = {LOCAL: lambda *_: BackendChoice(LOCAL, run.main_pool), TF_GRPC: _choose_tensorflow}
    return run.backends((LOCAL, *BACKENDS, TF_GRPC), own)
