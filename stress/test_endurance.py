"""Long training, a full disk, two jobs at once, and a cut link."""

import subprocess
import time

import psutil
import pytest
import torch
from support import GRADWIRE

from gradwire import Plan, RankError, Replica, load_result
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.emulation import INTERFACE, find_tool
from gradwire.launch.local.pool import LocalPool
from gradwire.training.trainer import Trainer


def _trainer(rank, strategy):
    layers = torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 1)
    module = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    replica = Replica(module, optimizer, [torch.randn(4, 64)], lambda m, x: m(x).square().mean())
    return Trainer(replica, rank.group.with_prefix(strategy), Plan(strategy=strategy), 1, "simple")


def long_training(rank, strategy):
    trainer, own, marks = _trainer(rank, strategy), psutil.Process(), []
    for step in range(1, 10_501):
        trainer.step()
        if step % 500 == 0:
            marks.append((own.memory_info().rss, own.num_fds(), own.num_threads()))
            rank.heartbeat()
    return [last - first for first, last in zip(marks[0], marks[-1], strict=True)]


@pytest.mark.parametrize(("strategy", "hosts"), [("ps", ()), ("allreduce", ()), ("ps", (1, 1))])
def test_10_000_steps_with_flat_memory(strategy, hosts):
    with LocalPool(LaunchConfig(ranks=2, timeout=60, emulated=hosts)) as pool:
        for grown, descriptors, threads in pool.call(long_training, strategy):
            assert (grown < 2**20, descriptors, threads) == (True, 0, 0), grown


def cut_link(rank, strategy):
    trainer = _trainer(rank, strategy)
    for step in range(10**6):
        if step == 20 and rank.group.rank == 2:
            # Inside the emulated host's own namespace.
            subprocess.run([find_tool("ip"), "link", "set", INTERFACE, "down"], check=True)
        trainer.step()


@pytest.mark.parametrize("strategy", ["ps", "allreduce"])
def test_a_link_cut_between_hosts_ends_the_run_at_the_timeout(strategy):
    with LocalPool(LaunchConfig(ranks=3, timeout=8, emulated=(2, 1))) as pool:
        start = time.monotonic()
        with pytest.raises(RankError, match=r"rank \d"):
            pool.call(cut_link, strategy)
        assert time.monotonic() - start < 25


def test_two_jobs_at_once(tmp_path):
    lines = [
        "allreduce --sizes 1KiB,4MiB --backend gradwire,gloo,mpi,tcp",
        "train --model mlp-small --strategy ps,ddp --emulate-hosts 2",
    ]
    commands = [[GRADWIRE, *line.split(), "--iters", "20"] for line in lines for _ in range(2)]
    runs = [
        subprocess.Popen([*each, "--out", tmp_path / f"{n}"]) for n, each in enumerate(commands)
    ]
    assert [run.wait(280) for run in runs] == [0] * 4
    assert all(load_result(tmp_path / f"{n}").complete for n in range(4))


@pytest.mark.parametrize("full", ["--out", "TMPDIR"])
def test_a_full_disk_costs_neither_the_table_nor_the_last_file(full, tmp_path):
    """In a mount namespace of its own, with a small file system that is filled up."""
    script = f"""
        mount -t tmpfs -o size=64k none /mnt; cd /mnt
        echo before > a.json; cat /dev/zero > ballast 2>/dev/null
        {"TMPDIR=/mnt" if full == "TMPDIR" else ""} {GRADWIRE} allreduce --sizes 1KiB \\
            --backend gradwire --iters 3 --out a.json
        echo "status $? files $(ls -A | xargs) holding $(cat a.json)"
    """
    command = ["unshare", "-Urm", "sh", "-c", script]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "status 1 files a.json ballast holding before" in run.stdout
    assert "No space left on device" in run.stderr
    assert "Traceback" not in run.stderr
    assert "All-reduce of float32" in run.stdout
