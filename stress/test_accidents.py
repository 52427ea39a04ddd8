"""Kills and pauses ranks at random moments, and checks for hangs, wrong sums and leftovers."""

import contextlib
import dataclasses
import itertools
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import GRADWIRE, decode_checkpoint, eventually, run_ranks, running
from test_checkpoint import encode
from test_cli import stop_a_run
from test_launchers import kill_a_command
from torch.distributed import TCPStore

from gradwire import Plan, RankError, Replica
from gradwire.comm.backends.engine import join_host
from gradwire.launch.external.rendezvous import serve_store
from gradwire.system.files import write_whole
from gradwire.training.trainer import Trainer

RANKS, PAUSE, WORK, TIMEOUT = 3, 0.15, 0.3, 3


def _set_up(group, _):
    for number in itertools.count():
        comm, _ = join_host(group.with_prefix(f"trial {number}"))
        comm.all_reduce(one := torch.ones(3))
        assert one.tolist() == [RANKS] * 3
        yield comm
        comm.barrier()
        comm.close()


def _reduce(group, _):
    comm, _ = join_host(group)
    tensors = [torch.empty(7), torch.empty(700_001), comm.allocate(700_001, torch.float32)]
    for number in itertools.count():
        comm.all_reduce(tensor := tensors[number % 3].fill_(number % 1000 + group.rank))
        assert tensor.min() == tensor.max() == RANKS * (number % 1000) + sum(range(RANKS))
        yield comm


def _train(group, file, saves=False):
    """Each weight falls by exactly the mean of the ranks' numbers in every step."""
    module = torch.nn.ParameterList(torch.zeros(count) for count in (5, 300_000, 70_000))
    optimizer = torch.optim.SGD(module.parameters(), 1)
    replica = Replica(module, optimizer, [group.rank], lambda m, x: sum(p.sum() for p in m) * x)
    plan = Plan(strategy=random.Random(file.name).choice(["ps", "allreduce", "simple"]))
    trainer = Trainer(replica, group, plan, 1, "simple")
    while True:
        trainer.step()
        assert all(each.min() == each.max() == -trainer.steps for each in module)
        if saves:
            trainer.optimizer.consolidate_state_dict()
        if saves and group.rank == 0:
            write_whole(file, encode({**trainer.shared_state(), "ranks": []}))
        yield trainer.optimizer._context.comm


PHASES = {
    "set-up": _set_up,
    "reduction": _reduce,
    "training": _train,
    "saving": lambda group, file: _train(group, file, saves=True),
}


def _rank(group, port, phase, victim, delay, kills, file):
    # As under torchrun. torch's FileStore spins for ever on what a killed rank has half written.
    group = dataclasses.replace(group, store=TCPStore("127.0.0.1", port)).with_prefix(file.name)
    # All have started, so that the kill or pause falls into the phase itself.
    join_host(dataclasses.replace(group.with_prefix("start"), timeout=60))[0].barrier()
    own, helper = os.getpid(), None
    if group.rank == victim:
        stop = f"kill -STOP {own}; sleep {PAUSE}; kill -CONT {own}"
        script = f"sleep {delay:.4f}; {f'kill -KILL {own}' if kills else stop}"
        helper = subprocess.Popen(["sh", "-c", script])
    try:
        for comm in PHASES[phase](group, file):
            over = torch.tensor([int(helper is None or helper.poll() is not None)])
            comm.all_reduce(over, "min")
            if over:
                return "done"
    except RankError as error:
        return str(error)


def _open_resources():
    own = psutil.Process()
    return own.num_fds(), len(own.children(recursive=True)), sorted(Path("/dev/shm").iterdir())


def _shared_memory():
    return psutil.virtual_memory().shared


@pytest.mark.parametrize("phase", PHASES)
def test_50_kills_and_pauses(phase, tmp_path):
    run_ranks(1, id)  # which starts the process that forks the ranks
    store = serve_store(socket.create_server(("127.0.0.1", 0)), 60)
    before, memory = _open_resources(), _shared_memory()
    for trial in range(50):
        rng, file = random.Random(f"{phase} {trial}"), tmp_path / f"{trial}.ckpt"
        victim, kills = 0 if phase == "saving" and trial % 4 else rng.randrange(RANKS), trial % 3
        start, fault = time.monotonic(), (victim, rng.random() * WORK, kills)
        outcomes = run_ranks(RANKS, _rank, store.port, phase, *fault, file, timeout=TIMEOUT)
        assert time.monotonic() - start < 10 * TIMEOUT
        if kills:
            assert outcomes.pop(victim) == -signal.SIGKILL
            assert all(f"rank {victim}" in each for each in outcomes), outcomes
        else:
            assert outcomes == ["done"] * RANKS
        if file.exists():
            state = decode_checkpoint(file.read_bytes(), file.name)
            assert all(w.min() == w.max() == -state["steps"] for w in state["module"].values())
    # A kill between naming a finished file and renaming it leaves that file, but never a part.
    for path in tmp_path.iterdir():
        assert decode_checkpoint(path.read_bytes(), path.name)["steps"] > 0
    assert _open_resources() == before
    assert _shared_memory() < memory + 8 * 2**20


@pytest.mark.parametrize("trial", range(10))
def test_any_process_of_a_command_is_killed(trial, tmp_path):
    rng = random.Random(trial)
    line = ["allreduce --sizes 4MiB --backend gradwire,gloo,mpi", "train --model mlp-small"][
        trial % 2
    ]
    command = [GRADWIRE, *line.split(), "--iters", "1000000", *["--emulate-hosts=2"] * (trial > 5)]
    folders = set(Path("/tmp").glob("gradwire-*"))
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            time.sleep(1 + 6 * rng.random())
            processes = [own := psutil.Process(run.pid), *own.children(recursive=True)]
            with contextlib.suppress(psutil.NoSuchProcess):
                rng.choice(processes).kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(6)
            # The run may have had no more need of that process.
            run.terminate()
            assert "Traceback" not in run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert run.returncode in (1, 130, -signal.SIGKILL)
    eventually(lambda: not any(map(running, processes)), 15)
    eventually(lambda: set(Path("/tmp").glob("gradwire-*")) <= folders, 15)


def test_a_killed_command_with_ray_on_emulated_hosts_leaves_nothing(tmp_path):
    kill_a_command("--emulate-hosts 2 --backend ray", tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_of_every_backend_leaves_nothing(number, tmp_path):
    stop_a_run(number, "--backend gradwire,tcp,gloo,mpi,grpc,ray", tmp_path)
