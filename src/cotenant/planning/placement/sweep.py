"""Every pod list under every mode and policy, several times over."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import PurePath

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.config.identity import IDEAL_MODE
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.placement import inputs as checks
from cotenant.planning.placement.curves import curve_of, figures_of
from cotenant.planning.placement.inputs import read_inputs
from cotenant.planning.placement.options import PlaceOptions
from cotenant.planning.placement.scenario import Policy, Scenario
from cotenant.planning.sweep import Outcome, Row


class PlaceSweep:
    def __init__(
        self,
        options: PlaceOptions,
        nodes: InputFile,
        pods: Sequence[InputFile],
        behaviours: Mapping[str, Behaviour],
    ) -> None:
        runs_each = len(options.policy) * options.repeats
        if (count := len(pods) * len(options.mode) * runs_each) > checks.MAX_CASES:
            raise InputError(
                f"{count:,} runs (pod lists x modes x policies x repeats) are past the limit of "
                f"{checks.MAX_CASES:,}"
            )
        cluster, lists = read_inputs(nodes, pods)
        checks.check_nodes(cluster, nodes.name)
        # For the user to read, such as the pods that can never be placed.
        self.notes = [
            note for each in lists for note in (*each.notes, *checks.check_pods(cluster, each))
        ]
        self._scenarios: dict[tuple[str, str], Scenario] = {}
        effort = 0.0
        labelled = zip(_labels([each.source for each in lists]), lists, strict=True)
        for (label, listed), mode in product(labelled, options.mode):
            behaviour = None if mode == IDEAL_MODE else behaviours[mode]
            scenario = self._scenarios[label, mode] = Scenario(cluster, listed.pods, behaviour)
            effort += runs_each * checks.estimate_effort(scenario, listed.source)
        if effort > checks.MAX_SWEEP_EFFORT:
            raise InputError(
                f"this sweep is {effort / checks.MAX_SWEEP_EFFORT:.1f} times the limit on work; "
                "ask for fewer repeats, policies, modes or pod lists"
            )
        self.cases: Sequence[Row] = [
            {"pods": label, "mode": mode, "policy": policy, "repeat": n, "seed": options.seed + n}
            for (label, mode), policy, n in product(
                self._scenarios, options.policy, range(options.repeats)
            )
        ]

    def run(self, case: int) -> Outcome:
        settings = self.cases[case]
        scenario = self._scenarios[settings["pods"], settings["mode"]]
        curve = curve_of(scenario, scenario.run(Policy(settings["policy"]), settings["seed"]))
        return Outcome(settings, figures_of(curve), curve)


def _labels(sources: list[str]) -> list[str]:
    """Files go by their own names, unless two have the same."""
    if not sources:
        raise InputError("a pod list is needed")
    if twice := [source for source in sources if sources.count(source) > 1]:
        raise InputError(f"the pod list {twice[0]} is given twice")
    names = [PurePath(source).name for source in sources]
    return names if len(set(names)) == len(names) else sources
