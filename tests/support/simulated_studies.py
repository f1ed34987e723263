"""Simulates studies whose true ratios are known, and judges them with the real statistics."""

import numpy as np

from tests.support.made_up_studies import judged, point, run


def simulate(generator, truths, rounds, loads=(2,), spreads=None, heavy_tails=False):
    """Return the per-device comparisons of a study whose arms have the throughputs `truths`.

    The noise has three levels: a drift for each round, an offset for each deployment, and a little
    for each trial.
    """

    def noise():
        return generator.standard_t(4) if heavy_tails else generator.normal()

    runs = []
    for number in range(1, rounds + 1):
        drift = 0.1 * generator.normal()
        for index, (truth, spread) in enumerate(
            zip(truths, spreads or [0.03] * len(truths), strict=True)
        ):
            offset = drift + spread * noise()
            points = [
                point(100 * truth * np.exp(offset + 0.01 * noise()), load, None)
                for load in loads
                for _ in range(2)
            ]
            runs.append(run(f"arm{index}", *points, number=number))
    return [row for row in judged(*runs).comparisons if row["basis"] == "per_device"]


def coverage_pct(studies, rounds, **options):
    """Return the percentage of simulated studies whose interval contains the true ratio."""
    generator = np.random.default_rng(rounds)
    rows = [simulate(generator, [1, 1.3], rounds, **options)[0] for _ in range(studies)]
    return 100 * np.mean([row["ratio_low"] <= 1.3 <= row["ratio_high"] for row in rows])


def called_different_pct(studies, rounds, truths, loads=(2, 4, 8), **options):
    """Return the percentage of simulated studies that call the last arm better or worse.

    Any arm with the same true throughput as the last one counts too.
    """
    generator = np.random.default_rng(rounds)
    watched = {f"arm{index}" for index, truth in enumerate(truths) if truth == truths[-1]}
    found = (simulate(generator, truths, rounds, loads, **options) for _ in range(studies))
    return 100 * np.mean(
        [
            any(row["verdict"] in ("better", "worse") for row in rows if row["arm"] in watched)
            for rows in found
        ]
    )
