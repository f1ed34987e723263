"""Studies with a known truth, put through the real verdicts."""

import numpy as np

from tests.support.made_up_studies import judged, point, run


def simulate(generator, truths, rounds, loads=(2,), spreads=None, heavy_tails=False):
    """Rounds drift, each deployment has an offset of its own, and its trials add a little more."""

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
    generator = np.random.default_rng(rounds)
    rows = [simulate(generator, [1, 1.3], rounds, **options)[0] for _ in range(studies)]
    return 100 * np.mean([row["ratio_low"] <= 1.3 <= row["ratio_high"] for row in rows])


def called_different_pct(studies, rounds, truths, loads=(2, 4, 8), **options):
    """The studies in which any comparison of the last arm, or of any like it, is called so."""
    generator = np.random.default_rng(rounds)
    watched = {f"arm{index}" for index, truth in enumerate(truths) if truth == truths[-1]}
    found = (simulate(generator, truths, rounds, loads, **options) for _ in range(studies))
    return 100 * np.mean(
        [
            any(row["verdict"] in ("better", "worse") for row in rows if row["arm"] in watched)
            for rows in found
        ]
    )
