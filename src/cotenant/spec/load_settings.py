"""Settles the params of the load, which depend on one another."""

from collections.abc import Mapping
from typing import Any

from cotenant.errors import InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.levels import Arrival
from cotenant.spec.load_params import EQUAL_SPLIT, LoadParams
from cotenant.spec.params import MAX_DURATION_S, RunParams
from cotenant.spec.templates import Suite, Workload
from cotenant.spec.traces import first_seconds, length_s

_DEFAULTS = LoadParams().model_dump()
# The params that mean something under each arrival, apart from those that always do.
_USES: dict[Arrival, set[str]] = {
    "closed": set(),
    "poisson": {"rates", "search"},
    "bursty": {"rates", "search", "burstiness"},
    "trace": {"trace", "trace_max_tokens"},
}
_BY_ARRIVAL = set[str]().union(*_USES.values())


def resolve_load(
    catalogue: Catalogue, suite: Suite, given: Mapping[str, Any], single_tenant: bool
) -> LoadParams:
    """What is given decides the arrival; of the suite's presets, those that suit it are kept."""
    own = {key: value for key, value in given.items() if key in _DEFAULTS}
    chosen = LoadParams.parse(own, "bad param").model_dump(include=set(own))
    preset = suite.model_dump(include=set(_DEFAULTS), exclude_none=True)
    if single_tenant:
        preset |= {"load_split": EQUAL_SPLIT, "models": preset.get("models", [])[:1]}
    if "model" in given:
        preset.pop("models", None)
    if chosen.get("rates"):
        preset.pop("search", None)
    elif chosen.get("search") == "rate" and preset.get("search") != "rate":
        preset.pop("rates", None)

    arrival = chosen.get("arrival") or _implied(
        chosen, _implied(preset, preset.get("arrival", "closed"))
    )
    for name in sorted(_in_use(chosen) - _USES[arrival]):
        suited = " or ".join(each for each, uses in _USES.items() if name in uses)
        raise InputError(f"{name}: it is for the arrival {suited}, not {arrival}")
    kept = {key: value for key, value in preset.items() if key not in _BY_ARRIVAL - _USES[arrival]}
    load = _DEFAULTS | kept | chosen | {"arrival": arrival}
    if arrival == "trace":
        if not load["trace"]:
            raise InputError("trace: name the one to replay")
        load["trace"] = catalogue.trace_name(load["trace"])
    elif arrival != "closed" and load["search"] == "none" and not load["rates"]:
        raise InputError(f"rates: {arrival} arrivals need some, or search: rate")
    if load["search"] == "rate" and len(load["rates"]) > 1:
        raise InputError("rates: a search takes only the one at which it starts")
    load["models"] = [catalogue.get(Workload, name).name for name in load["models"]]
    return LoadParams.parse(load, "bad param")


def fitted_to_trace(catalogue: Catalogue, params: RunParams, is_cut: bool) -> RunParams:
    """A point lasts as long as the trace, and the servers are sized for its longest requests."""
    trace = catalogue.trace(params.trace).requests
    duration_s = min(length_s(trace), params.duration_s) if is_cut else length_s(trace)
    if duration_s > MAX_DURATION_S:
        raise InputError(
            f"trace: {params.trace} lasts {duration_s} s, and the limit is {MAX_DURATION_S} s; "
            "set duration_s to replay its beginning"
        )
    if not (replayed := first_seconds(trace, duration_s, params.trace_max_tokens)):
        raise InputError(
            f"trace_max_tokens: every request of {params.trace} is longer than "
            f"{params.trace_max_tokens} tokens"
        )
    return params.model_copy(
        update={
            "duration_s": duration_s,
            "input_tokens": max(request.input_tokens for request in replayed),
            "output_tokens": max(request.output_tokens for request in replayed),
        }
    )


def _in_use(settings: Mapping[str, Any]) -> set[str]:
    return {name for name in _BY_ARRIVAL if settings.get(name, _DEFAULTS[name]) != _DEFAULTS[name]}


def _implied(settings: Mapping[str, Any], otherwise: Arrival) -> Arrival:
    """The arrival that has a use for what is set."""
    used = _in_use(settings)
    if used & _USES["trace"]:
        return "trace"
    if "burstiness" in used or ("burstiness" in settings and "arrival" not in settings and used):
        return "bursty"
    return otherwise if used <= _USES[otherwise] else "poisson"
