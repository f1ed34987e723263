"""Makes a plan's tenants from its mode, its engine and their workloads."""

from collections.abc import Mapping, Sequence

from cotenant.spec.contradictions import ServerSettings, flag_reader
from cotenant.spec.expressions import fill, merge
from cotenant.spec.mode_parts import Installed, NodeTarget
from cotenant.spec.run_plan import RunPlan
from cotenant.spec.serving import request_tokens, size_engine
from cotenant.spec.tenant_plan import Tenant, evidence_for, fill_entries, fill_words, require
from cotenant.spec.tenants import Grant, Portion, divide


def restarted(plan: RunPlan, tenant: Tenant, running: Sequence[Tenant]) -> Tenant:
    """For a start beside `running`: some engines size themselves by the memory that is free."""
    portions = divide(plan.devices[tenant.slot], plan.params, tenant.slot)
    taken = sum(each.share for each in running if each.slot == tenant.slot)
    own = portions[tenant.index].model_copy(update={"share_started_before": taken})
    return _tenant(plan, own, _names(plan, own, portions), is_checked=False)


def with_tenants(plan: RunPlan) -> RunPlan:
    """Return the plan with its tenants. Its workloads' flags are checked the first time only."""
    in_mode, in_engine = f"mode {plan.mode.name}", f"engine {plan.engine.name}"
    by_device = [divide(device, plan.params, slot) for slot, device in enumerate(plan.devices)]
    scopes = [(each, _names(plan, each, portions)) for portions in by_device for each in portions]
    for _, names in scopes:
        require(plan.mode.requires, names, in_mode)
    tenants = [_tenant(plan, portion, names, not plan.tenants) for portion, names in scopes]

    first = scopes[0][1]
    installed = [
        *fill_entries(plan.mode.installed, first, in_mode),
        *fill_entries(plan.engine.installed, first, in_engine),
    ]
    # Tenants of unequal shares may each wait for a resource of their own.
    targets = [fill(plan.mode.node, names, in_mode) for _, names in scopes]
    awaited = [{k: v for k, v in each.items() if k.startswith("advertises")} for each in targets]
    return plan.model_copy(
        update={
            "tenants": tenants,
            "installed": [Installed.parse(each, f"{in_mode}: installed") for each in installed],
            "node": NodeTarget.parse(merge(targets[0], *awaited), f"{in_mode}: node"),
        }
    )


def _names(plan: RunPlan, portion: Portion, neighbours: Sequence[Portion]) -> dict[str, object]:
    """What the expressions in a template can use."""
    plan = plan.for_place(portion.index)
    return {
        "tenant": portion,
        "tenants": neighbours,
        "device": plan.site.devices[portion.slot],
        "site": plan.site,
        "stack": plan.mode.stack | plan.site.stack,
        "params": plan.params,
        "options": plan.options,
        "workload": plan.workload,
        "model": plan.files.model,
        "tokenizer": plan.files.tokenizer,
        "revision": None if plan.files.model.startswith("/") else plan.workload.revision,
        "port": plan.engine.port,
        "request_tokens": request_tokens(plan.params, plan.trace),
        "workload_flags": {
            each.name: each.value for each in flag_reader(plan).flags(plan.workload.args)
        },
        # The lease makes it unique: a node has one run at a time.
        "object_name": f"cotenant-{plan.site.node}-{portion.slot + 1}",
    }


def _tenant(
    plan: RunPlan, portion: Portion, names: Mapping[str, object], is_checked: bool
) -> Tenant:
    plan, mode, engine = plan.for_place(portion.index), plan.mode, plan.engine
    in_mode, in_engine = f"mode {mode.name}", f"engine {engine.name}"
    grant = Grant.of_mode(fill(mode.grant, names, in_mode), plan.site.device, portion, in_mode)
    serving = size_engine(
        plan.params, plan.workload, engine, plan.suite, portion, grant, plan.trace
    )
    names = {**names, "grant": grant, "serving": serving}
    require(engine.requires, names, in_engine)
    launcher = fill(mode.launcher, names, in_mode)
    flags = fill(engine.pinned, names, in_engine) if not plan.engine_tunes_itself else {}
    env, container = fill(engine.env, names, in_engine), fill(mode.container, names, in_mode)
    server = ServerSettings(
        plan,
        names,
        [str(word) for word in fill_words(engine.args, names, in_engine)],
        {name: str(value) for name, value in env.items()},
        {flag: str(value) for flag, value in flags.items()},
    )
    if is_checked:
        server.require_agreement({e.get("name"): e.get("value") for e in container.get("env", [])})
    return Tenant.parse(
        {
            "name": portion.name,
            "slot": portion.slot,
            "index": portion.index,
            "share": portion.share,
            "grant": grant,
            "serving": serving,
            "pinned": server.pinned_values(),
            "launcher": launcher,
            "command": [*launcher, plan.engine_runtime.program, *server.words()],
            "env": env | plan.workload.env,
            "pod": fill(mode.pod, names, in_mode),
            "container": container,
            "objects": fill_entries(mode.objects, names, in_mode) if portion.index == 0 else [],
            "evidence": evidence_for(mode, grant, names),
        },
        in_mode,
    )
