"""What a model may predict from: each feature's role, and the groups that are trained.

Rows to train on: the power of one meter, and the features at the same time.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.common.tables.sheets import column_key
from cotenant.power.params import FeatureGroup

Floats = NDArray[np.float64]
Columns = Mapping[str, Floats]
Role = Literal["core_clock", "memory_clock", "core_use", "memory_use"]
MAX_FEATURES = 32

UTILIZATION = ("utilization_pct", "memory_utilization_pct", "cpu_used_cores")
CLOCKS = ("sm_clock_mhz", "memory_clock_mhz", "cpu_clock_mhz")
COUNTERS = (
    *(f"{unit}_active_pct" for unit in ("sm", "tensor", "fp32", "dram")),
    *(f"{event}_per_s" for event in ("cpu_cycles", "cpu_instructions", "cache_misses")),
)
OWN_FEATURES = (*UTILIZATION, *COUNTERS, *CLOCKS)

_FAMILIES: dict[FeatureGroup, list[tuple[str, ...]]] = {
    "utilization": [UTILIZATION],
    "utilization_clocks": [UTILIZATION, CLOCKS],
    "counters": [COUNTERS],
    "counters_clocks": [COUNTERS, CLOCKS],
    "full": [OWN_FEATURES],
}
_CLOCK_WORD = re.compile(r"clocks?|clk|freq(uency)?|[kmg]hz")
_MEMORY_WORD = re.compile(r"mem|mclk|[dv]ram|hbm|cache_?miss")


def role_of(name: str) -> Role:
    """By the words in its name, so that a user's own columns need no declaring."""
    key = column_key(name)
    # Shared memory lies in the SMs, and runs on their clock.
    of_memory = _MEMORY_WORD.search(key) and "shared" not in key
    if _CLOCK_WORD.search(key):
        return "memory_clock" if of_memory else "core_clock"
    return "memory_use" if of_memory else "core_use"


def is_clock(name: str) -> bool:
    return role_of(name) in ("core_clock", "memory_clock")


def uses_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if not is_clock(name)]


def feature_groups(
    names: Collection[str], third_party: Collection[str], wanted: Collection[FeatureGroup]
) -> dict[FeatureGroup, list[str]]:
    """Those that have a feature of each of their families, and are not another one over again."""
    own = [name for name in names if name not in third_party]
    groups: dict[FeatureGroup, list[str]] = {}
    for group, families in _FAMILIES.items():
        found = [[name for name in family if name in own] for family in families]
        members = [name for each in found for name in each]
        is_new = set(members) not in map(set, groups.values())
        if group in wanted and all(found) and uses_among(members) and is_new:
            groups[group] = members
    if "third_party" in wanted and (members := [name for name in names if name in third_party]):
        groups["third_party"] = members
    return groups


def as_matrix(columns: Columns, names: Iterable[str]) -> Floats:
    return np.column_stack([np.asarray(columns[name], np.float64) for name in names])


def scaled_uses(columns: Columns) -> Floats:
    """Each as a part of its highest value. Where there are only clocks, those."""
    uses = as_matrix(columns, uses_among(columns) or columns)
    return uses / np.where(uses.any(axis=0), np.abs(uses).max(axis=0), 1)


IDLE, REST, STRESS = "idle", "rest", "stress"
MAX_ROWS = 50_000
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Samples:
    power_w: Floats
    features: Mapping[str, Floats]
    # One name for all rows of one load, whatever their clocks.
    workloads: NDArray[np.str_]
    # As a step's kind. Only stress is ever held out: a model will always have seen an idle device.
    kinds: NDArray[np.str_]
    # The part of some features that is due to what also ran while the device was idle.
    background: Mapping[str, Floats] = field(default_factory=dict)
    third_party: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.power_w)

    def only(self, wanted: Mask) -> Self:
        return replace(
            self,
            power_w=self.power_w[wanted],
            features={name: values[wanted] for name, values in self.features.items()},
            workloads=self.workloads[wanted],
            kinds=self.kinds[wanted],
            background={name: values[wanted] for name, values in self.background.items()},
        )


def thinned(count: int, most: int) -> NDArray[np.int64]:
    """The places of at most `most` rows, in order. Every nth might hit only some of the clocks."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
