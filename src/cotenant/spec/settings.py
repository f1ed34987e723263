"""Turns the params that a user gave into the full settings of a run."""

from collections.abc import Mapping
from typing import Any

from cotenant.errors import InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.params import EQUAL_SHARES, RunParams, parse_shares
from cotenant.spec.site import EMBEDDED_SITE, Site
from cotenant.spec.templates import Engine, Mode, Suite, Workload
from cotenant.spec.validation import match_keys, match_name

DEFAULT_MODEL = "smollm2-135m"
DEFAULT_SUITE = "quick"
DEFAULT_TENANTS = 2
DEFAULT_SEED = 42
FORM_MARKER = "from_form"


def default_params(catalogue: Catalogue, mode: Mode | None = None) -> RunParams:
    return resolve_params(catalogue, mode, {})


def resolve_params(catalogue: Catalogue, mode: Mode | None, given: Mapping[str, Any]) -> RunParams:
    """A given param beats the suite, which beats the workload."""
    given = match_keys("param", given, RunParams.model_fields)
    workload = catalogue.get(Workload, given.pop("model", DEFAULT_MODEL))
    suite = catalogue.get(Suite, given.pop("suite", DEFAULT_SUITE))
    engine = catalogue.get(Engine, given.pop("engine", workload.engine))
    # The embedded site is a valid name even before `up` has written its file.
    site = match_name(
        "site", given.pop("site", EMBEDDED_SITE), {EMBEDDED_SITE, *catalogue.names(Site)}
    )
    single = mode is not None and mode.single_tenant
    params = RunParams.parse(
        {
            "site": site,
            "model": workload.name,
            "engine": engine.name,
            "suite": suite.name,
            "tenants": 1 if single else _default_tenants(given.get("share")),
            "share": EQUAL_SHARES,
            "concurrency": suite.concurrency,
            "duration_s": suite.duration_s,
            "trials": suite.trials,
            "input_tokens": suite.input_tokens or workload.input_tokens,
            "output_tokens": suite.output_tokens or workload.output_tokens,
            "seed": DEFAULT_SEED,
            **given,
        },
        "bad param",
    )
    if mode and single and params.tenants != 1:
        raise InputError(f"tenants: {mode.name} runs exactly 1 tenant, not {params.tenants}")
    return params


def _default_tenants(share: object) -> int:
    try:
        shares = parse_shares(share)
    except ValueError:  # Reported with the other params.
        return DEFAULT_TENANTS
    return len(shares) if isinstance(shares, list) and shares else DEFAULT_TENANTS


def chosen_by_user(conf: Mapping[str, Any], form_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The params of a run's conf that express a choice.

    The trigger form sends every field, touched or not, and a hidden marker. Were they all to
    count, picking another suite or model in the form would change nothing.
    """
    untouched = form_defaults if FORM_MARKER in conf else {}
    return {
        key: value
        for key, value in conf.items()
        if key != FORM_MARKER and (key not in untouched or value != untouched[key])
    }
