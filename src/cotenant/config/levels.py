"""A level of load, and the name of the phase that measures it."""

import re
from typing import Literal, NamedTuple

Arrival = Literal["closed", "poisson", "bursty", "trace"]


class Level(NamedTuple):
    """One load level in one trial: what a point measures."""

    trial: int
    # Per device: requests in flight in a closed loop, and otherwise requests per second.
    load: float
    arrival: Arrival = "closed"

    @property
    def concurrency(self) -> int | None:
        return int(self.load) if self.arrival == "closed" else None

    @property
    def phase(self) -> str:
        unit = "concurrency" if self.arrival == "closed" else self.arrival
        return f"trial{self.trial}_{unit}{self.load:.12g}"


def level_of(phase: str) -> Level | None:
    """The level that a phase's folder is named after; None for any other, such as a warm-up."""
    units: dict[str, Arrival] = {
        "concurrency": "closed",
        "poisson": "poisson",
        "bursty": "bursty",
        "trace": "trace",
    }
    found = re.fullmatch(rf"trial(\d+)_({'|'.join(units)})(\d+(\.\d+)?)", phase)
    return Level(int(found[1]), float(found[3]), units[found[2]]) if found else None
