"""Shows where FGD's lead comes from, and whether leastwaste beats it.

Run it with: ./run bench placement-policies [FOLDER]
leastwaste was tuned on the list `default` alone, with seeds below 1000. The ratio is of its
mean allocation at 100% to FGD's, over the other lists.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import stats

from benchmarks.comparison import print_ratio
from benchmarks.placement_trace import trace_folder, trace_scenario
from cotenant.planning.placement.model import Floats
from cotenant.planning.placement.policies import HIGHEST_SCORE, Weights
from cotenant.planning.placement.scenario import QUOTED_PCTS, Policy, Scenario, curve_of
from cotenant.reporting.formats import print_table

SEEDS = range(1000, 1030)
LISTS = ("default", "gpuspec33", "gpushare100", "multigpu50")
RIVALS = {
    "fgd, fine scores": Policy("fgd", fgd_steps=HIGHEST_SCORE),
    "fgd, random ties": Policy("fgd", has_random_ties=True),
    "fgd, both": Policy("fgd", fgd_steps=HIGHEST_SCORE, has_random_ties=True),
    "bestfit": Policy("bestfit"),
    "leastwaste": Policy("leastwaste"),
    "leastwaste, random ties": Policy("leastwaste", has_random_ties=True),
    "leastwaste, no scarcity": Policy("leastwaste", weights=Weights(scarcity=0.0)),
}


def allocations(scenario: Scenario, policy: Policy) -> Floats:
    """Return the allocation in percent, as a matrix of quoted loads by seeds."""

    def one(seed: int) -> list[float]:
        curve = curve_of(scenario, scenario.run(policy, seed))
        return [curve[pct]["allocation_pct"] for pct in QUOTED_PCTS]

    with ThreadPoolExecutor(4) as pool:
        return np.array(list(pool.map(one, SEEDS))).T


def against(ours: Floats, theirs: Floats) -> str:
    """Return the mean difference with its paired 95% interval, as text."""
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    return f"{(ours - theirs).mean():+.2f} ({low:+.2f} to {high:+.2f})"


def main() -> None:
    folder, rows = trace_folder(__doc__), []
    for name in LISTS:
        scenario = trace_scenario(folder, name)
        fgd = allocations(scenario, Policy("fgd"))
        rows.append([name, "fgd", *fgd.mean(axis=1), None, None])
        for label, policy in RIVALS.items():
            found = allocations(scenario, policy)
            rows.append([name, label, *found.mean(axis=1), *map(against, found, fgd)])
    print(f"Simulated allocation in %, and its 95% interval against fgd; {len(SEEDS)} paired seeds")
    columns = [f"{what} at {pct}%" for what in ("mean", "gain") for pct in QUOTED_PCTS]
    print_table(["pod list", "policy", *columns], rows, 2)
    ours, theirs = (
        np.mean([row[2] for row in rows if row[1] == policy and row[0] != "default"])
        for policy in ("leastwaste", "fgd")
    )
    print_ratio([ours], [theirs])


if __name__ == "__main__":
    main()
