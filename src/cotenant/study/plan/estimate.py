"""Estimates how long a study will hold its devices, before it starts."""

from collections.abc import Sequence

from cotenant.benchmark.plan.estimate import Estimate, StartUp, estimate_run
from cotenant.common.text import duration
from cotenant.study.plan.build import Slot, StudyPlan


def estimate_study(
    study: StudyPlan, earlier: Sequence[StartUp] = ()
) -> list[tuple[Slot, Estimate]]:
    """Return each slot with its estimate, using the start-up times of `earlier` runs if any."""
    by_arm = {arm: estimate_run(plan, earlier) for arm, plan in study.plans.items()}
    by_search = {
        name: _longest_path([by_arm[arm] for _, arm in sorted(search.arms.items())])
        for name, search in study.searches.items()
    }
    return [(slot, by_search.get(slot.arm) or by_arm[slot.arm]) for slot in study.slots]


def describe_device_time(estimates: Sequence[Estimate]) -> str:
    """Sum up the device time of all these estimates in one line."""
    runs = sum(each.runs for each in estimates)
    time = duration(sum(each.device_s for each in estimates))
    known = sum(each.runs for each in estimates if each.from_earlier_runs)
    source = {0: "assumed", runs: "as in earlier runs"}.get(known, "partly assumed")
    bound = " if every search takes its longest" * any(each.is_upper_bound for each in estimates)
    return f"Device time: about {time} in {runs} run{'s' * (runs != 1)}{bound} (start-up {source})"


def _longest_path(counts: Sequence[Estimate]) -> Estimate:
    """Return the estimate of the longest bisection over these runs."""
    if len(counts) == 1:
        return counts[0]
    middle = (len(counts) - 1) // 2
    halves = [_longest_path(half) for half in (counts[:middle], counts[middle + 1 :]) if half]
    first, rest = counts[middle], max(halves, key=lambda half: half.device_s)
    return Estimate(
        runs=1 + max(half.runs for half in halves),
        start_up_s=first.start_up_s + rest.start_up_s,
        load_s=first.load_s + rest.load_s,
        faults_s=first.faults_s + rest.faults_s,
        wrap_up_s=first.wrap_up_s + rest.wrap_up_s,
        from_earlier_runs=first.from_earlier_runs and rest.from_earlier_runs,
        is_upper_bound=True,
    )
