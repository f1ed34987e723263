"""From a DAG's params to a simulation that has yet to run, and from that to its sweep.

The simulators are imported late, since DAG parsing must not load Numba.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cotenant.errors import InputError
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.sweep import Simulation, Sweep
from cotenant.planning.table import InputFile
from cotenant.spec.burst_options import BurstOptions
from cotenant.spec.identity import IDEAL_MODE
from cotenant.spec.place_options import PlaceOptions
from cotenant.spec.sweep_params import PlaceParams, SweepRequest


class Sources(NamedTuple):
    # By the param and the name that it gives.
    file: Callable[[str, str], InputFile]
    site: Callable[[str], InputFile]
    # By the modes and the study.
    behaviours: Callable[[Sequence[str], str | None], Mapping[str, Behaviour]]


def plan_sweep(request: SweepRequest, sources: Sources) -> tuple[Simulation, Sweep]:
    """Reads and checks all the input. Of a cluster, it keeps only what may be stored."""
    params, modes = request.params, _measured(request.options.mode)
    if params.study and not modes:
        raise InputError("study needs a mode, whose behaviour it has measured")
    inputs = {
        param: [sources.file(param, name) for name in names]
        for param, names in params.files.items()
    }
    known = sources.behaviours(modes, params.study or None) if modes else {}
    settings = request.options.model_dump(mode="json") | {"study": params.study or None}
    planned = Simulation(params.kind, settings, inputs, [known[mode] for mode in modes], [])
    if isinstance(params, PlaceParams):
        live = {"site": [sources.site(params.site)]} if params.site else {}
        planned = replace(planned, inputs=_without_secrets(live | inputs))
    sweep = sweep_of(planned)
    return with_stranded(replace(planned, notes=sweep.notes)), sweep


def with_stranded(simulation: Simulation) -> Simulation:
    """A placement on a user's own cluster also says what is stranded there now."""
    if simulation.kind != "place" or simulation.stranded:
        return simulation
    from cotenant.planning.snapshot.replay import as_it_stands
    from cotenant.planning.snapshot.stranded import stranded

    files = as_it_stands(_cluster(simulation.inputs), simulation.inputs.get("pods", ()))
    return replace(simulation, stranded=stranded(files)._asdict()) if files else simulation


def sweep_of(planned: Simulation) -> Sweep:
    settings = {name: value for name, value in planned.settings.items() if name != "study"}
    behaviours = dict(zip(_measured(settings["mode"]), planned.behaviours, strict=True))
    inputs = planned.inputs
    if planned.kind == "burst":
        from cotenant.planning.burst.sweep import BurstSweep

        jobs = next(iter(inputs.get("jobs", ())), None)
        return BurstSweep(BurstOptions.parse(settings, "the stored settings"), jobs, behaviours)
    from cotenant.planning.placement.sweep import PlaceSweep

    options = PlaceOptions.parse(settings, "the stored settings")
    nodes = _cluster(inputs)
    return PlaceSweep(options, nodes, inputs.get("pods", [nodes]), behaviours)


def _measured(modes: Sequence[str]) -> list[str]:
    return [mode for mode in modes if mode != IDEAL_MODE]


def _cluster(inputs: Mapping[str, Sequence[InputFile]]) -> InputFile:
    from cotenant.planning.snapshot.files import joined

    first, *others = inputs.get("cluster") or inputs.get("site") or inputs["nodes"]
    return joined([first, *others]) if others else first


def _without_secrets(inputs: Mapping[str, Sequence[InputFile]]) -> dict[str, list[InputFile]]:
    """A pod's manifest may hold secrets."""
    from cotenant.planning.snapshot.files import joined, reduced

    return {
        param: [joined([file]) if param == "cluster" else reduced(file) for file in files]
        for param, files in inputs.items()
    }
