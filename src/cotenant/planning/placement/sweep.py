"""The placement sweep, which runs every pod list under every mode and policy, with repeats."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import PurePath

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.config.identity import IDEAL_MODE
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.placement.curves import curve_of, figures_of
from cotenant.planning.placement.inputs import (
    MAX_CASES,
    MAX_SWEEP_EFFORT,
    check_nodes,
    check_pods,
    estimate_effort,
    read_inputs,
)
from cotenant.planning.placement.options import PlaceOptions
from cotenant.planning.placement.scenario import Policy, Scenario
from cotenant.planning.sweep import Outcome, Row


class PlaceSweep:
    """The grid of a placement sweep. Constructing it reads and validates all the input."""

    def __init__(
        self,
        options: PlaceOptions,
        nodes: InputFile,
        pods: Sequence[InputFile],
        behaviours: Mapping[str, Behaviour],
    ) -> None:
        runs_per_scenario = len(options.policy) * options.repeats
        if (count := len(pods) * len(options.mode) * runs_per_scenario) > MAX_CASES:
            raise InputError(
                f"{count:,} runs (pod lists x modes x policies x repeats) are past the limit of "
                f"{MAX_CASES:,}"
            )
        cluster, lists = read_inputs(nodes, pods)
        check_nodes(cluster, nodes.name)
        # Sentences for the user, such as on the pods that can never be placed.
        self.notes = [
            note for pod_list in lists for note in (*pod_list.notes, *check_pods(cluster, pod_list))
        ]
        self._scenarios: dict[tuple[str, str], Scenario] = {}
        effort = 0.0
        labelled = zip(_labels([pod_list.source for pod_list in lists]), lists, strict=True)
        for (label, listed), mode in product(labelled, options.mode):
            behaviour = None if mode == IDEAL_MODE else behaviours[mode]
            scenario = self._scenarios[label, mode] = Scenario(cluster, listed.pods, behaviour)
            effort += runs_per_scenario * estimate_effort(scenario, listed.source)
        if effort > MAX_SWEEP_EFFORT:
            raise InputError(
                f"this sweep is {effort / MAX_SWEEP_EFFORT:.1f} times the limit on work; "
                "ask for fewer repeats, policies, modes or pod lists"
            )
        self.cases: Sequence[Row] = [
            {"pods": label, "mode": mode, "policy": policy, "repeat": n, "seed": options.seed + n}
            for (label, mode), policy, n in product(
                self._scenarios, options.policy, range(options.repeats)
            )
        ]

    def run(self, case: int) -> Outcome:
        """Simulate one case, and return its metrics and its curve."""
        settings = self.cases[case]
        scenario = self._scenarios[settings["pods"], settings["mode"]]
        curve = curve_of(scenario, scenario.run(Policy(settings["policy"]), settings["seed"]))
        return Outcome(settings, figures_of(curve), curve)


def _labels(sources: list[str]) -> list[str]:
    """Return a label for each pod list: its file name, or its path if two file names are equal."""
    if not sources:
        raise InputError("a pod list is needed")
    if twice := [source for source in sources if sources.count(source) > 1]:
        raise InputError(f"the pod list {twice[0]} is given twice")
    names = [PurePath(source).name for source in sources]
    return names if len(set(names)) == len(names) else sources
