"""Turns a load tool's results into the entries of one arm, keeping unlike workloads apart."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import Line
from cotenant.config.goal import Goal
from cotenant.config.levels import level_of
from cotenant.exchange.entries import UNNAMED_DEVICE, Entry, Lengths, Row, RunFacts
from cotenant.exchange.importers.columns import Cells, device_kind_among, mode_of
from cotenant.exchange.importers.tables import LOADS, run_facts, stated_level
from cotenant.exchange.tools.point_values import ResultValues, result_values
from cotenant.exchange.tools.results import AskedLoad, ToolResult, label

# Mean lengths up to this ratio are one workload. Samples of a dataset that is named may differ
# widely; where none is named, the lengths are all that tells workloads apart.
SAME_LENGTH_OF_NAMED_DATA = 1.5
SAME_LENGTH = 1.05
# A chat template or an end token may add this many tokens.
_SPARE_TOKENS = 2
_LENGTHS = ("input_tokens", "output_tokens")
# A fraction of a tenant's time. A smaller overlap is only the edge of a neighbour's other phase.
_MAX_STRAY_OVERLAP = 0.05


class Draft(NamedTuple):
    """An entry whose lengths and trial still depend on the other entries of its study."""

    entry: Entry
    # The lengths that are measured means, and the ratio within which others count as the same.
    measured: list[str]
    tolerance: float
    labels: Mapping[str, str]
    notes: list[str]


def draft_entry(
    number: int,
    group: Sequence[ToolResult],
    given: Row,
    slo: Row,
    files: Mapping[str, Path],
    checks_load: bool = True,
) -> Draft:
    """Make the draft of one point from its tenants' results. `given` overrides what they state."""
    source = ", ".join(each.tenant for each in group)
    if given.get("tenants", len(group)) != len(group):
        raise InputError(f"tenants is {given['tenants']}, but those that ran together are {source}")
    is_given = any(name in given for name in LOADS)
    if is_given and all(each.asked for each in group):
        raise InputError(f"{source}: the load cannot be set, since the result states it")
    checked = [_with_given_load(group[0], given)] if checks_load and len(group) == 1 else group
    values = result_values(checked, Goal.from_settings(slo))
    offered = {} if is_given else _level(source, group, values.offered)
    described, measured = _describe_workload(group, values)
    cells = Cells(source, Line(0, {}), described | given | offered)
    level = stated_level(cells)
    place = {"device": given.get("device", UNNAMED_DEVICE), "trial": given.get("trial", 1)}
    arrivals = {"arrival": level["arrival"], "burstiness": offered.get("burstiness")}
    loads = [each.load for each in group if each.load]
    entry = Entry(
        number,
        {"phases": {each.tenant: each.phase for each in group}, "artifacts": [*files]},
        _run(group, cells, slo | ({} if level["concurrency"] else arrivals)),
        values.point | level | place,
        tenant_points=[
            values.tenants[each.tenant]
            | {name: offer.get(name) for name in ("concurrency", "request_rate_per_s")}
            | {"model": each.workload.model}
            for each, offer in zip(group, values.offered, strict=True)
        ],
        loads=loads if len(loads) == len(group) else [],
        files=files,
    )
    is_named = all(each.workload.identifies_prompts for each in group)
    return Draft(
        entry,
        [name for name in measured if name not in given],
        SAME_LENGTH_OF_NAMED_DATA if is_named else SAME_LENGTH,
        {name: _combined([each.labels.get(name) for each in group]) for name in group[0].labels},
        values.notes,
    )


def stray_flags(group: Sequence[ToolResult], others: Sequence[ToolResult]) -> dict[str, str]:
    """Flag a point whose tenants shared the device with the load of another point."""
    reasons = [
        f"{result.tenant}: for {result.seconds_with(other) / result.length_s:.0%} of its load, "
        f"{other.tenant} ran {other.phase} of another point"
        for result in group
        for other in others
        if result.seconds_with(other) > _MAX_STRAY_OVERLAP * result.length_s
    ]
    return {"stray_load": "; ".join(reasons)} if reasons else {}


def finish_entries(drafts: Sequence[Draft], known: Sequence[Lengths]) -> list[Entry]:
    """Give runs of one workload the same lengths, and number the repeats of a point as trials."""
    entries = list(_with_shared_lengths(drafts, list(known)))
    entries = list(_split_arms_by_label(entries, [each.labels for each in drafts]))
    trials, numbered = Counter[UUID](), []
    for entry in entries:
        point, place = entry.point or {}, entry.key(UUID(int=0))
        numbered.append(replace(entry, point=point | {"trial": point["trial"] + trials[place]}))
        trials[place] += 1
    return numbered


def _with_shared_lengths(drafts: Sequence[Draft], known: list[Lengths]) -> Iterator[Entry]:
    """Replace each measured mean length by a close one in `known`, or else add it to `known`."""
    for draft in drafts:
        run = draft.entry.run
        lengths = Lengths(*map(run.settings.get, Lengths._fields))
        if not (shared := next((each for each in known if _are_close(draft, lengths, each)), None)):
            known.append(shared := lengths)
        settings = run.settings | {name: getattr(shared, name) for name in draft.measured}
        yield replace(draft.entry, run=replace(run, settings=settings))


def _are_close(draft: Draft, lengths: Lengths, other: Lengths) -> bool:
    """Tell whether two sets of lengths are one workload. Only measured means may differ."""
    for name, ours, theirs in zip(Lengths._fields, lengths, other, strict=True):
        if name in draft.measured and isinstance(ours, int) and isinstance(theirs, int):
            if not _is_within(ours, theirs, draft.tolerance):
                return False
        elif ours != theirs:
            return False
    return True


def _is_within(one: int, other: int, ratio: float) -> bool:
    return max(one, other) <= ratio * min(one, other) + _SPARE_TOKENS


def _split_arms_by_label(
    entries: Sequence[Entry], labels: Sequence[Mapping[str, str]]
) -> Iterator[Entry]:
    """Split results of one workload and load into arms, by the user's labels that differ."""
    labels_by_point = defaultdict(list)
    for entry, entry_labels in zip(entries, labels, strict=True):
        labels_by_point[entry.key(UUID(int=0))].append(entry_labels)
    differing = {
        name
        for alike in labels_by_point.values()
        for name in set[str]().union(*alike)
        if len({entry_labels.get(name) for entry_labels in alike}) > 1
    }
    for entry, entry_labels in zip(entries, labels, strict=True):
        words = [
            f"{name}={entry_labels[name]}" for name in sorted(differing) if entry_labels.get(name)
        ]
        arm = label(" ".join([entry.run.arm, *words])) if words else entry.run.arm
        yield replace(entry, run=replace(entry.run, arm=arm))


def _with_given_load(result: ToolResult, given: Row) -> ToolResult:
    """Return the result with the load that the user states, so that the load is checked too."""
    if result.asked or not any(name in given for name in LOADS):
        return result
    level = stated_level(Cells(result.tenant, Line(0, {}), given))
    rate = None if level["concurrency"] else level["load"]
    return replace(result, asked=AskedLoad(level["arrival"], level["concurrency"], rate))


def _level(source: str, group: Sequence[ToolResult], offered: Sequence[Row]) -> Row:
    """Return the device's load, which is that of its tenants together."""
    if not all(offered):
        raise InputError(
            f"{source}: no summary tells the load; give the whole device's, with "
            "--set concurrency=N or --set request_rate_per_s=R"
        )
    if len(arrivals := sorted({offer["arrival"] for offer in offered})) > 1:
        raise InputError(f"{source}: a point cannot mix the arrivals {' and '.join(arrivals)}")
    if arrivals == ["closed"]:
        return {"arrival": "closed", "concurrency": sum(offer["concurrency"] for offer in offered)}
    rate = round(sum(offer["request_rate_per_s"] for offer in offered), 9)
    # Our own open loops send a whole number of requests to each tenant.
    first = group[0]
    if (level := level_of(first.phase)) and first.load and first.load.phase.is_open:
        is_whole_device = abs(level.load - rate) * (first.load.phase.duration_s or 0) <= len(group)
        rate = level.load if is_whole_device else rate
    shapes = {offer["burstiness"] for offer in offered}
    burstiness = shapes.pop() if len(shapes) == 1 else None
    return {"arrival": arrivals[0], "request_rate_per_s": rate, "burstiness": burstiness}


def _describe_workload(group: Sequence[ToolResult], values: ResultValues) -> tuple[Row, list[str]]:
    """Return what the results say of their workload, and which of its lengths are measured."""
    workloads = [each.workload for each in group]
    datasets = [each.dataset for each in workloads]
    described = {
        "tenants": len(group),
        **{name: _combined([getattr(w, name) for w in workloads]) for name in ("model", *_LENGTHS)},
        "dataset": _combined([each or "synthetic" for each in datasets]) if any(datasets) else None,
        "endpoint": _combined([each.endpoint or "chat" for each in workloads]),
        "streaming": values.is_streamed,
    }
    point, means = values.point, {}
    for name in _LENGTHS:
        if not (point["requests"] and point[name]):
            continue
        mean, stated = round(point[name] / point["requests"]), described[name]
        # A stated length of replies may be only a limit. A chat template lengthens prompts.
        is_contradicted = (
            name == "output_tokens"
            and isinstance(stated, int)
            and not _is_within(mean, stated, SAME_LENGTH_OF_NAMED_DATA)
            and "short_outputs" not in point["flags"]
        )
        if stated is None or is_contradicted:
            means[name] = mean
    return described | means, list(means)


def _combined(values: Sequence[Any]) -> Any:
    """Return the tenants' common value, or their values joined by `+`, or None if one has none.

    Listing unequal values keeps their workload from being taken for another.
    """
    if None in values:
        return None
    return values[0] if len(set(values)) == 1 else " + ".join(map(str, sorted(values)))


def _run(group: Sequence[ToolResult], cells: Cells, settings: Row) -> RunFacts:
    """Return the description of the tenants' run. An unnamed arm is named after their number."""
    unnamed = f"{len(group)}_tenant{'s' * (len(group) > 1)}"
    arm = cells.get("arm") or cells.get("mode") or unnamed
    lengths = {"isl": cells.get("input_tokens"), "osl": cells.get("output_tokens")}
    named = replace(cells, values={**cells.values, **lengths, "arm": arm})
    kind = device_kind_among([mode_of(cells.get("mode") or arm)])
    facts = run_facts(named, kind, settings)
    versions = {
        name: _combined([each.versions.get(name) for each in group]) for name in group[0].versions
    }
    return replace(facts, versions=facts.versions | {k: v for k, v in versions.items() if v})
