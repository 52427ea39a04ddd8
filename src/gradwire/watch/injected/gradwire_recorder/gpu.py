"""Follows how far a rank's GPU has got. It can be many steps behind the host that launches them."""

import os
from typing import Any

import torch


class Gpu:
    """Records CUDA events at the ends of steps, on the GPU that holds the trained parameters."""

    def __init__(self) -> None:
        # Not the current device, which is GPU 0 on every rank of a job that never sets it.
        self.device: torch.device | None = None
        # `tune` sets this, since it compares the host's step times.
        self._keeps_pace = bool(os.getenv("GRADWIRE_WATCH_KEEP_PACE"))
        self._previous_step: Any = None

    def record_event(self) -> Any:
        """Returns an event that follows all work launched so far, or None if there can be none."""
        if self.device is None or torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(self.device).record_event()

    def after_step(self) -> None:
        """Under `tune`, waits for the step before this one, so that the GPU still has work."""
        if self._keeps_pace:
            previous, self._previous_step = self._previous_step, self.record_event()
            if previous and self._previous_step:
                previous.synchronize()
