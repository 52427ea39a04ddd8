"""Tests how the backend starts, ends and fails. Surviving ranks run on, to report what they saw."""

import gc
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support import PRIVATE_NETWORK, ROOT, eventually, raised, run_ranks
from test_engine_faults import KILLED, _die, _limit_files
from torch.nn.parallel import DistributedDataParallel

import gradwire.backend  # noqa: F401
from gradwire.comm.host_discovery import HostDiscovery

ONE_HOST, TWO_HOSTS = [[0, 1, 2]], [[0, 2], [1]]


def _join(group, hosts=None):
    """Initialises the default group on our backend, as if the ranks were on `hosts`."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if hosts:
        HostDiscovery.hosts = lambda _: hosts
    options = {"store": group.store, "rank": group.rank, "world_size": group.size}
    dist.init_process_group("gradwire", timeout=timedelta(seconds=group.timeout), **options)


def _killed_mid_call(group, hosts, how, death_file):
    """Kills rank 1 during a loop of calls, and returns that error and the next call's."""
    _join(group, hosts)
    tensor = torch.zeros(2**20)
    model = DistributedDataParallel(torch.nn.Linear(500, 500))
    calls = {
        "blocking": lambda: dist.all_reduce(tensor),
        "asynchronous": lambda: dist.all_reduce(tensor, async_op=True).wait(),
        "all_to_all": lambda: dist.all_to_all_single(torch.zeros(3, 10**5), torch.zeros(3, 10**5)),
        "ddp": lambda: model(torch.ones(1, 500)).sum().backward(),
    }
    for _ in range(3):
        calls[how]()
    if group.rank == 1:
        threading.Timer(0.2, _die, [death_file]).start()

    def work():
        while True:
            calls[how]()

    outcome = raised(work), raised(dist.barrier)
    time.sleep(2)  # so that no rank learns of it from another's exit
    return outcome


@pytest.mark.parametrize(
    ("hosts", "how"),
    [
        (ONE_HOST, "blocking"),
        (ONE_HOST, "asynchronous"),
        (ONE_HOST, "ddp"),
        (TWO_HOSTS, "blocking"),
        ([[0, 1], [2]], "asynchronous"),
        ([[0], [1], [2]], "ddp"),
        (TWO_HOSTS, "all_to_all"),
    ],
)
def test_a_rank_killed_mid_call_is_named_within_2_s(hosts, how, tmp_path):
    first, dead, last = run_ranks(3, _killed_mid_call, hosts, how, tmp_path / "died")
    assert dead == KILLED
    for (_, text, when), (_, afterwards, _) in (first, last):
        assert "rank 1" in text
        assert when - float((tmp_path / "died").read_text()) < 2
        assert "failed earlier" in afterwards


def _killed_in_a_subgroup(group, death_file):
    _join(group)
    pair = dist.new_group([1, 2])
    if group.rank == 2:
        _die(death_file)
    return group.rank and raised(dist.barrier, pair)[:2]


def test_a_subgroup_names_a_rank_by_its_number_in_the_world(tmp_path):
    _, outcome, _ = run_ranks(3, _killed_in_a_subgroup, tmp_path / "died")
    assert outcome == ("RankError", "barrier: rank 2 died")


def _one_rank_late(group, hosts, seconds, asynchronous):
    """Delays rank 1, and returns the error, or the sum and whether the wait used little CPU."""
    _join(group, hosts)
    dist.barrier()
    time.sleep(seconds * (group.rank == 1))
    tensor, before = torch.ones(100_000), time.process_time()
    try:
        work = dist.all_reduce(tensor, async_op=asynchronous)
        assert work is None or work.wait()
    except RuntimeError as error:
        return type(error).__name__, str(error)
    return tensor.unique().tolist(), time.process_time() - before < 0.2 * seconds


@pytest.mark.parametrize(
    ("hosts", "asynchronous"), [(ONE_HOST, False), (ONE_HOST, True), (TWO_HOSTS, True)]
)
def test_a_late_rank_is_awaited_without_spinning_or_named_at_the_timeout(hosts, asynchronous):
    assert run_ranks(3, _one_rank_late, hosts, 1.5, asynchronous) == [([3.0], True)] * 3
    first, _, last = run_ranks(3, _one_rank_late, hosts, 4, asynchronous, timeout=2.5)
    for kind, text in (first, last):
        assert (kind, "rank 1" in text, "all_reduce" in text) == ("WaitTimeoutError", True, True)


def _receive_from_rank_1(group, hosts, fault, death_file):
    """Returns how rank 0's receive fails, and whether it slept while it waited."""
    _join(group, hosts)
    dist.barrier()
    if group.rank:
        if fault == "dies":
            _die(death_file)
        elif fault == "sends too much":
            dist.send(torch.ones(3), 0, tag=5)
        return time.sleep(2)
    work = dist.irecv(torch.ones(2), None if fault == "nobody sends" else 1, tag=5)
    before = time.process_time()
    kind, text, _ = raised(work.wait, timedelta(seconds=1))
    return kind, text, time.process_time() - before < 0.3, raised(dist.barrier)[1] == text


@pytest.mark.parametrize("hosts", [[[0, 1]], [[0], [1]]])
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("dies", "RankError", "recv: rank 1"),
        ("is late", "WaitTimeoutError", "recv waited 1 s for rank 1"),
        ("sends too much", "MismatchError", "rank 1 sent 12 x uint8"),
    ],
)
def test_a_receive_that_fails_says_why_and_ends_the_group(hosts, fault, kind, words, tmp_path):
    outcome = run_ranks(2, _receive_from_rank_1, hosts, fault, tmp_path / "died")[0]
    assert (outcome[0], words in outcome[1], *outcome[2:]) == (kind, True, True, True)


def _poll_a_receive_that_is_too_short(group, hosts):
    _join(group, hosts)
    if group.rank:
        dist.send(torch.ones(8), 0)
        return time.sleep(1)
    work = dist.irecv(torch.zeros(4), 1)
    eventually(work.is_completed, 10)
    return work.is_success(), type(work.exception()).__name__


@pytest.mark.parametrize("hosts", [[[0, 1]], [[0], [1]]])
def test_polling_shows_that_a_receive_has_failed(hosts):
    assert run_ranks(2, _poll_a_receive_that_is_too_short, hosts)[0] == (False, "MismatchError")


def _send_and_leave(group):
    _join(group, [[0], [1]])
    if group.rank:
        dist.send(torch.ones(1), 0, tag=9)  # it is never received
        time.sleep(1)
        dist.recv(got := torch.zeros(200_000), 0)
        return got.unique().tolist()
    time.sleep(0.2)
    dist.send(torch.ones(200_000), 1)
    return dist.destroy_process_group()


def test_a_message_arrives_after_its_sender_has_left_with_unread_input():
    assert run_ranks(2, _send_and_leave)[1] == [1]


def _reduce_uint16(group):
    _join(group, TWO_HOSTS)
    dist.all_reduce(tensor := torch.ones(3, dtype=torch.uint16))
    refusal = raised(dist.reduce, tensor.clone(), 0)[1]
    dist.barrier()
    return tensor.tolist(), "Invalid scalar type" in refusal


def test_a_dtype_that_torch_cannot_add_is_left_to_gloo_between_hosts():
    assert run_ranks(3, _reduce_uint16) == [([3] * 3, True)] * 3


def test_a_receive_from_any_rank_has_a_deadline():
    kind, text, *rest = run_ranks(3, _receive_from_rank_1, TWO_HOSTS, "nobody sends", None)[0]
    assert (kind, rest) == ("WaitTimeoutError", [True, True])
    assert "recv waited 1 s for a message from any rank" in text


def _barrier_with_short_timeout(group):
    _join(group)
    if group.rank:
        return time.sleep(1.5)
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=0.3)
    return raised(lambda: dist.group.WORLD.barrier(options).wait())[1]


def test_a_call_may_have_a_timeout_of_its_own():
    assert "barrier waited 0.3 s for rank 1" in run_ranks(2, _barrier_with_short_timeout)[0]


def _timeout_then_close(group):
    _join(group)
    groups = [dist.new_group(timeout=timedelta(seconds=2)) for _ in range(2)]
    tensors = [torch.full((1 + 997 * index,), float(index)) for index in range(200)]
    time.sleep(0.4 * group.rank)
    works = [dist.all_reduce(t, group=groups[i % 2], async_op=True) for i, t in enumerate(tensors)]
    right = all(work.wait() and (tensors[i] == 2 * i).all() for i, work in enumerate(works))
    alone = [dist.all_reduce(t, group=groups[group.rank], async_op=True) for t in tensors[:20]]
    del tensors, works
    first = raised(alone[0].wait)[0]
    dist.destroy_process_group()
    return right, first, all(work.is_completed() and not work.is_success() for work in alone)


def test_many_calls_in_flight_on_two_groups_then_a_timeout_then_closing():
    outcomes = run_ranks(2, _timeout_then_close)
    assert [(right, failed) for right, _, failed in outcomes] == [(True, True)] * 2
    assert "WaitTimeoutError" in [kind for _, kind, _ in outcomes]


def _recreate_groups(group):
    """Makes and destroys groups, and returns the resources held after each, and the threads."""
    process, held = psutil.Process(), []
    for attempt in range(6):
        time.sleep(0.3 * (group.rank == attempt % 2))  # so that each meets the other's old keys
        _join(group)
        time.sleep(0.3 * (attempt == 1) * group.rank)
        tensor = torch.full((3,), float(attempt))
        dist.all_reduce(tensor, group=dist.new_group(), async_op=True)
        dist.destroy_process_group()
        assert tensor[0] == 2 * attempt
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("memfd:gradwire")
        held.append((process.num_fds(), maps))
    return held, [thread.name for thread in threading.enumerate()]


def test_groups_can_be_made_again_on_the_same_store_and_leave_nothing():
    for held, threads in run_ranks(2, _recreate_groups):
        assert set(held) == {(held[0][0], 0)}
        assert threads == ["MainThread"]


def _one_missing(group):
    return raised(_join, group)[:2] if group.rank != 1 else None


def test_a_rank_that_never_arrives_is_named():
    first, _, last = run_ranks(3, _one_missing, timeout=1.5)
    for kind, text in (first, last):
        assert (kind, "waited 1.5 s for rank 1;" in text) == ("WaitTimeoutError", True)


def _no_engine(group, how):
    """Keeps rank 2 from using the engine, and returns a sum and the warnings."""
    if group.rank == 2 and how == "memory":
        _limit_files(100_000)
    elif group.rank == 2:
        sys.modules["gradwire._core"] = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _join(group)
        pair = dist.new_group([1, 2])
    dist.all_reduce(tensor := torch.ones(3))
    if group.rank:
        dist.all_reduce(tensor, group=pair)
    dist.monitored_barrier()
    return tensor[0].item(), [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("how", "why"), [("memory", "cannot reserve"), ("core", "does not load")])
def test_all_ranks_fall_back_to_gloo_together_with_one_warning(how, why):
    (first, (warning,)), *rest = run_ranks(3, _no_engine, how)
    assert (first, rest) == (3, [(6, [])] * 2)
    assert all(words in warning for words in ("falls back to Gloo", "rank 2", why))


def _same_bits(group, hosts):
    _join(group, hosts)
    torch.manual_seed(group.rank)
    noise, share = torch.randn(300_003), torch.empty(100_001)
    dist.reduce_scatter(share, [*noise.chunk(3)])
    dist.all_reduce(noise)
    return noise.numpy().tobytes(), share.numpy().tobytes()


@pytest.mark.parametrize("hosts", [ONE_HOST, TWO_HOSTS])
def test_the_same_bits_on_every_rank_and_in_every_run(hosts):
    first, second = (run_ranks(3, _same_bits, hosts) for _ in range(2))
    assert first == second
    assert len({whole for whole, _ in first}) == 1


def _torchrun(*arguments, before="true"):
    """Starts torchrun with two ranks in a private network, after the shell command `before`."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    shell = ["unshare", "-m", "sh", "-c", f'{before} && exec "$@"', "-"]
    command = [*PRIVATE_NETWORK, *shell, *torchrun, "--nproc-per-node", "2", *map(str, arguments)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_the_example_has_the_same_losses_as_on_gloo_while_both_run_at_once(tmp_path, request):
    script = (ROOT / "examples/ddp.py").read_text()
    assert script.count('"gradwire"') == 1
    (tmp_path / "stock.py").write_text(script.replace('"gradwire"', '"gloo"'))
    on_gloo = _torchrun(tmp_path / "stock.py")
    request.getfixturevalue("cold")  # so that ours also has to exit cleanly
    runs = [_torchrun(ROOT / "examples/ddp.py"), on_gloo]
    try:
        (ours, errors), (theirs, _) = (run.communicate(timeout=200) for run in runs)
    finally:
        for run in runs:
            run.terminate()
    assert [run.returncode for run in runs] == [0, 0], errors
    losses = [[line for line in text.splitlines() if "loss" in line] for text in (ours, theirs)]
    assert losses[0] == losses[1]
    assert float(losses[0][-1].split()[-1]) < float(losses[0][0].split()[-1]) / 2


LARGE = """
import torch, torch.distributed as dist
if torch.__version__ < "2.14":
    import gradwire.backend
dist.init_process_group("gradwire")
dist.all_reduce(tensor := torch.ones(125_000_000))
assert type(dist.group.WORLD).__name__ == "GradwireGroup" and tensor.min() == tensor.max() == 2
if dist.get_rank():  # and a program may end with a call that nobody joins
    dist.all_reduce(tensor, async_op=True)
"""


def test_500_mb_is_reduced_with_a_dev_shm_of_64_mb(tmp_path, cold):
    (tmp_path / "large.py").write_text(LARGE)
    run = _torchrun(tmp_path / "large.py", before="mount -t tmpfs -o size=64m none /dev/shm")
    _, errors = run.communicate(timeout=200)
    assert (run.returncode, "Warning" in errors) == (0, False), errors


ACCELERATE = """
import accelerate, torch, torch.distributed as dist, gradwire.backend
dist.init_process_group("gradwire")
accelerator = accelerate.Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(1, 1))
accelerator.backward(model(torch.full((1, 1), 2.0 * dist.get_rank())).sum())
assert accelerator.gather(model.module.weight.grad).flatten().tolist() == [1, 1]
assert type(model.process_group).__name__ == "GradwireGroup"
"""


def test_accelerate(tmp_path):
    (tmp_path / "train.py").write_text(ACCELERATE)
    run = _torchrun(tmp_path / "train.py")
    _, errors = run.communicate(timeout=200)
    assert run.returncode == 0, errors


RAY_TRAIN = """
import sys, ray
from gradwire.launch.ray.session import disable_api_server
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

def register():
    import gradwire.backend

def train():
    import torch
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
    model(torch.full((1, 1), 2.0 * torch.distributed.get_rank())).sum().backward()
    assert type(model.process_group).__name__ == "GradwireGroup"
    assert model.module.weight.grad.item() == 1

disable_api_server()
ray.init(num_cpus=3, include_dashboard=False, runtime_env={"worker_process_setup_hook": register})
TorchTrainer(
    train,
    torch_config=TorchConfig(backend="gradwire"),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=sys.argv[1]),
).fit()
"""


def test_ray_train(tmp_path):
    (tmp_path / "train.py").write_text(RAY_TRAIN)
    ray = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        run = subprocess.run(
            [*PRIVATE_NETWORK, sys.executable, tmp_path / "train.py", tmp_path],
            env=os.environ
            | ray
            | {"GLOO_SOCKET_IFNAME": "lo", "RAY_TMPDIR": folder, "HOME": folder},
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert run.returncode == 0, run.stderr
