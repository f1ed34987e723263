"""Turns AIPerf's export folders into the entries of one arm."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import UUID

from cotenant.analysis import service_level
from cotenant.analysis.aiperf_stretches import Stretch, files_of, points_among
from cotenant.analysis.aiperf_summary import Summary
from cotenant.analysis.point_values import PointValues, point_values
from cotenant.analysis.records import TenantLoad
from cotenant.analysis.sheets import Line
from cotenant.analysis.summary_values import summary_values
from cotenant.analysis.window import common_window
from cotenant.errors import InputError
from cotenant.exchange.entries import UNNAMED_DEVICE, Entry, Row, RunFacts, Source
from cotenant.exchange.labels import ASSUMED_GPU, device_kind_among, mode_of
from cotenant.exchange.table_cells import Cells
from cotenant.exchange.table_points import LOADS, stated_level
from cotenant.exchange.tidy_tables import run_facts
from cotenant.spec.goal import Goal

_ARRIVALS = {"concurrency": "closed", "fixed_schedule": "trace", "gamma": "bursty"}
# Of a tenant's time. Up to here, it is only the edge of a neighbour's earlier or later phase.
_MAX_STRAY_OVERLAP = 0.05


def read_folders(
    exports: Mapping[str, Path], given: Row, slo: Row, phase: str | None = None
) -> Source:
    """`exports` are by their tenants' names, and `given` beats what they say."""
    groups = points_among(exports, phase)
    kept = {tenant: _kept_as(folder) for tenant, folder in exports.items()}
    entries, trials = [], Counter[UUID]()
    for number, group in enumerate(groups, start=1):
        files = {name: path for each in group for name, path in kept[each.tenant].items()}
        entry = _entry(number, group, given, slo)
        flags = _stray_flags(
            group, [each for other in groups if other is not group for each in other]
        )
        point: Row = entry.point or {}
        place = entry.key(UUID(int=0))
        point |= {"trial": point["trial"] + trials[place], "flags": point["flags"] | flags}
        trials[place] += 1
        entries.append(replace(entry, files=files, cells={**entry.cells, "artifacts": [*files]}))
    notes = [
        f"{entry.what}: {', '.join(entry.cells['phases'])}"
        + ("" if entry.loads else "; from summaries alone, so with no common window")
        for entry in entries
    ]
    if "device_kind" not in given and not device_kind_among([entries[0].run.mode]):
        notes.append(ASSUMED_GPU)
    folders = {tenant: str(Path(min(files, key=len)).parent) for tenant, files in kept.items()}
    numbers = [f"{key} {given[key]}" for key in ("round", "trial") if key in given]
    labels = [given.get("arm") or given.get("mode"), *numbers, phase]
    tops = ", ".join(sorted({tenant.partition("/")[0] for tenant in exports}))
    name = f"{tops:.200} ({', '.join(filter(None, labels))})".removesuffix(" ()")
    options = {"given": given, "slo": slo, "phase": phase, "folders": folders}
    return Source(name, "aiperf", entries, options, notes=notes)


def _kept_as(folder: Path) -> dict[str, Path]:
    """Named after their contents, so that no later import can overwrite them."""
    digest, paths = hashlib.sha256(), files_of(folder)
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    home = f"imported/{digest.hexdigest()[:16]}"
    return {f"{home}/{path.relative_to(folder).as_posix()}": path for path in paths}


def _entry(number: int, group: Sequence[Stretch], given: Row, slo: Row) -> Entry:
    if given.get("tenants", len(group)) != len(group):
        names = ", ".join(each.tenant for each in group)
        raise InputError(f"tenants is {given['tenants']}, but those that ran together are {names}")
    loads = [each.load for each in group if each.load]
    loads = loads if len(loads) == len(group) else []
    offered = [_offered(each) for each in group]
    if loads:
        point, tenants = _from_records(loads, offered, Goal.among(slo))
    else:
        point, tenants = summary_values(group)
    source = ", ".join(each.tenant for each in group)
    cells = Cells(source, Line(0, {}), _described(group) | given | _level(source, offered, given))
    level = stated_level(cells)
    place = {"device": given.get("device", UNNAMED_DEVICE), "trial": given.get("trial", 1)}
    return Entry(
        number,
        {"phases": {each.tenant: each.phase for each in group}},
        _run(group, cells, slo | ({} if level["concurrency"] else {"arrival": level["arrival"]})),
        point | level | place,
        tenant_points=[
            tenants[each.tenant]
            | {name: own.get(name) for name in ("concurrency", "request_rate_per_s")}
            | {"model": _model(each)}
            for each, own in zip(group, offered, strict=True)
        ],
        loads=loads,
    )


def _from_records(loads: Sequence[TenantLoad], offered: Sequence[Row], goal: Goal) -> PointValues:
    values = point_values(loads, goal=goal)
    # An open loop's tenants get what they ask for, and the export does not say how much that is.
    parts = [own.get("concurrency") or 0 for own in offered]
    fairness = service_level.fairness(loads, common_window(loads), parts) if all(parts) else None
    return values._replace(point=values.point | {"fairness": fairness})


def _offered(stretch: Stretch) -> Row:
    """The load that was put on one tenant; empty if its export does not say."""
    phase = stretch.configured
    arrival = _ARRIVALS.get(phase.type or "", phase.type)
    if arrival == "closed":
        return {"arrival": arrival, "concurrency": phase.concurrency or 1}
    if arrival == "bursty" and (phase.smoothness or 1) >= 1:
        arrival = "poisson" if (phase.smoothness or 1) == 1 else "gamma"
    rate = phase.rate
    if arrival == "trace" and stretch.load:
        starts = stretch.load.measured.start_ns / 1e9
        sending_s = float(starts.max() - starts.min())
        rate = float(f"{(len(starts) - 1) / sending_s:.3g}") if sending_s else None
    return {"arrival": arrival, "request_rate_per_s": rate} if arrival and rate else {}


def _level(source: str, offered: Sequence[Row], given: Row) -> Row:
    is_given = any(name in given for name in LOADS)
    if not all(offered):
        if is_given:
            return {}
        raise InputError(
            f"{source}: no summary tells the load; give the whole device's, with "
            "--set concurrency=N or --set request_rate_per_s=R"
        )
    if is_given:
        raise InputError(f"{source}: the load cannot be set, since AIPerf's summary states it")
    if len(arrivals := sorted({own["arrival"] for own in offered})) > 1:
        raise InputError(f"{source}: a point cannot mix the arrivals {' and '.join(arrivals)}")
    name = "concurrency" if arrivals == ["closed"] else "request_rate_per_s"
    return {"arrival": arrivals[0], name: round(sum(own[name] for own in offered), 9)}


def _described(group: Sequence[Stretch]) -> Row:
    prompts = [(each.export or Summary()).input_config.prompts for each in group]
    lengths = {
        "input_tokens": [each.isl and each.isl.mean and round(each.isl.mean) for each in prompts],
        "output_tokens": [each.osl and each.osl.mean and round(each.osl.mean) for each in prompts],
    }
    return {
        "tenants": len(group),
        "model": _together([_model(each) for each in group]),
        **{name: _together(values) for name, values in lengths.items()},
    }


def _together(values: Sequence[Any]) -> Any:
    """Unequal tenants' values are listed, so that their work is never taken for another's."""
    if None in values:
        return None
    return values[0] if len(set(values)) == 1 else " + ".join(map(str, sorted(values)))


def _model(stretch: Stretch) -> str | None:
    models = (stretch.export or Summary()).input_config.models.items
    return " + ".join(model.name.replace("\0", "") for model in models) or None


def _run(group: Sequence[Stretch], cells: Cells, settings: Row) -> RunFacts:
    unnamed = f"{len(group)}_tenant{'s' * (len(group) > 1)}"
    arm = cells.get("arm") or cells.get("mode") or unnamed
    lengths = {"isl": cells.get("input_tokens"), "osl": cells.get("output_tokens")}
    named = replace(cells, values={**cells.values, **lengths, "arm": arm})
    kind = device_kind_among([mode_of(cells.get("mode") or arm)])
    facts = run_facts(named, kind, settings)
    version = _together([each.export and each.export.aiperf_version for each in group])
    return replace(facts, versions=facts.versions | ({"aiperf": version} if version else {}))


def _stray_flags(group: Sequence[Stretch], others: Sequence[Stretch]) -> dict[str, str]:
    reasons = [
        f"{own.tenant}: for {own.seconds_with(other) / own.length_s:.0%} of its load, "
        f"{other.tenant} ran {other.phase} of another point"
        for own in group
        for other in others
        if own.seconds_with(other) > _MAX_STRAY_OVERLAP * own.length_s
    ]
    return {"stray_load": "; ".join(reasons)} if reasons else {}
