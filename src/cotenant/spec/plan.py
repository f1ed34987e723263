"""Plans one run: everything resolved and checked, before anything is touched."""

from collections.abc import Mapping
from typing import Any

from cotenant.errors import CotenantError, InputError
from cotenant.paths import own_command
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.plan_checks import check_consent, check_fit, check_load
from cotenant.spec.probe_choice import plan_watchers, with_plain_probes
from cotenant.spec.run_plan import RunPlan
from cotenant.spec.server_memory import with_number_types
from cotenant.spec.serving import is_gguf
from cotenant.spec.settings import default_options, resolve_params, split_options
from cotenant.spec.site import EMBEDDED_SITE, Site
from cotenant.spec.templates import Engine, Mode, Suite, Workload
from cotenant.spec.tenant_making import with_tenants
from cotenant.spec.trace_plan import trace_facts

__all__ = ["RunPlan", "plan_run", "site_gap"]


def plan_run(catalogue: Catalogue, mode_name: str, given: Mapping[str, Any]) -> RunPlan:
    mode = catalogue.get(Mode, mode_name)
    common, options = split_options(mode, given)
    params = with_plain_probes(catalogue, resolve_params(catalogue, mode, common))
    engine, workload = catalogue.get(Engine, params.engine), catalogue.get(Workload, params.model)
    if params.site == EMBEDDED_SITE and mode.device_kind == "gpu":
        raise InputError(
            f"{mode.name} needs a site with a GPU, and the embedded one has no GPU device. "
            "Describe your node with: cotenant discover NODE"
        )
    if params.site == EMBEDDED_SITE and EMBEDDED_SITE not in catalogue.names(Site):
        raise CotenantError(
            f"The embedded site does not exist yet. Start it with: {own_command()} up"
        )
    suite, site = catalogue.get(Suite, params.suite), catalogue.located_site(params.site)
    workloads = [catalogue.get(Workload, name) for name in params.models]
    watchers = plan_watchers(catalogue, site, params)
    probes = (each.probe for each in watchers)
    fingerprints = catalogue.fingerprints(mode, engine, workload, *workloads, suite, site, *probes)
    if trace := trace_facts(catalogue, params, engine, suite, workloads or [workload]):
        fingerprints[f"templates/{trace.file_name}"] = trace.sha256
    plan = RunPlan(
        params=params,
        options=default_options(catalogue, mode, site) | options,
        mode=mode,
        engine=engine,
        workload=workload,
        suite=suite,
        site=site,
        fingerprints=fingerprints,
        workloads=workloads,
        trace=trace,
        watchers=watchers,
        tenants=[],
    )
    if gap := site_gap(site, mode):
        raise InputError(f"the site {site.name} cannot run {mode.name}: {gap}")
    plan = _with_loaded_sizes(plan)
    check_fit(plan)
    check_load(plan)
    check_consent(plan)
    return with_tenants(plan)


def site_gap(site: Site, mode: Mode) -> str | None:
    """Why a site cannot run a mode, whatever the params."""
    if mode.device_kind != site.device.kind:
        return f"it has no {mode.device_kind.upper()} device"
    return next((site.lacks[need] for need in mode.needs if need in site.lacks), None)


def _with_loaded_sizes(plan: RunPlan) -> RunPlan:
    """Fit each workload's sizes to the files and the number types that the engine will use."""

    def loaded(workload: Workload) -> Workload:
        workload = with_number_types(workload, plan.engine, plan.site.env)
        files = plan.model_copy(update={"workload": workload}).files
        if workload.gguf_weights_mib and is_gguf(files.model):
            return workload.model_copy(update={"weights_mib": workload.gguf_weights_mib})
        return workload

    workloads = [loaded(each) for each in plan.workloads]
    return plan.model_copy(update={"workload": loaded(plan.workload), "workloads": workloads})
