"""Notices a run whose tasks hold GPUs and compute on the CPU."""

from collections import defaultdict

from ...base.model.readings import GpuReading
from ..messages import Commands

PATIENCE = 60.0
"""Seconds that tasks may run on one GPU before any has to have touched its own."""
_LONGEST_GAP = 5.0
"""Between readings. Nothing is known of a longer one, as when the run was stopped."""


class GpuUse:
    def __init__(self, out: Commands) -> None:
        self._out = out
        self._is_settled = False
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._busy_at: dict[str, float] = {}

    def observe(self, device: str, reading: GpuReading, has_tasks: bool, now: float) -> None:
        before = self._busy_at.pop(device, now)
        if self._is_settled or reading.free is None:
            return
        if reading.own or (has_tasks and not reading.attributed):
            self._is_settled = True  # One has, or NVML cannot tell.
        elif has_tasks:
            self._busy_at[device] = now
            self._seconds[device] += min(now - before, _LONGEST_GAP)
            if self._seconds[device] >= PATIENCE:
                self._is_settled = True
                self._out.notices.append(
                    "Tasks have run for a minute, and none has touched its GPU. A global such as "
                    'DEVICE = "cpu" reaches them as the caller has worked it out, so choose the '
                    "device inside the task. If they need no GPU, say resources=Resources(gpus=0)."
                )
