"""Packs ParvaGPU's six scenarios and 200 services, beside first-fit decreasing.

The data is in ../shared/data/packing/, or in the folder that is given. Times are CPU time of `pack`
alone, with SciPy already imported. The last line is the cards of the six scenarios over
first-fit's.
"""

import random
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.comparison import print_machine, print_ratio
from cotenant.common.tables.table import InputFile
from cotenant.planning.sizing.demand import read_demands
from cotenant.planning.sizing.packing.packer import pack
from cotenant.planning.sizing.profiles.table import read_profiles

DATA = Path(__file__).parents[2] / "shared" / "data" / "packing"
AUTHORS = (2, 3, 5, 7, 13, 16)


def made_up_demands(scenarios, count):
    """Draw services from the scenarios, each at a tenth to twice its rate."""
    draw, rows = random.Random(0), [row for scenario in scenarios for row in scenario]
    return [
        row.model_copy(update={"rate": row.rate * draw.uniform(0.1, 2)})
        for row in draw.choices(rows, k=count)
    ]


def with_any_shares(cards, replicas):
    """Return a made-up mode with any shares in steps of 5%, on lines between the MIG sizes.

    Each service also needs a few percent of its own, so that shares of every size occur.
    """
    import numpy as np

    card = cards[0].model_copy(update={"shares": "any", "mig_profiles": []})
    draw, by_service, made_up = random.Random(0), {}, []
    for each in sorted(replicas, key=lambda each: each.mig_profile.slices):
        by_service.setdefault(each.service, []).append(each)
    for own in by_service.values():
        known = [100 * each.mig_profile.slices / 7 for each in own]
        for pct in range(100 - draw.randrange(5), int(known[0]) - 1, -5):
            load = float(np.interp(pct, known, [each.safe_load for each in own]))
            changes = {"share": pct / 100, "mig_profile": None, "safe_load": load}
            made_up.append(own[0].model_copy(update=changes))
    return [card], made_up


def compare(name, demands, cards, replicas, splits_evenly, authors="-"):
    """Print one line of the table, and return our cards and first-fit's."""
    first_fit = pack(demands, cards, replicas, splits_evenly=splits_evenly, time_limit_s=0)
    start = time.process_time()
    ours = pack(demands, cards, replicas, splits_evenly=splits_evenly)
    seconds = time.process_time() - start
    figures = (ours.cards, f"{ours.lower_bound:.0f}", first_fit.cards, authors, f"{seconds:.2f}")
    print(f"{name:40}", *(f"{each:>10}" for each in figures), flush=True)
    return ours.cards, first_fit.cards


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else DATA
    if not (folder / "profiles.csv").exists():
        sys.exit(f"{folder} has no profiles.csv")
    table = InputFile.read(folder / "profiles.csv")
    files = [InputFile.read(folder / f"demand_{number}.csv") for number in range(1, 7)]
    scenarios = [read_demands(file, {})[0] for file in files]
    import_module("scipy.optimize")
    print_machine()
    print(" " * 40, *(f"{each:>10}" for each in ("GPUs", "bound", "first-fit", "authors", "s")))
    counts = [
        compare(f"scenario {number}", demands, *read_profiles(table, demands)[:2], False, authors)
        for number, (demands, authors) in enumerate(zip(scenarios, AUTHORS, strict=True), 1)
    ]
    demands = made_up_demands(scenarios, 200)
    cards, replicas, _ = read_profiles(table, demands)
    compare("200 services, MIG, unlike replicas", demands, cards, replicas, False)
    compare("200 services, MIG, even split", demands, cards, replicas, True)
    compare(
        "200 services, any shares, even split", demands, *with_any_shares(cards, replicas), True
    )
    for count in (10, 1_000_000):
        demands = [each.model_copy(update={"count": count}) for each in scenarios[3]]
        cards, replicas, _ = read_profiles(table, demands)
        compare(f"scenario 4, {count:,} copies of each", demands, cards, replicas, False)
    ours, first_fit = map(sum, zip(*counts, strict=True))
    print_ratio([ours], [first_fit])


if __name__ == "__main__":
    main()
