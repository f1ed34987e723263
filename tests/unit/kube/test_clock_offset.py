"""The measured offset between two pods' clocks."""

import random

from cotenant.kube.agents import measure_offset


def test_the_true_offset_lies_within_the_stated_uncertainty_however_lopsided_the_paths():
    now_ns, chance = 0, random.Random(1)

    def remote(ahead_ms, there_ms, back_ms):
        def read():
            nonlocal now_ns
            now_ns += round((there_ms + chance.expovariate(1 / 30)) * 1e6)
            reading = now_ns + ahead_ms * 10**6
            now_ns += back_ms * 10**6
            return reading

        return read

    found = measure_offset(remote(1250, 8, 1), remote(-250, 1, 8), lambda: now_ns)
    assert abs(found.offset_ms - 1500) <= found.uncertainty_ms < 15
