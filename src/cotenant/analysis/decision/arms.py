"""Groups a study's runs into arms, and its arms into scenarios: those that did the same work."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cotenant.analysis.decision.facts import FaultCell, Run, Study
from cotenant.spec.goal import Goal

ONLY_SCENARIO = "all"
_WORK = (
    *("suite", "model", "execution", "input_tokens", "output_tokens", "arrival", "burstiness"),
    *("dataset", "endpoint", "streaming"),
)
# Arms on other nodes, or with goals of their own, are not in one race either.
_APART = (*_WORK, "trace", "trace_max_tokens", "site", *Goal.model_fields)
# One tenant cannot have these, and is still the others' baseline.
_SHARED_WORK = ("models", "load_split")
# These say which points are measured, or how they are judged, and not what a point is.
_INCIDENTAL = frozenset({"seed", "concurrency", "rates", "search", "trials", *Goal.model_fields})
_INCIDENTAL |= {"faults", "victims", "fault_trials"}


@dataclass(frozen=True, eq=False)
class Arm:
    scenario: str
    name: str
    # Those that have points.
    runs: Sequence[Run]
    faults: Sequence[FaultCell]
    example: Run
    # With the runs that stored no point.
    deployments: int

    @property
    def mode(self) -> str:
        return self.example.mode

    @property
    def tenants(self) -> int | None:
        return self.example.tenants

    @property
    def loads(self) -> set[float]:
        return {point.load for run in self.runs for point in run.points}

    @property
    def variant(self) -> dict[str, Any]:
        """What it is, apart from the work that it was given."""
        run = self.example
        if run.origin == "imported":
            return {"arm": run.arm}
        apart = {*_APART, *_SHARED_WORK, *_INCIDENTAL}
        return {"mode": run.mode} | {k: v for k, v in run.settings.items() if k not in apart}

    @property
    def is_open_loop(self) -> bool:
        return any(p.get("concurrency") is None for run in self.runs for p in run.points)

    @property
    def labels(self) -> dict[str, Any]:
        """The columns with which every derived row begins."""
        return {
            "scenario": self.scenario,
            "arm": self.name,
            "mode": self.mode,
            "origin": self.example.origin,
            "device_kind": self.example.device_kind,
            "tenants": self.tenants,
        }


def group_arms(study: Study) -> list[Arm]:
    """Fault trials that name no work count in every scenario, for the arm of their own name."""
    order = study.arm_names
    runs = sorted(
        study.runs, key=lambda run: (order.index(run.arm), _scenario(run, _WORK), run.round)
    )
    working = [run for run in runs if run.points or _work(run.settings)]
    sharing = [run for run in working if run.tenants != 1]
    apart = _varying(working, _APART)
    varying = apart + _varying(sharing, _SHARED_WORK)
    groups: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in working:
        alike = (
            [each for each in sharing if _scenario(each, apart) == _scenario(run, apart)]
            if run.tenants == 1
            else []
        )
        for scenario in dict.fromkeys(_scenario(each, varying) for each in alike or [run]):
            groups[scenario, run.arm].append(run)
    scenarios = list(dict.fromkeys(scenario for scenario, _ in groups)) or [ONLY_SCENARIO]
    for run in (run for run in runs if not (run.points or _work(run.settings))):
        for scenario in scenarios:
            groups[scenario, run.arm].append(run)
    return [
        Arm(
            scenario,
            name,
            [run for run in own if run.points],
            [cell for run in own for cell in run.faults],
            own[0],
            len({run.round for run in own}),
        )
        for scenario in scenarios
        for (found, name), own in groups.items()
        if found == scenario
    ]


def essential_settings(run: Run) -> dict[str, Any]:
    """In an open loop, `concurrency` is no level but the size of the servers."""
    is_open = run.settings.get("arrival", "closed") != "closed"
    apart = _INCIDENTAL - {"concurrency"} if is_open else _INCIDENTAL
    return {key: value for key, value in run.settings.items() if key not in apart}


def by_scenario(arms: Iterable[Arm]) -> dict[str, list[Arm]]:
    groups = defaultdict(list)
    for arm in arms:
        groups[arm.scenario].append(arm)
    return dict(groups)


def _work(settings: Mapping[str, Any]) -> bool:
    return any(key in settings for key in _WORK)


def _varying(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({str(run.settings.get(key)) for run in runs}) > 1]


def _scenario(run: Run, varying: Sequence[str]) -> str:
    parts = [f"{key}={run.settings[key]}" for key in varying if run.settings.get(key) is not None]
    return ", ".join(parts) or ONLY_SCENARIO
