"""Keeps the recorder's state for this process, and describes the rank that the process is."""

import atexit
import contextlib
import gc
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .call_sites import site_and_role
from .gpu import Gpu
from .guard import guarded
from .profiling import StepProfiler
from .reporter import Reporter
from .step_log import CallId, StepLog

# The variables in which torchrun, Open MPI, MPICH and Slurm give a process its rank and the size.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# These exchange gradients without torch.distributed, where the recorder cannot see it.
_OTHER_LIBRARIES = ("horovod", "mpi4py.MPI", "deepspeed", "torch_xla", "bagua", "torchft")
_MOST_SET_UP_CALLS = 2000


def launcher_rank() -> tuple[int, int] | None:
    """Returns the rank and the world size that a launcher's variables give, if any do."""
    for names in _LAUNCHERS:
        rank, size = (os.getenv(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return None


def _named_store() -> tuple[str, int] | None:
    host, port = os.getenv("MASTER_ADDR"), os.getenv("MASTER_PORT", "")
    return (host, int(port)) if host and port.isdecimal() else None


class Rank:
    """Records one process. It reports to `watch` only once it is known to be a rank."""

    def __init__(self, folder: str, on_idle: Callable[[], None]) -> None:
        self._folder = folder
        self._last_step = int(os.getenv("GRADWIRE_WATCH_STEPS", "0"))
        self._reporter: Reporter | None = None
        self._sequences: Counter[str] = Counter()
        self._groups: dict[str, tuple[str, list[int]]] = {}
        self._parameters: dict[int, int] = {}
        self.exit_code: object = None
        self.log = StepLog(self._after_step, on_idle)
        self.process: dict[str, Any] = {
            "id": os.urandom(8).hex(),
            "pid": os.getpid(),
            "host": os.getenv("GRADWIRE_WATCH_HOST") or socket.gethostname(),
            "stage": "loading",
            "groups": {},
            "versions": {"python": sys.version.split()[0], "torch": str(torch.__version__)},
        }
        self._gpu = Gpu()
        path = f"{folder}/{self.process['id']}"
        self.profiler = StepProfiler(path, self._gpu, self._report_profile)

    def _report_profile(self, path: str) -> None:
        if self._reporter:
            self._reporter.profiles.append(path)

    @guarded
    def announce(self, stage: str, place: tuple[int, int] | None = None) -> None:
        """Tells `watch` that this process is a rank, at `place` or where its launcher put it."""
        rank, size = place or launcher_rank() or (0, 1)
        restarts = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
        self.process.update(rank=rank, world_size=size, restarts=restarts)
        self.process.setdefault("store", _named_store())
        if self._reporter is None:
            self._reporter = Reporter(self._folder, self.log, self.process)
            gc.callbacks.append(self.log.gc_callback)
            atexit.register(self._at_exit)
            if util := sys.modules.get("multiprocessing.util"):  # its forks skip atexit
                util.Finalize(None, self.finish, exitpriority=0)
        self._reporter.send(stage)

    @guarded
    def joined(self) -> None:
        """Describes the default process group, which this rank has just joined."""
        store: Any = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        address = (store.host, store.port) if isinstance(store, dist.TCPStore) else None
        if (backend := str(dist.get_backend())) == "undefined":  # the job has left it to torch
            backend = dist.get_backend_config().rpartition(":")[2]
        self.process.update(backend=backend, store=address)
        self._groups.clear()  # the names of an earlier default group are used again
        self.announce("running", (dist.get_rank(), dist.get_world_size()))

    @guarded
    def finish(self) -> None:
        """Reports the end of this rank's work, and whether an error ended it."""
        raised = sys.exc_info()[1] or getattr(sys, "last_value", None)
        code = raised.code if isinstance(raised, SystemExit) else raised or self.exit_code
        if self._reporter and self.process["pid"] == os.getpid():
            self.profiler.stop(saves=False)
            self._reporter.finish(failed=bool(code))

    def _at_exit(self) -> None:
        self.finish()
        if self._reporter and self.process["pid"] == os.getpid():
            self._reporter.stop()

    def detach(self) -> None:
        """Releases a forked child's copy of the connection, so that its parent's end is seen."""
        if self._reporter:
            self._reporter.socket.close()
            gc.callbacks.remove(self.log.gc_callback)

    @guarded
    def note_optimizer(self, optimizer: Any) -> None:
        """Notes the bytes and the GPU of an optimizer's parameters, the first time it steps."""
        if id(optimizer) not in self._parameters and len(self._parameters) < 10_000:
            tensors = [each for group in optimizer.param_groups for each in group["params"]]
            trained = (each for each in tensors if each.requires_grad)
            self._parameters[id(optimizer)] = sum(t.numel() * t.element_size() for t in trained)
            self.process["parameter_bytes"] = sum(self._parameters.values())
            self._gpu.device = next((t.device for t in tensors if t.is_cuda), self._gpu.device)

    def _after_step(self) -> None:
        if self.log.steps <= 2:
            self.process["on_gpu"] = any(
                getattr(torch, name).is_initialized() for name in ("cuda", "xpu")
            )
            self.process["other_library"] = any(name in sys.modules for name in _OTHER_LIBRARIES)
            self.process["threads"] = torch.get_num_threads()
            if hasattr(os, "sched_getaffinity"):
                self.process["cores"] = sorted(os.sched_getaffinity(0))
        if self.process["stage"] == "loading":  # it trains without a process group
            self.announce("running")
        if self.log.boundary == "optimizer":
            self._gpu.after_step()
            self.profiler.before_step(self.log.steps)
        # Before the optimizer exists, a short loop of bare collectives may only be set-up.
        log = self.log
        is_sure = log.boundary != "collective" or log.has_worked or log.steps >= _MOST_SET_UP_CALLS
        if self._reporter and is_sure and 0 < self._last_step <= log.steps:
            self._last_step = 0
            self._reporter.pause()

    def _group(self, key: str, members: list[int]) -> str:
        if len(members) != self.process.get("world_size") and key not in self.process["groups"]:
            # The reporter's thread may be reading the old dictionary.
            self.process["groups"] = {**self.process["groups"], key: members}
        return key

    def group_key(self, group: Any, op: str, peer: int | None) -> str:
        """Returns a name that all members use for the group, or for the two ends of a send."""
        name = group.group_name
        if name not in self._groups:
            # A group that was made without `new_group` has no list of ranks.
            known = dist.distributed_c10d._world.pg_group_ranks.get(group)
            members = [*(known or range(group.size()))]
            self._groups[name] = self._group(f"{name}:{members[0]}", members), members
        key, members = self._groups[name]
        if peer is None:
            return key
        ends = [self.process["rank"], members[peer]][:: 1 if op == "send" else -1]
        return self._group(f"{name}:{ends[0]}>{ends[1]}", ends)

    def begin_call(self, op: str, group: str, what: str, role: str, width: int = 0) -> CallId:
        """Numbers a collective that is about to start, and writes it to the recent calls."""
        site, found_role = site_and_role(sys._getframe())
        self._sequences[group] += 1
        # An all-to-all is otherwise a sign of model parallelism, but our hook reduces with them.
        role = role if role and found_role != "hook" else found_role
        call = self.log.identify(op, group, self._sequences[group], site, role, width)
        if self._reporter:
            self._reporter.record_call(group, call[1], op, what, call[2])
        return call

    @guarded
    def _begin_own_call(self, op: str, members: list[int]) -> CallId:
        # A profile would not show these calls, and so would take their time for compute.
        self.profiler.stand_aside()
        # The background thread's calls have an order of their own.
        in_background = threading.current_thread().name.startswith("gradwire")
        key = self._group(f"gradwire:{members[0]}:{len(members)}:{in_background}", members)
        return self.begin_call(op, key, "", "optimizer")

    @contextlib.contextmanager
    def own_collective(self, op: str, members: list[int], nbytes: int | None) -> Iterator[None]:
        """Records a call of Gradwire's DistributedOptimizer, which bypasses torch.distributed."""
        call = self._begin_own_call(op, members)
        start = self.log.block()
        try:
            yield
        finally:
            self.log.launched(op, nbytes, call, start)
