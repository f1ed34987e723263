"""The arms to which an arm is compared."""

from collections.abc import Sequence

from cotenant.analysis.decision.arms import Arm
from cotenant.analysis.decision.facts import Study

# Two engines with no sharing layer: against it, a ratio shows what the layer itself costs.
_NATIVE_PAIR = "native_pair"


def baseline_names(study: Study) -> list[str]:
    if chosen := study.settings.get("baseline"):
        return list(chosen)
    # A search for the most tenants lists arms that it never runs.
    modes = {run.arm: run.mode for run in study.runs if run.points}
    ran = [name for name in study.arm_names if name in modes]
    return list(dict.fromkeys([*ran[:1], *[n for n in ran if modes[n] == _NATIVE_PAIR][:1]]))


def baselines_of(arm: Arm, arms: Sequence[Arm], names: Sequence[str]) -> list[Arm]:
    """An arm that is a baseline itself is among them."""
    named = (next((each for each in arms if each.name == name), None) for name in names)
    return list(dict.fromkeys(_twin(each, arm, arms) for each in named if each))


def _twin(named: Arm, arm: Arm, arms: Sequence[Arm]) -> Arm:
    """The baseline's like in the arm's own scenario, or failing that the baseline itself."""
    peers = [each for each in arms if each.scenario == arm.scenario]
    twins = [each for each in peers if each.variant == named.variant]
    if arm.example.settings.get("site") != named.example.settings.get("site"):
        # The site's control, whose own ratio to the baseline shows how the nodes differ.
        controls = [p for p in peers if (p.mode, p.tenants) == (named.mode, named.tenants)]
        twins = [each for each in twins or controls if each is not arm]
    return min(
        twins,
        key=lambda each: (not each.loads & arm.loads, each.name != named.name),
        default=named,
    )
