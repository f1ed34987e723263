"""Turns the params that a user gave into the full settings of a run."""

from collections.abc import Mapping
from typing import Any

from cotenant.errors import InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.load_params import EQUAL_SPLIT, LoadParams
from cotenant.spec.load_settings import fitted_to_trace, resolve_load
from cotenant.spec.params import EQUAL_SHARES, GPU_ONLY_PARAMS, RunParams, parse_shares
from cotenant.spec.site import EMBEDDED_GPU_SITE, EMBEDDED_SITE, Site
from cotenant.spec.templates import DeviceKind, Engine, Mode, Suite, Workload
from cotenant.spec.validation import match_keys
from cotenant.spec.yaml_input import within_limits

DEFAULT_MODEL = "smollm2-135m"
DEFAULT_SUITE = "quick"
DEFAULT_TENANTS = 2
DEFAULT_SEED = 42
FORM_MARKER = "from_form"
_MODELS = {"cpu": DEFAULT_MODEL, "gpu": "qwen3-4b"}
_SUITES = {"cpu": DEFAULT_SUITE, "gpu": "default"}


def default_params(catalogue: Catalogue, mode: Mode | None = None) -> RunParams:
    """Return the params of a run that is given none."""
    site = usual_sites(catalogue, mode.device_kind if mode else None)[0]
    return resolve_params(catalogue, mode, {"site": site})


def usual_sites(catalogue: Catalogue, kind: DeviceKind | None) -> list[str]:
    """The embedded one where it exists and will do; else those of the user's that will."""
    sites = [
        site.name
        for site in catalogue.readable(Site)
        if not site.is_example and kind in (None, site.device.kind)
    ]
    # This machine's GPUs are the default only for somebody who has described no others.
    sites = [name for name in sites if name != EMBEDDED_GPU_SITE] or sites
    return sites if sites and EMBEDDED_SITE not in sites else [EMBEDDED_SITE]


def default_site(catalogue: Catalogue, kind: DeviceKind | None) -> str:
    """Never a guess between several, since a run may change its node."""
    site, *others = usual_sites(catalogue, kind)
    if others:
        raise InputError(f"site: choose one of {', '.join([site, *others])}")
    return site


def split_options(
    mode: Mode, given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, bool | str]]:
    """Split what was given into the params that all modes have and this mode's own options."""
    common = match_keys("param", given, [*RunParams.model_fields, *mode.options])
    options = {
        name: option.chosen(name, common.pop(name))
        for name, option in mode.options.items()
        if name in common
    }
    return common, options


def default_options(catalogue: Catalogue, mode: Mode, site: Site | None) -> dict[str, bool | str]:
    """Return the default of each of the mode's options: the site's, or else the mode's own."""
    defaults = {name: option.default for name, option in mode.options.items()}
    if site is None:
        return defaults
    try:
        by_mode = match_keys("mode", site.mode_options, {mode.name, *catalogue.names(Mode)})
        given = match_keys(f"option of {mode.name}", by_mode.get(mode.name, {}), mode.options)
        return defaults | {name: mode.options[name].chosen(name, given[name]) for name in given}
    except InputError as error:
        raise InputError(f"the site {site.name}: mode_options: {error}") from None


def resolve_params(catalogue: Catalogue, mode: Mode | None, given: Mapping[str, Any]) -> RunParams:
    """A given param beats the suite, which beats the workload."""
    given = match_keys("param", given, RunParams.model_fields)
    if "site" not in given:
        given["site"] = default_site(catalogue, mode.device_kind if mode else None)
    site = catalogue.site_name(given.pop("site"))
    known = catalogue.site_if_known(site)
    kind = mode.device_kind if mode else known.device.kind if known else "cpu"
    suite = catalogue.get(Suite, given.pop("suite", _SUITES[kind]))
    single = mode is not None and mode.single_tenant
    load = resolve_load(catalogue, suite, given, single)
    named = catalogue.get(Workload, given.pop("model", suite.model or _MODELS[kind]))
    workload, *others = [catalogue.get(Workload, name) for name in load.models] or [named]
    engines = sorted({each.engine for each in (workload, *others)})
    if len(engines) > 1 and not suite.engine and "engine" not in given:
        raise InputError(f"engine: the models name {' and '.join(engines)}; choose one for all")
    engine = catalogue.get(Engine, given.pop("engine", suite.engine or workload.engine))
    params = RunParams.parse(
        {
            "site": site,
            "model": workload.name,
            "engine": engine.name,
            "suite": suite.name,
            "tenants": 1 if single else _default_tenants(given.get("share"), load),
            "share": EQUAL_SHARES,
            "concurrency": suite.concurrency,
            "duration_s": suite.duration_s,
            "trials": suite.trials,
            "input_tokens": suite.input_tokens or workload.input_tokens,
            "output_tokens": suite.output_tokens or workload.output_tokens,
            "seed": DEFAULT_SEED,
            "faults": suite.faults,
            "fault_trials": suite.fault_trials,
            "gpus": min(suite.gpus or 1, len(known.devices) if known else 1),
            **given,
            **load.model_dump(),
        },
        "bad param",
    )
    if mode and single and params.tenants != 1:
        raise InputError(f"tenants: {mode.name} runs exactly 1 tenant, not {params.tenants}")
    for name in sorted(GPU_ONLY_PARAMS):
        if kind == "cpu" and getattr(params, name) != RunParams.model_fields[name].default:
            raise InputError(f"{name}: only a GPU mode can set it")
    for name in ("load_split", "models"):
        listed = getattr(params, name)
        if listed and listed != EQUAL_SPLIT and len(listed) != params.tenants:
            raise InputError(f"{name}: {len(listed)} listed, but tenants is {params.tenants}")
    return fitted_to_trace(catalogue, params, "duration_s" in given) if params.trace else params


def _default_tenants(share: object, load: LoadParams) -> int:
    try:
        shares = parse_shares(share)
    except ValueError:  # Reported with the other params.
        shares = EQUAL_SHARES
    listed = (each for each in (shares, load.load_split, load.models) if isinstance(each, list))
    return next((len(each) for each in listed if each), DEFAULT_TENANTS)


def chosen_by_user(conf: Mapping[str, Any], form_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the params of a run's conf that express a choice.

    The trigger form sends every field, touched or not, and a hidden marker. A field whose value may
    come from elsewhere starts empty and is sent as null. Every value counts, whatever it equals.
    """
    starts_empty = {key for key, value in form_defaults.items() if value in (None, "", [], {})}
    may_be_left_out = starts_empty if FORM_MARKER in conf else set()
    return {
        key: value
        for key, value in within_limits(dict(conf), "the params").items()
        if key != FORM_MARKER and not (value is None and key in may_be_left_out)
    }
