"""The plan of one run: everything resolved and checked, before anything is touched."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cotenant.errors import CotenantError, InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.expressions import fill
from cotenant.spec.params import RunParams
from cotenant.spec.settings import resolve_params
from cotenant.spec.site import EMBEDDED_SITE, ModelFiles, RuntimeOverride, Site
from cotenant.spec.templates import Check, Engine, Mode, Requirement, Runtime, Suite, Workload
from cotenant.spec.tenants import Grant, Portion, divide
from cotenant.spec.validation import Model

MAX_LOAD_S = 12 * 3600
# Room in each request's context for what the chat template adds to the prompt.
CHAT_TEMPLATE_TOKENS = 128


class Level(NamedTuple):
    """One load level in one trial: what a point measures."""

    trial: int
    concurrency: int

    @property
    def phase(self) -> str:
        return f"trial{self.trial}_concurrency{self.concurrency}"


class Tenant(Model):
    """One model server, with its mode's and its engine's templates filled in."""

    name: str
    share: float
    grant: Grant
    command: list[str]
    env: dict[str, str]
    pod: dict[str, Any]
    container: dict[str, Any]
    evidence: list[Check]


class RunPlan(Model):
    """Made once, by a run's first task, so that editing a template cannot alter a live run."""

    params: RunParams
    mode: Mode
    engine: Engine
    workload: Workload
    suite: Suite
    site: Site
    fingerprints: dict[str, str]
    tenants: list[Tenant]

    @property
    def levels(self) -> list[Level]:
        trials = range(1, self.params.trials + 1)
        return [Level(trial, level) for trial in trials for level in self.params.concurrency]

    @property
    def files(self) -> ModelFiles:
        own = self.workload
        copy = self.site.models.get(own.model)
        if copy and copy.revision == own.revision:
            return copy.model_copy(update={"tokenizer": own.tokenizer or copy.tokenizer})
        return ModelFiles(model=own.model, tokenizer=own.tokenizer or own.model)

    @property
    def usable_cores(self) -> float:
        grants = [tenant.grant for tenant in self.tenants]
        reachable = len({core for grant in grants for core in grant.cores})
        return round(min(reachable, sum(grant.usable_cores for grant in grants)), 3)

    @property
    def engine_runtime(self) -> Runtime:
        runtime = self.runtime(self.engine.name, self.engine.runtime)
        return Runtime(image=self.workload.image or runtime.image, program=runtime.program)

    @property
    def time_limit_s(self) -> int:
        """The longest that the run's pods may live, were every step to take all its time."""
        starting = len(self.tenants) * self.workload.startup_limit_s
        per_phase = self.params.duration_s + self.suite.request_timeout_s + 60
        return starting + (len(self.levels) + 1) * per_phase + 1800

    def runtime(self, name: str, default: Runtime) -> Runtime:
        own = self.site.runtimes.get(name, RuntimeOverride())
        return Runtime(image=own.image or default.image, program=own.program or default.program)


def plan_run(catalogue: Catalogue, mode_name: str, given: Mapping[str, Any]) -> RunPlan:
    mode = catalogue.get(Mode, mode_name)
    params = resolve_params(catalogue, mode, given)
    engine, workload = catalogue.get(Engine, params.engine), catalogue.get(Workload, params.model)
    if params.site == EMBEDDED_SITE and EMBEDDED_SITE not in catalogue.names(Site):
        raise CotenantError("The embedded site does not exist yet. Start it with: cotenant up")
    suite, site = catalogue.get(Suite, params.suite), catalogue.get(Site, params.site)
    plan = RunPlan(
        params=params,
        mode=mode,
        engine=engine,
        workload=workload,
        suite=suite,
        site=site,
        fingerprints=catalogue.fingerprints(mode, engine, workload, suite, site),
        tenants=[],
    )
    if gap := site_gap(site, mode):
        raise InputError(f"the site {site.name} cannot run {mode.name}: {gap}")
    portions = divide(site.device, params)
    _check_fit(plan)
    return plan.model_copy(update={"tenants": [_tenant(plan, each) for each in portions]})


def site_gap(site: Site, mode: Mode) -> str | None:
    """Why a site cannot run a mode, whatever the params."""
    if mode.device_kind != site.device.kind:
        return f"it has no {mode.device_kind.upper()} device"
    return next((site.lacks[need] for need in mode.needs if need in site.lacks), None)


def _request_tokens(params: RunParams) -> int:
    return params.input_tokens + CHAT_TEMPLATE_TOKENS + params.output_tokens


def _check_fit(plan: RunPlan) -> None:
    params, workload, device = plan.params, plan.workload, plan.site.device
    if device.kind not in plan.engine.device_kinds:
        raise InputError(f"engine: {plan.engine.name} does not run on a {device.kind.upper()}")
    if (weights_mib := params.tenants * workload.weights_mib) > device.memory_mib:
        raise InputError(
            f"tenants: {params.tenants} x {workload.weights_mib} MiB of weights is {weights_mib} "
            f"MiB, but the device has {device.memory_mib} MiB"
        )
    if (tokens := _request_tokens(params)) > workload.context_tokens:
        raise InputError(
            f"input_tokens and output_tokens, with {CHAT_TEMPLATE_TOKENS} for the chat template, "
            f"add up to {tokens}, but {workload.name} takes at most {workload.context_tokens}"
        )
    if (load_s := len(plan.levels) * params.duration_s) > MAX_LOAD_S:
        raise InputError(
            f"concurrency x trials x duration_s is {load_s} s of load; the limit is {MAX_LOAD_S} s"
        )


def _tenant(plan: RunPlan, portion: Portion) -> Tenant:
    mode, engine = plan.mode, plan.engine
    in_mode, in_engine = f"mode {mode.name}", f"engine {engine.name}"
    names: dict[str, object] = {
        "tenant": portion,
        "device": plan.site.device,
        "params": plan.params,
        "workload": plan.workload,
        "model": plan.files.model,
        "port": engine.port,
        "request_tokens": _request_tokens(plan.params),
    }
    _require(mode.requires, names, in_mode)
    _require(engine.requires, names, in_engine)
    grant = names["grant"] = Grant.parse(fill(mode.grant, names, in_mode), f"{in_mode}: grant")
    tenant = Tenant.parse(
        {
            "name": portion.name,
            "share": portion.share,
            "grant": grant,
            "command": [
                *fill(mode.launcher, names, in_mode),
                plan.engine_runtime.program,
                *fill(engine.args, names, in_engine),
                *plan.workload.args,
            ],
            "env": fill(engine.env, names, in_engine) | plan.workload.env,
            "pod": fill(mode.pod, names, in_mode),
            "container": fill(mode.container, names, in_mode),
            "evidence": fill(mode.evidence, names, in_mode),
        },
        in_mode,
    )
    promised = {
        "running": True,
        "cores": grant.cores,
        "cpu_limit": grant.cpu_limit_cores,
        "memory_limit": grant.memory_limit_mib,
    }
    checked = {check.check for check in tenant.evidence}
    if unproven := [name for name, value in promised.items() if value and name not in checked]:
        raise InputError(f"{in_mode}: its evidence lacks the checks {', '.join(unproven)}")
    return tenant


def _require(requirements: list[Requirement], names: Mapping[str, object], source: str) -> None:
    for requirement in requirements:
        met = fill(requirement.that, names, source)
        if not isinstance(met, bool):
            raise InputError(
                f"{source}: {requirement.that!r} is neither true nor false; "
                "put the whole condition inside {{ }}"
            )
        if not met:
            raise InputError(f"{source}: {fill(requirement.otherwise, names, source)}")
