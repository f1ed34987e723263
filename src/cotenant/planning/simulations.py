"""Build a simulation from a sweep DAG's params, and turn a simulation into rows.

The rows are what the warehouse stores. A report of an unsaved simulation is made from them too.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.common.validation import canonical
from cotenant.config.identity import IDEAL_MODE
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.params import PlaceParams, SweepRequest
from cotenant.planning.placement.options import PlaceOptions
from cotenant.planning.placement.replay import current_cluster_files
from cotenant.planning.queueing.options import BurstOptions
from cotenant.planning.stranded.analysis import stranded
from cotenant.planning.stranded.files import merge_snapshots, reduce_snapshot
from cotenant.planning.sweep import Outcome, Simulation, Sweep
from cotenant.warehouse.reading import Row


class Sources(NamedTuple):
    """The callbacks through which `plan_sweep` reads files, clusters and measurements."""

    # Reads a file, given the param that names it and the name.
    file: Callable[[str, str], InputFile]
    # Takes a snapshot of a site's live cluster.
    site: Callable[[str], InputFile]
    # Reads the measured behaviour of some modes, given the modes and the study.
    behaviours: Callable[[Sequence[str], str | None], Mapping[str, Behaviour]]


def plan_sweep(request: SweepRequest, sources: Sources) -> tuple[Simulation, Sweep]:
    """Read and validate a sweep DAG's input, and return the simulation with its grid of cases.

    No case is run yet. A cluster's objects are reduced to the fields that are safe to store.
    """
    params, modes = request.params, _measured_modes(request.options.mode)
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
    """Add an analysis of the idle GPUs that pods cannot use to a placement simulation.

    That needs a snapshot of the user's own cluster. Any other simulation is returned unchanged.
    """
    if simulation.kind != "place" or simulation.stranded:
        return simulation

    files = current_cluster_files(
        _cluster_file(simulation.inputs), simulation.inputs.get("pods", ())
    )
    return replace(simulation, stranded=stranded(files)._asdict()) if files else simulation


def sweep_of(planned: Simulation) -> Sweep:
    """Build the sweep that runs a planned simulation's cases."""
    settings = {name: value for name, value in planned.settings.items() if name != "study"}
    behaviours = dict(zip(_measured_modes(settings["mode"]), planned.behaviours, strict=True))
    inputs = planned.inputs
    # The simulators are imported here because they load Numba, which reports do not need.
    if planned.kind == "burst":
        from cotenant.planning.queueing.sweep import BurstSweep

        jobs = next(iter(inputs.get("jobs", ())), None)
        return BurstSweep(BurstOptions.parse(settings, "the stored settings"), jobs, behaviours)
    from cotenant.planning.placement.sweep import PlaceSweep

    options = PlaceOptions.parse(settings, "the stored settings")
    nodes = _cluster_file(inputs)
    return PlaceSweep(options, nodes, inputs.get("pods", [nodes]), behaviours)


def _measured_modes(modes: Sequence[str]) -> list[str]:
    """Return all the modes but `ideal`, in which sharing is free and needs no measurement."""
    return [mode for mode in modes if mode != IDEAL_MODE]


def _cluster_file(inputs: Mapping[str, Sequence[InputFile]]) -> InputFile:
    """Return the one file that describes the nodes, joining several saved files if need be."""

    first, *others = inputs.get("cluster") or inputs.get("site") or inputs["nodes"]
    return merge_snapshots([first, *others]) if others else first


def _without_secrets(inputs: Mapping[str, Sequence[InputFile]]) -> dict[str, list[InputFile]]:
    """Reduce saved Kubernetes objects to the fields that are read, since pods may hold secrets."""

    return {
        param: [
            merge_snapshots([file]) if param == "cluster" else reduce_snapshot(file)
            for file in files
        ]
        for param, files in inputs.items()
    }


def simulation_record(simulation: Simulation) -> Row:
    """Return the simulation's row for the table `simulations`."""
    behaviours = simulation.behaviours
    run_ids = [
        *(run_id for behaviour in behaviours for run_id in behaviour.run_ids),
        *(
            run_id
            for outcome in simulation.outcomes
            for run_id in outcome.figures.get("run_ids") or ()
        ),
    ]
    kinds = {behaviour.device_kind for behaviour in behaviours}
    kinds |= {outcome.settings.get("device_kind", "gpu") for outcome in simulation.outcomes}
    return {
        "kind": simulation.kind,
        "device_kind": "cpu" if "cpu" in kinds else "gpu",
        "settings": _storable(simulation.settings),
        "behaviours": [_storable(behaviour.model_dump(mode="json")) for behaviour in behaviours],
        "run_ids": sorted(set(map(str, run_ids))),
        "notes": _storable(simulation.notes),
        "stranded": _storable(simulation.stranded),
    }


def input_records(simulation: Simulation) -> list[Row]:
    """Return a row for each input file, with its checksum and size but not its content."""
    files = [(param, file) for param, given in simulation.inputs.items() for file in given]
    return [
        {
            "position": position,
            "param": param,
            "name": _storable(file.name),
            "sha256": hashlib.sha256(file.content).hexdigest(),
            "size_bytes": len(file.content),
        }
        for position, (param, file) in enumerate(files, start=1)
    ]


def case_record(simulation: Simulation, case: int, outcome: Outcome) -> Row:
    """Return one case's row for the table `simulation_cases`."""
    return {
        "case_number": case,
        "kind": simulation.kind,
        "device_kind": _device_kind(outcome.settings, simulation.behaviours),
        **_storable(outcome._asdict()),
    }


def case_records(simulation: Simulation) -> list[Row]:
    return [case_record(simulation, *outcome) for outcome in enumerate(simulation.outcomes)]


def _device_kind(settings: Mapping[str, Any], behaviours: Sequence[Behaviour]) -> str:
    """Return "cpu" if any measurement behind a simulated case ran on CPU cores, or else "gpu"."""
    if stated := settings.get("device_kind"):
        return str(stated)
    if (mode := canonical(settings.get("mode"))) == IDEAL_MODE:
        return "gpu"
    relevant = [
        behaviour for behaviour in behaviours if canonical(behaviour.mode) == mode
    ] or behaviours
    return "cpu" if any(behaviour.device_kind == "cpu" for behaviour in relevant) else "gpu"


def _storable(value: Any) -> Any:
    """Replace what Postgres's JSON cannot hold: NaN, infinity, NUL and lone surrogates."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return value.encode(errors="replace").decode().replace("\0", "?")
    if isinstance(value, Mapping):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return value
