"""Builds synthetic power tables, each of which follows the formula of one kind of model."""

import numpy as np

from cotenant.power.train.features import Samples

CLOCKS = [(core, memory) for core in (600, 900, 1200) for memory in (800, 3500)]
LAWS = {
    "linear": lambda c: (
        20 + 0.05 * c["core_mhz"] + 0.01 * c["mem_mhz"] + 90 * c["sm"] + 40 * c["dram"]
    ),
    "clock_aware": lambda c: (
        25
        + (c["core_mhz"] / 1000) ** 2 * (10 + 90 * c["sm"])
        + c["mem_mhz"] / 3500 * 70 * c["dram"]
    ),
    "polynomial": lambda c: 60 + 150 * c["sm"] * c["dram"] + 60 * c["sm"] - 40 * c["sm"] ** 2,
    "logarithmic": lambda c: 40 + 45 * np.log1p(30 * c["sm"]),
    "exponential": lambda c: 50 + 8 * np.exp(3.2 * c["sm"]),
    "logistic": lambda c: 60 + 150 / (1 + np.exp(-14 * (c["sm"] - 0.45))),
    "trees": lambda c: (
        60 + 90 * (c["core_mhz"] == 900) * (c["mem_mhz"] > 1000) + 30 * (c["sm"] > 0.5)
    ),
}


def samples_of(law, seed=0, workloads=30, noise_w=1):
    """Return noisy samples that follow `law`, which is a key of `LAWS` or a function."""
    random = np.random.default_rng(seed)
    sm, dram = np.repeat(random.random((2, workloads)).round(4), len(CLOCKS), axis=1)
    core, memory = np.tile(np.array(CLOCKS, float).T, workloads)
    columns = {"core_mhz": core, "mem_mhz": memory, "sm": sm, "dram": dram}
    power_w = LAWS.get(law, law)(columns) + random.normal(0, noise_w, len(sm))
    names = np.repeat([f"w{each}" for each in range(workloads)], len(CLOCKS))
    return Samples(power_w.round(4), columns, names, np.full(len(sm), "stress"))


def as_csv(samples):
    columns = {"workload": samples.workloads, "power_w": samples.power_w, **samples.features}
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)
