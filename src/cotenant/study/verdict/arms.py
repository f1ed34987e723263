"""Groups a study's runs into arms, and its arms into scenarios: those that did the same work.

The arms to which an arm is compared.

How the setups of runs differ, apart from their modes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cotenant.config.goal import Goal
from cotenant.config.params import is_param
from cotenant.study.verdict.facts import FaultCell, Run, Study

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


# Each of these can move a figure by more than a mode does.
_HARDWARE = ("gpu_product", "gpu_driver", "cpu_model")
_SOFTWARE = ("engine_version", "engine_image", "engine_tuning", "model_revision", "prefix_caching")
# Tools define and count their metrics differently.
_METHODS = ("load_tool",)
_CIRCUMSTANCES = ("node", "device", "load_node", "date", "kernel", "aiperf")
_OF_THE_MODE = frozenset({"tenants", "share", "percentiles"})


class Oddity(NamedTuple):
    text: str
    is_material: bool


def oddities(run: Run, peers: Sequence[Run]) -> Iterator[Oddity]:
    """Where its setup is not the most common among its peers. In a tie, none is."""
    # An arm with an engine or models of its own is meant to differ in those.
    alike = [peer for peer in peers if _served(peer) == _served(run)]
    for key in (*_HARDWARE, *_SOFTWARE, *_METHODS, *_CIRCUMSTANCES):
        counts = Counter(peer.setup.get(key) for peer in (alike if key in _SOFTWARE else peers))
        own = run.setup.get(key)
        rivals = [value for value, _ in counts.most_common() if value not in (own, None)]
        if own is not None and rivals and counts[rivals[0]] >= counts[own]:
            only_hosts = key == "cpu_model" and run.device_kind == "gpu"
            is_material = key not in _CIRCUMSTANCES and not only_hosts
            yield Oddity(f"{key} is {own}, and {rivals[0]} in other runs", is_material)


def _served(run: Run) -> object:
    return run.settings.get("engine"), run.settings.get("models")


def differences(runs: Sequence[Run], others: Sequence[Run]) -> list[str]:
    """Everything that is known of both sides and is not the same."""
    own, theirs = (
        {key: sorted(values) for key, values in arms_by_fact(side).items()}
        for side in (runs, others)
    )
    # A run without probes does not say so in its settings.
    if any(isinstance(run.settings.get("probes"), list) for run in (*runs, *others)):
        own, theirs = ({"probes": ["none"], **side} for side in (own, theirs))
    # Two modes may each have an option of one name, and need not share its default.
    both = [*runs, *others]
    options = _mode_options(both) if len({run.mode for run in both}) > 1 else set()
    return [
        f"{key}: {', '.join(own[key])} against {', '.join(theirs[key])}"
        for key in sorted(own.keys() & theirs.keys() - options)
        if own[key] != theirs[key]
    ]


def unintended_differences(runs: Sequence[Run]) -> dict[str, dict[str, list[str]]]:
    """Return each fact in which the runs differ, apart from their modes and mode options."""
    options = _mode_options(runs)
    facts = arms_by_fact(runs).items()
    return {key: values for key, values in facts if len(values) > 1 and key not in options}


def _mode_options(runs: Sequence[Run]) -> set[str]:
    measured = (run.settings for run in runs if run.origin == "measured")
    return {key for own in measured for key, value in own.items() if not is_param(key, value)}


def arms_by_fact(runs: Sequence[Run]) -> dict[str, dict[str, list[str]]]:
    """For each fact, the arms that had each value. What differs comes first, and files last."""
    facts: dict[str, dict[str, list[str]]] = {}
    for run in runs:
        for key, value in _described(run).items():
            if run.arm not in (arms := facts.setdefault(key, {}).setdefault(str(value), [])):
                arms.append(run.arm)
    return dict(
        sorted(facts.items(), key=lambda item: (len(item[1]) == 1, "/" in item[0], item[0]))
    )


def _described(run: Run) -> Mapping[str, Any]:
    known = {**essential_settings(run), **run.setup, "model": ", ".join(run.models) or None}
    known.pop("models", None)
    return {k: value for k, value in known.items() if k not in _OF_THE_MODE and value is not None}
