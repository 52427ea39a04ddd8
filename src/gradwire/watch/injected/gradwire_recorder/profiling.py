"""Profiles a few steps now and then, since only a profiler knows when a GPU did what.

The device is never synchronised. A profile has only the kernels that have finished, so it goes on
for as many more steps as the GPU needs to finish the marked ones.
"""

import os
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from .gpu import Gpu
from .step_log import CallId

# Each profile has this many steps, between one that warms the profiler up and some with no mark.
_MARKED_STEPS = 5
_FIRST_STARTS, _LATER_INTERVAL = (4, 100, 1000), 10_000
# Nsight and other tools that set these need the GPU's one profiling interface for themselves.
_OTHER_TOOLS = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "ROCP_TOOL_LIB",
    "KINETO_USE_DAEMON",
)


def call_annotation(op: str, call: CallId, nbytes: int) -> Any:
    """Returns a context that tells the trace's reader what the recorder knows of a collective."""
    group, _, site, role, _, width = call
    # The profiler writes a name into its JSON as it is.
    site = re.sub(r'[|"\\]', "_", site[-80:].encode(errors="replace").decode())
    return profiler.record_function(f"gradwire|{site}|{group}|{op}|{role}|{nbytes}|{width}")


class StepProfiler:
    """Runs torch's profiler in the same steps on every rank, unless the job has one of its own."""

    def __init__(self, path: str, gpu: Gpu, on_saved: Callable[[str], None]) -> None:
        """`on_saved` is given the name of each trace, which begins with `path`."""
        self._path, self._gpu, self._on_saved = path, gpu, on_saved
        self._mode = os.getenv("GRADWIRE_WATCH_PROFILE", "")
        self._stands_aside = self._mode == "never" or any(map(os.getenv, _OTHER_TOOLS))
        self._began: int | None = None
        self._step_mark: Any = None
        # The GPU's event that follows the last marked step.
        self._end_on_gpu: Any = None
        self._is_starting = self._is_muted = self._is_taken_over = False
        self._thread = 0

    @property
    def is_running(self) -> bool:
        return self._began is not None

    def mute(self) -> None:
        """Keeps a profile that cannot be ended, as in a forked child, from growing for ever."""
        self._is_muted = self._stands_aside = True
        torch._C._autograd._enable_record_function(False)

    def stand_aside(self) -> None:
        """Ends our profile for good, as when the job makes one, or captures a CUDA graph."""
        if self._is_muted:
            self._is_muted = False
            torch._C._autograd._enable_record_function(True)
        if not self._is_starting:
            self._stands_aside = True
            self.stop(saves=False)

    def before_step(self, step: int) -> None:
        """Starts, marks or ends a profile. `step` counts from 0."""
        self._end_mark()
        if self._began is None:
            if step in _FIRST_STARTS or (step and step % _LATER_INTERVAL == 0):
                self._start(step)
        elif self._is_taken_over:
            # Another thread's profiler has taken the session over. Ending ours now would crash.
            self._began = None
            self.mute()
        elif 0 < step - self._began <= _MARKED_STEPS:
            self._step_mark = profiler.record_function(f"ProfilerStep#{step}").__enter__()
        elif step - self._began == _MARKED_STEPS + 1:
            self._end_on_gpu = self._gpu.record_event()
        elif step <= self._began:  # the steps are being counted afresh
            self.stop(saves=False)
        elif self._end_on_gpu is None or self._end_on_gpu.query():
            self.stop(saves=True)

    def _start(self, step: int) -> None:
        on_gpu = torch.cuda.is_initialized()
        is_wanted = (on_gpu or self._mode == "always") and not self._stands_aside
        if not is_wanted or torch._C._autograd._profiler_enabled():
            return
        # The profiler reads this once. Without it, each start and stop would print a line.
        is_ours = "KINETO_LOG_LEVEL" not in os.environ
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._is_starting = True
        try:
            profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True).__enter__()
            self._began, self._thread = step, threading.get_ident()
        finally:
            self._is_starting = False
            if is_ours:
                del os.environ["KINETO_LOG_LEVEL"]

    def _end_mark(self) -> None:
        mark, self._step_mark = self._step_mark, None
        if mark:
            mark.__exit__(None, None, None)

    def stop(self, saves: bool) -> None:
        """Ends the profile, if there is one. torch's own way to do so would synchronise."""
        self._is_taken_over |= self.is_running and self._thread != threading.get_ident()
        if self._is_taken_over:
            return
        began, self._began = self._began, None
        if began is None or not torch._C._autograd._profiler_enabled():
            return
        self._end_mark()
        trace = torch._C._autograd._disable_profiler()
        profiler._run_on_profiler_stop()
        if saves:
            trace.save(path := f"{self._path}.{began}.trace")
            self._on_saved(path)
