"""Builds synthetic power recordings of a GPU whose watts follow a known formula."""

import numpy as np

from cotenant.power.train.recording import Feature, Machine, Meter, Recording, Step

MACHINE = Machine(
    machine_id="node-1",
    node_type="Stand-in GPU, 300 W",
    device_kind="gpu",
    device_name="Stand-in GPU",
    power_limit_w=300,
    details={"driver": "0.0"},
)
START_S = 1_800_000_000
MEMORY_MHZ = 1600
# Each load's core and memory utilisation in percent, at a duty cycle of 100%.
LOADS = {"compute": (100, 5), "memory": (40, 90), "mixed": (80, 50)}


def idle_w(core_mhz):
    return 30 + 20 * (core_mhz / 1500) ** 2


def true_power_w(utilization_pct, memory_utilization_pct, core_mhz):
    busy_w = 1.5 * utilization_pct * (core_mhz / 1500) ** 2 + 0.6 * memory_utilization_pct
    return idle_w(core_mhz) + busy_w


def gpu_recording(
    loads=tuple(LOADS),
    levels=(30, 60, 100),
    clocks=(900, 1500),
    step_s=8,
    noise_w=1,
    machine=MACHINE,
):
    """Return a recording of each load at each level and clock.

    It has two samples a second and an energy counter.
    """
    steps, states = [], []

    def add(kind, seconds, clock, load="", level=None):
        start_s = steps[-1].end_s if steps else START_S
        steps.append(Step(len(steps) + 1, kind, load, level, clock, start_s, start_s + seconds))
        uses = [part * level / 100 for part in LOADS[load]] if load else [0, 0]
        states.extend([[*uses, clock]] * 2 * seconds)

    for clock in clocks:
        add("idle", step_s, clock)
        for load in loads:
            for level in levels:
                add("stress", step_s, clock, load, level)
                add("rest", 2, clock)
    columns = np.array(states, float).T
    times_s = START_S + np.arange(1, len(states) + 1) / 2
    power_w = true_power_w(*columns) + np.random.default_rng(0).normal(0, noise_w, len(states))
    names = ("utilization_pct", "memory_utilization_pct", "sm_clock_mhz", "memory_clock_mhz")
    values = (*columns, np.full(len(states), float(MEMORY_MHZ)))
    return Recording(
        machine,
        steps,
        [Meter("gpu", True, times_s, 1e6 + np.cumsum(power_w / 2), "nvml")],
        [Feature(name, False, times_s, each) for name, each in zip(names, values, strict=True)],
    )
