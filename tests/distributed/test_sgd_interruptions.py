"""DistributedSGD under threads, signals and forks, on local processes and on Ray.

Each check is a function of a running DistributedSGD. They all run in one script for each
launcher, as they need a main thread to signal and a process to fork, and workers start slowly.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from support import PRIVATE_NETWORK, decode_checkpoint, eventually, running
from warm import REAL

from gradwire import DistributedSGD, RankError, Replica, UsageError


class Pausing(torch.nn.Linear):
    """Its weight falls by 1 in each step. It waits in `pause` while the file `hold` exists."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        torch.nn.init.zeros_(self.weight)
        self.folder = Path.cwd()

    def pause(self):
        if (self.folder / "hold").exists():
            (self.folder / "paused").touch()
            eventually(lambda: not (self.folder / "hold").exists(), 200)

    def forward(self, batch):
        self.pause()
        return super().forward(batch).sum()

    def get_extra_state(self):
        self.pause()

    def set_extra_state(self, state):
        self.pause()


def create(worker, device):
    module = Pausing()
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    return Replica(module, optimizer, [torch.ones(1)], lambda module, batch: module(batch))


def steps_taken(sgd):
    first, second = sgd.foreach_model(lambda replica: -replica.module.weight.item())
    assert first == second
    return first


def saved_steps(name):
    state = decode_checkpoint(Path(name).read_bytes(), name)
    assert state["steps"] == -state["module"]["weight"].item()
    return state["steps"]


@contextlib.contextmanager
def workers_held(then):
    """Holds the workers inside their next call, and runs `then` in a thread once they are."""
    Path("paused").unlink(missing_ok=True)
    Path("hold").touch()
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(lambda: eventually(Path("paused").exists) and then())
        try:
            yield
        finally:
            Path("hold").unlink(missing_ok=True)
    outcome.result()


def press_ctrl_c():
    os.killpg(0, signal.SIGINT)  # a terminal sends it to the whole group


def threads_get_their_own_answers(sgd):
    before = steps_taken(sgd)

    def ask(name):
        return [sgd.foreach_model(lambda _: name) for _ in range(10)] == [[name, name]] * 10

    def train():
        return [sgd.step(True)["loss"] for _ in range(10)] == [-before - n for n in range(10)]

    def save(name):
        sgd.warmup()
        sgd.save_checkpoint(name)
        return before <= saved_steps(name) <= before + 10

    with ThreadPoolExecutor(5) as threads:
        jobs = [(ask, "a"), (ask, "b"), (train,), (save, "a.ckpt"), (save, "b.ckpt")]
        futures = [threads.submit(*job) for job in jobs]
    assert [future.result() for future in futures] == [True] * 5


def an_interrupted_call_is_finished(sgd):
    before = steps_taken(sgd)
    calls = [
        (lambda: sgd.save_checkpoint("interrupted.ckpt"), before),
        (sgd.step, before + 1),
        (lambda: sgd.foreach_model(lambda replica: replica.module.pause()), before + 1),
        (lambda: sgd.restore_checkpoint("interrupted.ckpt"), before),
    ]
    for call, steps in calls:
        with workers_held(then=press_ctrl_c), pytest.raises(KeyboardInterrupt):
            call()
        sgd.save_checkpoint("after.ckpt")
        assert saved_steps("after.ckpt") == steps_taken(sgd) == steps


def a_second_ctrl_c_ends_the_wait_and_drops_its_call(sgd):
    before = steps_taken(sgd)
    with workers_held(then=press_ctrl_c):
        with pytest.raises(KeyboardInterrupt):
            sgd.step()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012 (the signal must land in the block)
            threading.Timer(0.3, press_ctrl_c).start()
            sgd.step()
    assert steps_taken(sgd) == before + 1


def a_signal_handler_can_save_and_exit(sgd):
    def on_preemption(*_):
        Path("hold").unlink()
        sgd.save_checkpoint("preempted.ckpt")
        sys.exit(3)

    before = steps_taken(sgd)
    signal.signal(signal.SIGUSR1, on_preemption)
    # This one reaches the thread that raises it, and so does not wake the main thread.
    with workers_held(then=lambda: signal.raise_signal(signal.SIGUSR1)), pytest.raises(SystemExit):
        sgd.step()
    assert saved_steps("preempted.ckpt") == before + 1


def exceptions_at_any_moment_do_no_harm(sgd):
    """A TimeoutError is an OSError, which code around sockets might take for its own."""

    def on_alarm(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, on_alarm)
    for round_ in range(40):
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 2e-5 * 1.2**round_)
            while True:
                sgd.foreach_model(lambda _: bytes(300_000))
                sgd.step()
        assert sgd.for_model(lambda _, round_=round_: round_) == round_
    sgd.save_checkpoint("alarms.ckpt")
    assert saved_steps("alarms.ckpt") == steps_taken(sgd)


def a_forked_child_is_refused_and_leaves_the_workers_alone(sgd):
    before = steps_taken(sgd)
    with workers_held(then=press_ctrl_c), pytest.raises(KeyboardInterrupt):
        sgd.step()
    # The step is most likely still running. The child leaves the `with` block, and then Python.
    if (child := os.fork()) == 0:
        for call in (sgd.step, sgd.warmup, lambda: sgd.restore_checkpoint("after.ckpt")):
            with pytest.raises(UsageError, match="forked child"):
                call()
        sys.exit(7)
    assert psutil.Process(child).wait(100) == 7
    sgd.step()
    assert steps_taken(sgd) == before + 2


def a_child_of_a_worker_does_not_answer_for_it(sgd):
    def fork(_):
        if (child := os.fork()) == 0:
            sys.exit(7)
        return psutil.Process(child).wait(100)

    assert sgd.foreach_model(fork) == [7, 7]


CHECKS = [
    threads_get_their_own_answers,
    an_interrupted_call_is_finished,
    a_second_ctrl_c_ends_the_wait_and_drops_its_call,
    a_signal_handler_can_save_and_exit,
    exceptions_at_any_moment_do_no_harm,
    a_forked_child_is_refused_and_leaves_the_workers_alone,
    a_child_of_a_worker_does_not_answer_for_it,
]


def main(ray_address):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with ThreadPoolExecutor(1) as thread:
        with DistributedSGD(create, ray_address=ray_address) as sgd:
            for check in CHECKS:
                check(sgd)
                print(check.__name__, flush=True)
            workers = [*map(psutil.Process, sgd.foreach_model(lambda _: os.getpid()))]
            # The block is left while another thread's step is stuck.
            Path("paused").unlink()
            Path("hold").touch()
            stuck = thread.submit(sgd.step)
            eventually(Path("paused").exists)
        with pytest.raises(RankError, match="closed during this call"):
            stuck.result(10)
    eventually(lambda: not any(map(running, workers)))


@pytest.mark.parametrize("ray_address", [None, "local"])
def test_threads_signals_and_forks(ray_address, tmp_path):
    """Runs the checks in a freshly started Python, since they also test how a process exits."""
    script = f"import {__name__}; {__name__}.main({ray_address!r})"
    run = subprocess.run(
        [*PRIVATE_NETWORK, REAL / "python", "-c", script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=280,
        start_new_session=True,
    )
    assert (run.returncode, run.stdout.split()) == (0, [c.__name__ for c in CHECKS]), run.stderr


@pytest.mark.usefixtures("cold")
def test_the_failure_of_an_interrupted_step_is_reported_by_the_next_call(tmp_path, monkeypatch):
    def fail_after_pause(module, batch):
        module.pause()
        raise KeyError("no such label")

    monkeypatch.chdir(tmp_path)
    main_thread = threading.get_ident()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with DistributedSGD(create, 1) as sgd:
            sgd.foreach_model(lambda replica: setattr(replica, "loss", fail_after_pause))
            held = workers_held(then=lambda: signal.pthread_kill(main_thread, signal.SIGUSR1))
            with held, pytest.raises(KeyboardInterrupt):
                sgd.step()
            with pytest.raises(RankError, match=r"have ended.*rank 0: KeyError: 'no such label'"):
                sgd.save_checkpoint("run.ckpt")
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.usefixtures("cold")
def test_dropping_the_last_reference_ends_the_workers():
    sgd = DistributedSGD(create, 1)
    worker = psutil.Process(sgd.for_model(lambda _: os.getpid()))
    del sgd
    assert not running(worker)
