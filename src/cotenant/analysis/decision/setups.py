"""How the setups of runs differ, apart from their modes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cotenant.analysis.decision.arms import essential_settings
from cotenant.analysis.decision.facts import Run
from cotenant.spec.params import is_param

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
