"""Tests forked children, signal handlers, timeouts, and threads that abort a blocked call."""

import gc
import os
import signal
import threading
import time
import traceback
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import raised, run_ranks
from test_backend_faults import _join, _torchrun
from test_engine_faults import KILLED, _die

from gradwire.comm.connect import connect, join_engine
from gradwire.errors import RankError

ONE_HOST, TWO_HOSTS = [[0, 1]], [[0], [1]]
either_layout = pytest.mark.parametrize("hosts", [ONE_HOST, TWO_HOSTS])


def _in_a_child(function):
    """Returns the text that `function` returns in a forked child."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            os.write(writing, function().encode())
        except BaseException:
            os.write(writing, traceback.format_exc().encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    assert os.waitpid(child, 0)[1] == 0
    return text


def _child_calls(group, hosts):
    """Makes every kind of call in a forked child, and then checks that the parent's still work."""
    _join(group, hosts)
    comm, tensor = join_engine(group.with_prefix("own")), torch.full((4,), 100.0)
    tcp = connect("tcp", group.with_prefix("tcp"))
    # torch holds a lock while it first uses an operator, and a fork at that moment would copy it.
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    if group.rank == 1:
        dist.recv(torch.zeros(1), 0)
    pending = dist.all_reduce(torch.ones(1), async_op=True)
    calls = [
        partial(dist.all_reduce, tensor),
        partial(dist.all_reduce, tensor, async_op=True),
        partial(dist.broadcast, tensor, 0),
        partial(dist.reduce, tensor, 0),
        partial(dist.send, tensor, 1),
        partial(dist.recv, tensor),
        dist.barrier,
        dist.monitored_barrier,
        pending.wait,
        partial(comm.all_reduce, tensor),
        partial(comm.isend, tensor, 1),
        comm.barrier,
        tcp.barrier,
    ]

    def child():
        errors = {": ".join(raised(call)[:2]) for call in calls}
        comm.abort(RankError("the child gave up"))
        comm.close()
        dist.destroy_process_group()
        gc.collect()
        return "\n".join(errors)

    refusals = None
    if group.rank == 0:
        refusals = _in_a_child(child)
        dist.send(torch.zeros(1), 1)
    total = torch.full((4,), group.rank + 1.0)
    dist.all_reduce(total)
    comm.all_reduce(total)
    tcp.all_reduce(total, "max")
    dist.all_reduce(bits := torch.tensor([1 << group.rank]), dist.ReduceOp.BOR)
    dist.barrier()
    return total[0].item(), bits.item(), refusals


@either_layout
def test_a_forked_child_is_refused_and_leaves_the_group_unharmed(hosts):
    (*first, refusals), (*second, _) = run_ranks(2, _child_calls, hosts)
    assert first == second == [6, 3]
    (refusal,) = refusals.splitlines()
    assert refusal.startswith("UsageError: a forked child")


CHILD_EXITS = """
import os, sys, torch, torch.distributed as dist, gradwire.backend
from gradwire.comm.host_discovery import HostDiscovery
dist.init_process_group("gradwire")
HostDiscovery.hosts = lambda _: [[0], [1]]
apart = dist.new_group()
dist.all_reduce(torch.ones(1), group=apart, async_op=True).wait()
if (child := os.fork()) == 0:
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
for group in (None, apart):
    dist.all_reduce(total := torch.ones(1, dtype=int), group=group)
    dist.all_reduce(total, dist.ReduceOp.BOR, group=group)
    assert total == 2
dist.destroy_process_group()
"""


def test_a_forked_child_may_exit_normally(tmp_path):
    (tmp_path / "fork.py").write_text(CHILD_EXITS)
    run = _torchrun(tmp_path / "fork.py")
    try:
        _, errors = run.communicate(timeout=100)
    finally:
        run.terminate()
    assert run.returncode == 0, errors


def _dies_with_a_child(group, hosts, death_file):
    """Kills rank 1 while a child that it forked lives on, and returns what rank 0 sees."""
    _join(group, hosts)
    dist.barrier()
    if group.rank == 1:
        if os.fork() == 0:
            os.closerange(0, 3)
            deadline = time.monotonic() + 20
            while death_file.parent.joinpath("waiting").exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            os._exit(0)
        _die(death_file)
    on_the_engine = raised(dist.all_reduce, torch.ones(4))
    on_gloo = raised(dist.all_reduce, torch.ones(4, dtype=int), dist.ReduceOp.BOR)
    death_file.with_name("waiting").unlink()
    return on_the_engine, on_gloo[2]


@either_layout
def test_a_death_is_noticed_within_2_s_while_the_ranks_child_lives(hosts, tmp_path):
    (tmp_path / "waiting").touch()
    ((kind, text, _), when), dead = run_ranks(2, _dies_with_a_child, hosts, tmp_path / "died")
    assert (dead, kind, "rank 1" in text) == (KILLED, "RankError", True)
    assert when - float((tmp_path / "died").read_text()) < 2


def _handler_calls(group, hosts):
    """Runs a collective in a signal handler, during a sleep, a queued call and a running call."""
    _join(group, hosts)
    other, outcomes = dist.new_group(), []
    for interrupted, handlers_group in [
        ("sleep", None),
        ("queued", None),
        ("running", other),
        ("running", None),
    ]:
        first, second = torch.ones(4), torch.full((4,), 10.0)
        refused = interrupted == "running" and handlers_group is None

        def handler(*_, second=second, where=handlers_group):
            try:
                dist.all_reduce(second, group=where)
            except ValueError as error:
                outcomes.append(str(error))

        dist.barrier()
        if group.rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5 if interrupted == "queued" else 0.2)
        if group.rank == 1 or interrupted == "sleep":
            time.sleep(0.9 if interrupted == "queued" else 0.6)
        if interrupted == "sleep" and group.rank == 1:
            handler()
        # No handler runs during a wait for another host, so the call on `other` is not blocking.
        late = dist.all_reduce(first, async_op=interrupted == "queued" or handlers_group is other)
        if interrupted != "sleep" and group.rank == 1 and not refused:
            handler()
        assert late is None or late.wait()
        outcomes.append((first[0].item(), second[0].item()))
    dist.barrier()
    return outcomes


@either_layout
def test_a_signal_handlers_collective_works_or_is_refused(hosts):
    first, second = run_ranks(2, _handler_calls, hosts)
    assert "signal handler" in first.pop(3)
    assert first == second == [(2, 20)] * 3 + [(2, 10)]


def _with_timeout(options, **fields):
    options.timeout, options.asyncOp = timedelta(seconds=0.2), False
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _calls_with_short_timeouts(group, hosts):
    """Makes calls with short timeouts on rank 0 alone, and returns how each one failed."""
    _join(group, hosts)
    one, whole = torch.ones(4), torch.ones(8)
    reducing, scattering = dist.AllreduceOptions, dist.ReduceScatterOptions

    def behind_another(pg):
        pg.allreduce([torch.ones(1)])
        return pg.allreduce([one], _with_timeout(reducing()))

    def group_wide(pg):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), pg)
        return pg.allreduce([one])

    calls = [
        lambda pg: pg.allreduce([one], _with_timeout(reducing())),
        lambda pg: pg.allreduce([one], _with_timeout(reducing(), asyncOp=True)),
        lambda pg: pg.allreduce(one, dist.ReduceOp.MAX, timedelta(seconds=0.2)),
        lambda pg: pg.broadcast([one], _with_timeout(dist.BroadcastOptions(), rootRank=1)),
        lambda pg: pg.allgather([*whole.split(4)], one, timedelta(seconds=0.2)),
        lambda pg: pg._reduce_scatter_base(one, whole, _with_timeout(scattering())),
        lambda pg: pg.reduce([one], _with_timeout(dist.ReduceOptions())),
        behind_another,
        group_wide,
    ]
    groups = [dist.new_group() for _ in calls]
    outcomes = []
    if group.rank == 0:
        for call, pg in zip(calls, groups, strict=True):
            start = time.monotonic()
            kind, text, end = raised(lambda: call(pg).wait())  # noqa: B023
            outcomes.append((kind, "timeout" in text, "raise the timeout" in text, end - start < 5))
    dist.barrier()
    return outcomes


@either_layout
def test_every_call_honours_a_timeout_of_its_own(hosts):
    outcomes, _ = run_ranks(2, _calls_with_short_timeouts, hosts)
    assert outcomes == [("WaitTimeoutError", True, False, True)] * 9


def _zero_timeout(group):
    _join(group)
    idle, busy = dist.new_group(), dist.new_group()
    texts = None
    if group.rank == 0:
        dist.all_reduce(torch.ones(1), group=busy, async_op=True)
        texts = [raised(dist.monitored_barrier, pg, timedelta(0))[1] for pg in (idle, busy)]
    dist.barrier()
    return texts


def test_monitored_barrier_honours_a_zero_timeout():
    (idle, busy), _ = run_ranks(2, _zero_timeout)
    assert "Rank 0 timed out in monitoredBarrier after 0 ms" in idle
    assert "timeout of 0 s" in busy


def _late_peer(group, backend):
    with connect(backend, group) as comm:
        comm.timeout = 0.1
        text = None if group.rank else raised(comm.irecv(torch.ones(1), 1).wait)[1]
        if group.rank == 0:
            group.store.set("over", "")
        group.store.wait(["over"])
        return text


@pytest.mark.parametrize("backend", ["gradwire", "gloo", "tcp"])
def test_a_timeout_names_the_late_rank_and_what_to_check(backend):
    text, _ = run_ranks(2, _late_peer, backend)
    assert all(words in text for words in ("rank 1", "timeout", "on the same groups"))
    assert "raise the timeout" not in text


def _aborted_by_a_thread(group, hosts):
    """Blocks rank 0 in each kind of call, aborts it from a timer, and returns how each failed."""
    _join(group, hosts)
    tensor, error = torch.ones(4), RankError("the ranks wait for each other; " + "so " * 200)
    calls = [
        lambda pg: dist.all_reduce(tensor, group=pg),
        lambda pg: dist.all_reduce(tensor, group=pg, async_op=True).wait(),
        lambda pg: dist.barrier(pg),
        lambda pg: dist.all_to_all_single(tensor, tensor.clone(), group=pg),
        lambda pg: dist.monitored_barrier(pg),
    ]
    groups, comm = [dist.new_group() for _ in calls], join_engine(group.with_prefix("own"))
    cases = [(partial(call, pg), pg._fail) for call, pg in zip(calls, groups, strict=True)]
    cases.append((partial(comm.all_reduce, tensor), comm.abort))
    outcomes = []
    if group.rank == 0:
        for call, abort in cases:
            start = time.monotonic()
            threading.Timer(0.3, abort, [error]).start()
            kind, text, when = raised(call)
            outcomes.append((kind, text == str(error), when - start < 5))
    dist.barrier()
    return outcomes, [pg._get_sequence_number_for_group() for pg in groups[:3]]


@either_layout
def test_another_thread_can_end_a_blocked_call(hosts):
    (outcomes, _), (_, numbers) = run_ranks(2, _aborted_by_a_thread, hosts)
    assert outcomes == [("RankError", True, True)] * 6
    assert numbers == [0] * 3
