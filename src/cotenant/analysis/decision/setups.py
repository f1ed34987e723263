"""How the setups of runs differ, apart from their modes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cotenant.analysis.decision.arms import essential_settings
from cotenant.analysis.decision.facts import Run

# Each of these can move a figure by more than a mode does.
_HARDWARE = ("gpu_product", "gpu_driver", "cpu_model", "model_revision")
_ENGINE = ("engine_version", "engine_image", "prefix_caching")
_CIRCUMSTANCES = ("node", "device", "load_node", "date", "kernel", "aiperf")
_OF_THE_MODE = frozenset({"tenants", "share", "percentiles"})


class Oddity(NamedTuple):
    text: str
    is_material: bool


def oddities(run: Run, peers: Sequence[Run]) -> Iterator[Oddity]:
    """Where it departs from the most common setup among its peers, itself included."""
    # An arm with an engine of its own is meant to differ in that.
    same_engine = [p for p in peers if p.settings.get("engine") == run.settings.get("engine")]
    for key in (*_HARDWARE, *_ENGINE, *_CIRCUMSTANCES):
        if (own := run.setup.get(key)) is None:
            continue
        values = (peer.setup.get(key) for peer in (same_engine if key in _ENGINE else peers))
        [(usual, _)] = Counter(value for value in values if value is not None).most_common(1)
        if own != usual:
            only_hosts = key == "cpu_model" and run.device_kind == "gpu"
            is_material = key not in _CIRCUMSTANCES and not only_hosts
            yield Oddity(f"{key} is {own}, and {usual} in other runs", is_material)


def differences(runs: Sequence[Run], others: Sequence[Run]) -> list[str]:
    """Everything that is known of both sides and is not the same."""
    own, theirs = (
        {key: sorted(values) for key, values in arms_by_fact(side).items()}
        for side in (runs, others)
    )
    return [
        f"{key}: {', '.join(own[key])} against {', '.join(theirs[key])}"
        for key in sorted(own.keys() & theirs.keys())
        if own[key] != theirs[key]
    ]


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
    known = {**essential_settings(run), **run.setup}
    return {k: value for k, value in known.items() if k not in _OF_THE_MODE and value is not None}
