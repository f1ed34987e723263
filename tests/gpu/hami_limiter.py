"""Simulates HAMi-core's core limit: a bucket of thread blocks, refilled by a feedback controller.

The behaviour and constants are those of multiprocess_utilization_watcher.c in
Project-HAMi/HAMi-core, as of June 2026. A launch takes its blocks from the bucket and waits while
the bucket is below zero. Every 120 ms the refill grows or shrinks by the distance between the limit
and the use that NVML reports. Graph launches never reach the bucket (src/cuda/graph.c).

The engine's rate of launches and the length of NVML's sample are assumptions.
"""

from collections import deque

_STEP_S = 0.01
_STEPS_PER_REFILL = 12
_THREADS_PER_SM = 2048
_BUCKET_FACTOR = 32


class CoreLimiter:
    """The limiter of one engine, which launches `blocks_per_s` when it keeps the GPU fully busy."""

    def __init__(self, limit_pct, sms=108, blocks_per_s=8e6, sample_s=1 / 6):
        self._limit_pct, self._sms, self._blocks_per_s = limit_pct, sms, blocks_per_s
        self._capacity = _THREADS_PER_SM * sms * _BUCKET_FACTOR
        self._bucket = self._refill = 0
        self._steps, self._due_steps = 0, 0.0
        self._steps_per_sample = round(sample_s / _STEP_S)
        self._recent_pct = deque(maxlen=self._steps_per_sample)
        # NVML's latest sample of the process.
        self.use_pct = 0

    def advance(self, seconds, demand_pct, uses_graphs=False):
        """Let time pass for an engine that would use `demand_pct` if nothing held it back."""
        self._due_steps += seconds / _STEP_S
        while self._steps < round(self._due_steps):
            self._steps += 1
            self._launch(demand_pct, uses_graphs)
            if self._steps % self._steps_per_sample == 0:
                self.use_pct = round(sum(self._recent_pct) / len(self._recent_pct))
            if self._steps % _STEPS_PER_REFILL == 0:
                self._control()

    def _launch(self, demand_pct, uses_graphs):
        is_held = not uses_graphs and self._bucket < 0
        self._recent_pct.append(0 if is_held else demand_pct)
        if not (uses_graphs or is_held):
            self._bucket -= self._blocks_per_s * _STEP_S * demand_pct / 100

    def _control(self):
        if self._refill == self._capacity and self._bucket < 0:
            self._refill = self._capacity = 2 * self._capacity
        distance = max(5, abs(self._limit_pct - self.use_pct))
        change = self._sms**2 * _THREADS_PER_SM * distance // 2560
        if distance > self._limit_pct // 2:
            change = change * distance * 2 // (self._limit_pct + 1)
        sign = 1 if self.use_pct <= self._limit_pct else -1
        self._refill = min(self._capacity, max(0, self._refill + sign * change))
        self._bucket = min(self._capacity, self._bucket + self._refill)
