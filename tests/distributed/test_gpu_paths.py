"""Checks the order, count and bytes of a GPU's collectives, and its values, without a GPU.

Tensors on the meta device take the same path as CUDA's. Reading one raises, so a step that passes
there never makes the host wait for the device.
"""

import contextlib
import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpu_cases import run_checked_loops
from test_backend import _join
from torch import nn

from gradwire import DistributedOptimizer, Plan, Replica, UsageError
from gradwire.backend.operands import tensors_in
from gradwire.comm.backends import nccl
from gradwire.comm.backends.c10d import TorchComm
from gradwire.models.builtin import MODULES
from gradwire.system import network
from gradwire.training import comm_context
from gradwire.training.buckets import assign_buckets
from gradwire.training.replica import check_device


class Recording:
    """Stands in for ProcessGroupNCCL. It lists each call's name, type and bytes, and each wait."""

    def __init__(self, events):
        self.events = events

    def __getattr__(self, name):
        def call(*args):
            tensors = sorted(tensors_in(args), key=torch.Tensor.numel)[-1:]
            self.events.append([name, *(e for t in tensors for e in (str(t.dtype), t.nbytes))])
            return SimpleNamespace(wait=lambda *_: self.events.append(["wait"]))

        return call


def _recording_nccl(group, events):
    comm = nccl.Nccl.__new__(nccl.Nccl)
    TorchComm.__init__(comm, group, lambda: Recording(events))
    return comm


def _seven_billion():
    """Has the shapes of a language model of 7 billion parameters."""
    shapes = [(4096, 4096)] * 4 + [(11008, 4096)] * 3 + [(4096,)] * 2
    return nn.ParameterList(map(torch.empty, [(32000, 4096), *shapes * 32, (32000, 4096)]))


def _wrap_on_meta(events, model, dtype, plan):
    with torch.device("meta"):
        module = (_seven_billion if model == "7b" else MODULES[model])().to(getattr(torch, dtype))
    with mock.patch.object(comm_context, "connect", lambda _, g: _recording_nccl(g, events)):
        optimizer = torch.optim.AdamW(module.parameters())
        return module, DistributedOptimizer(optimizer, module, plan=plan)


@contextlib.contextmanager
def _without_addresses():
    """Meta tensors have no addresses, and their storage cannot be sliced."""
    with (
        mock.patch.object(torch.UntypedStorage, "__getitem__", lambda whole, _: whole),
        mock.patch("gradwire.training.strategies.ps._overlap_problem", return_value=None),
    ):
        yield


@_without_addresses()
def events_of_a_step(rank, model, dtype, fields):
    """Returns the second step's events, with the first layer's gradient, and the tensors' sizes."""
    _join(rank)
    events = []
    module, optimizer = _wrap_on_meta(events, model, dtype, Plan(backend="nccl", **fields))
    parameters = [*module.parameters()]
    parameters[0].register_hook(lambda _: events.append(["last gradient"]))

    def step():
        optimizer.zero_grad()
        sum(each.sum() for each in parameters).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()

    # The first step, and then every hundredth, reads checksums.
    with mock.patch("gradwire.training.checks.checksums._crc", return_value=0):
        step()
    events.clear()
    step()
    return [*events], [each.nbytes for each in parameters]


def _reductions(events):
    return [each for each in events if "reduce" in each[0] and each[2] > 8]


@pytest.mark.parametrize("strategy", ["allreduce", "ps"])
@pytest.mark.parametrize(
    ("dtype", "wire"), [("float32", None), ("bfloat16", None), ("float32", "float16")]
)
def test_gradients_overlap_and_keep_their_width(pools, strategy, dtype, wire):
    fields = {"strategy": strategy, "wire_dtype": wire, "bucket_bytes": 2**23}
    events, sizes = pools(2).call(events_of_a_step, "resnet50", dtype, fields)[0]
    during_backward = events[: events.index(["last gradient"])]
    assert len(_reductions(during_backward)) == len(_reductions(events)) - 1 >= 3
    assert ["wait"] not in during_backward
    assert {each[1] for each in _reductions(events)} == {f"torch.{wire or dtype}"}
    expected = sum(sizes) / (2 if wire else 1)
    assert sum(each[2] for each in _reductions(events)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("model", "dtype"), [("resnet50", "float32"), ("7b", "bfloat16")])
def test_ps_makes_about_as_many_collectives_as_ddp(pools, model, dtype):
    events, sizes = pools(2).call(events_of_a_step, model, dtype, {"strategy": "ps"})[0]
    ours = [each for each in events if each[0] in ("_reduce_scatter_base", "_allgather_base")]
    assert len(ours) == pytest.approx(len(assign_buckets(sizes, None)), abs=1)


@pytest.mark.parametrize(
    "fields", [{"wire_dtype": "int8"}, {"strategy": "diloco", "sync_every": 2}]
)
def test_lossy_options_do_not_stall_the_host(pools, fields):
    events, _ = pools(2).call(events_of_a_step, "mlp", "float32", fields)[0]
    assert ["wait"] in events[events.index(["last gradient"]) :]


@_without_addresses()
def shutdowns(rank):
    _join(rank)
    dropped, closed = [], []
    _wrap_on_meta(dropped, "mlp-small", "float32", Plan(backend="nccl"))
    gc.collect()
    _, optimizer = _wrap_on_meta(closed, "mlp-small", "float32", Plan(backend="nccl"))
    optimizer.close()
    optimizer.close()
    with pytest.raises(UsageError, match="closed"):
        optimizer.step()
    return [events.count(["shutdown"]) for events in (dropped, closed)]


def test_only_close_shuts_nccl_down(pools):
    assert pools(2).call(shutdowns) == [[0, 1]] * 2


def loops_on_the_gpu_path(rank, strategy):
    """Trains real CPU tensors over Gloo, with the waits and the shards of a GPU."""
    with mock.patch.object(comm_context.CommContext, "on_gpu", True):
        return run_checked_loops(rank, strategy, [1, 2, 4, 5, 7, 8, 10, 11], "gloo")


@pytest.mark.parametrize("strategy", ["allreduce", "simple", "ps"])
def test_the_gpu_path_gives_the_weights_of_one_process(pools, strategy):
    assert pools(3).call(loops_on_the_gpu_path, strategy) == [["trained"] * 8] * 3


def gather_as_sync_batch_norm_does(rank):
    own, size = _join(rank)
    whole = torch.empty(1, 3 * size)
    with mock.patch("gradwire.backend.router.engine_call", return_value=None):  # as for CUDA
        dist.all_gather_into_tensor(whole, torch.full((3,), float(own)))
    return whole.tolist()


def test_the_inner_gloo_gathers_into_a_row(pools):
    assert pools(2).call(gather_as_sync_batch_norm_does) == [[[0, 0, 0, 1, 1, 1]]] * 2


def test_nccl_is_bound_to_its_gpu_and_gives_the_version_that_is_loaded(monkeypatch):
    library = mock.Mock(**{"get_runtime_nccl_version.return_value": (2, 30, 1)})
    monkeypatch.setattr(dist, "ProcessGroupNCCL", library, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    device = torch.device("cuda", 3)
    comm = nccl.Nccl(mock.Mock(rank=0, size=2, timeout=5, device=device))
    library.return_value.eager_connect_single_device.assert_called_once_with(device)
    assert comm.path(torch.float32) == "NCCL 2.30.1"
    comm.close()


def test_a_module_left_on_the_cpu_is_refused():
    module = nn.Linear(1, 1)
    replica = Replica(module, torch.optim.SGD(module.parameters()), [0], print)
    with pytest.raises(UsageError, match=r"is on the CPU, although this rank has cuda:1"):
        check_device(replica, torch.device("cuda", 1))


@pytest.mark.parametrize(
    ("named", "address"),
    [("ib,lo", "127.0.0.1"), ("=lo", "127.0.0.1"), ("^ib,lo", None), ("", None)],
)
def test_flags_travel_on_the_interface_that_is_named_for_nccl(named, address, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", named)
    monkeypatch.setattr(network, "addresses", lambda: {"10.0.0.1": "eth0", "127.0.0.1": "lo"})
    assert network.address_for_nccl() == address
