"""The plan of one run: everything resolved and checked, before anything is touched."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from cotenant.errors import CotenantError, InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.devices import Device
from cotenant.spec.expressions import fill, merge
from cotenant.spec.faults import VICTIM_KINDS, Fault, FaultCase, needs_consent, why_not_applicable
from cotenant.spec.levels import Level
from cotenant.spec.mode_parts import Installed, NodeTarget
from cotenant.spec.params import RunParams
from cotenant.spec.serving import CHAT_TEMPLATE_TOKENS, request_tokens, size_engine
from cotenant.spec.settings import resolve_params, split_options
from cotenant.spec.site import EMBEDDED_SITE, ModelFiles, RuntimeOverride, Site
from cotenant.spec.templates import Engine, Mode, Runtime, ShareMeaning, Suite, Workload
from cotenant.spec.tenant_plan import Tenant, evidence_for, fill_entries, fill_words, require
from cotenant.spec.tenants import Grant, Portion, divide, split_concurrency
from cotenant.spec.validation import Model

MAX_LOAD_S = 12 * 3600
# Each has an AIPerf in the one load pod, which takes about half a GiB.
MAX_TENANTS = 64
# For one tenant's AIPerf, on a core that it may have to share with the others.
PROMPT_MAKING_LIMIT_S = 300
_OFFENDER_CAP_MIB = 1024


class RunPlan(Model):
    """Made once, by a run's first task, so that editing a template cannot alter a live run."""

    params: RunParams
    options: dict[str, bool | str] = Field(default_factory=dict)
    mode: Mode
    engine: Engine
    workload: Workload
    suite: Suite
    site: Site
    fingerprints: dict[str, str]
    tenants: list[Tenant]
    installed: list[Installed] = Field(default_factory=list)
    node: NodeTarget = NodeTarget()

    @property
    def on_gpu(self) -> bool:
        return self.mode.device_kind == "gpu"

    @property
    def settings(self) -> dict[str, Any]:
        """Every param, as it is really used."""
        return self.params.for_kind(self.mode.device_kind) | self.options

    @property
    def levels(self) -> list[Level]:
        trials = range(1, self.params.trials + 1)
        return [Level(trial, level) for trial in trials for level in self.params.concurrency]

    @property
    def load_s(self) -> int:
        """The most seconds for which requests will be sent."""
        return len(self.levels) * self.params.duration_s

    @property
    def fault_cases(self) -> list[FaultCase]:
        """Those that apply. Servers come first, since they are running already."""
        return [
            FaultCase(victim, fault, trial)
            for victim in VICTIM_KINDS
            if victim in self.params.victims
            for trial in range(1, self.params.fault_trials + 1)
            for fault in self.params.faults
            if not self.why_not_injected(fault)
        ]

    def why_not_injected(self, fault: Fault) -> str | None:
        own_mps = self.mode.mps_daemon is not None
        return why_not_applicable(fault, self.params.tenants, self.on_gpu, own_mps)

    @property
    def offender(self) -> Tenant:
        """The tenant whose place and share an offender takes."""
        return self.tenants[-1]

    @property
    def offender_cap_mib(self) -> int:
        """On a CPU, the mode's own limit on memory, or else one that protects the host."""
        share_mib = int(self.offender.share * self.site.device.memory_mib)
        return self.offender.grant.memory_limit_mib or max(128, min(share_mib, _OFFENDER_CAP_MIB))

    @property
    def devices(self) -> list[Device]:
        """One for each slot."""
        return self.site.devices[: self.params.gpus]

    @property
    def possible_devices(self) -> list[Device]:
        """Those that the tenants may get: any of the node's, where the mode cannot name one."""
        return self.devices if self.tenants[0].grant.pinned else self.site.devices

    @property
    def start_order(self) -> list[Tenant]:
        """On a GPU the largest first, so that the last still has room to test its memory cap."""
        if not self.on_gpu:
            return self.tenants
        return sorted(self.tenants, key=lambda tenant: (tenant.slot, -tenant.share))

    @property
    def files(self) -> ModelFiles:
        own = self.workload
        copy = self.site.models.get(own.model)
        if copy and copy.revision == own.revision:
            return copy.model_copy(update={"tokenizer": own.tokenizer or copy.tokenizer})
        return ModelFiles(model=own.model, tokenizer=own.tokenizer or own.model)

    @property
    def usable_cores(self) -> float | None:
        if self.on_gpu:
            return None
        grants = [tenant.grant for tenant in self.tenants]
        reachable = len({core for grant in grants for core in grant.cores})
        return round(min(reachable, sum(grant.usable_cores for grant in grants)), 3)

    @property
    def engine_runtime(self) -> Runtime:
        default = self.engine.runtime
        if self.on_gpu and self.engine.gpu_image:
            default = Runtime(image=self.engine.gpu_image, program=default.program)
        runtime = self.runtime(self.engine.name, default)
        return Runtime(image=self.workload.image or runtime.image, program=runtime.program)

    @property
    def time_limit_s(self) -> int:
        """The longest that the run's pods may live, were every step to take all its time."""
        starting = len(self.tenants) * (self.workload.startup_limit_s + PROMPT_MAKING_LIMIT_S)
        per_phase = self.params.duration_s + self.suite.request_timeout_s + 60
        warmups = len(self.levels) if self.suite.request_counts else 1
        # After any fault trial, all tenants may have to be started again.
        per_trial = starting + self.suite.fault_baseline_s + self.suite.fault_watch_s + 600
        faults_s = len(self.fault_cases) * per_trial
        return starting + (len(self.levels) + warmups) * per_phase + faults_s + 1800

    def runtime(self, name: str, default: Runtime) -> Runtime:
        own = self.site.runtimes.get(name, RuntimeOverride())
        return Runtime(image=own.image or default.image, program=own.program or default.program)

    def concurrency_of(self, tenant: Tenant, level: Level) -> int | None:
        if level.concurrency is None:
            return None
        return split_concurrency(level.concurrency, self.params.tenants)[tenant.index]

    def share_meanings(self, tenant: Tenant) -> dict[str, ShareMeaning]:
        """Of this run, since an option can turn a ceiling into bookkeeping, or back."""
        mode, grant = self.mode, tenant.grant
        meanings = {"compute_share": mode.compute_share, "memory_share": mode.memory_share}
        if self.on_gpu:
            limited = {
                "compute_share": grant.compute_limit_pct or grant.sms != self.site.device.sms,
                "memory_share": grant.memory_limit_mib,
            }
            for name, meaning in meanings.items():
                if meaning in ("ceiling", "bookkeeping"):
                    meanings[name] = "ceiling" if limited[name] else "bookkeeping"
        return meanings


def plan_run(catalogue: Catalogue, mode_name: str, given: Mapping[str, Any]) -> RunPlan:
    mode = catalogue.get(Mode, mode_name)
    common, options = split_options(mode, given)
    params = resolve_params(catalogue, mode, common)
    engine, workload = catalogue.get(Engine, params.engine), catalogue.get(Workload, params.model)
    if params.site == EMBEDDED_SITE and mode.device_kind == "gpu":
        raise InputError(
            f"{mode.name} needs a site with a GPU, and the embedded one has no GPU device. "
            "Describe your node with: cotenant discover NODE"
        )
    if params.site == EMBEDDED_SITE and EMBEDDED_SITE not in catalogue.names(Site):
        raise CotenantError("The embedded site does not exist yet. Start it with: cotenant up")
    suite, site = catalogue.get(Suite, params.suite), catalogue.get(Site, params.site)
    plan = RunPlan(
        params=params,
        options=options,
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
    _check_fit(plan)
    _check_consent(plan)
    return _with_tenants(plan)


def restarted(plan: RunPlan, tenant: Tenant, running: Sequence[Tenant]) -> Tenant:
    """For a start beside `running`: some engines size themselves by the memory that is free."""
    portions = divide(plan.devices[tenant.slot], plan.params, tenant.slot)
    taken = sum(each.share for each in running if each.slot == tenant.slot)
    own = portions[tenant.index].model_copy(update={"share_started_before": taken})
    return _tenant(plan, own, _names(plan, own, portions))


def site_gap(site: Site, mode: Mode) -> str | None:
    """Why a site cannot run a mode, whatever the params."""
    if mode.device_kind != site.device.kind:
        return f"it has no {mode.device_kind.upper()} device"
    return next((site.lacks[need] for need in mode.needs if need in site.lacks), None)


def _check_fit(plan: RunPlan) -> None:
    params, workload, site = plan.params, plan.workload, plan.site
    if site.device.kind not in plan.engine.device_kinds:
        raise InputError(f"engine: {plan.engine.name} does not run on a {site.device.kind.upper()}")
    if params.gpus > len(site.devices):
        raise InputError(f"gpus: {params.gpus}, but the site {site.name} has {len(site.devices)}")
    if (servers := params.gpus * params.tenants) > MAX_TENANTS:
        raise InputError(f"gpus x tenants is {servers} servers; the limit is {MAX_TENANTS}")
    if (weights_mib := params.tenants * workload.weights_mib) > site.device.memory_mib:
        raise InputError(
            f"tenants: {params.tenants} x {workload.weights_mib} MiB of weights is {weights_mib} "
            f"MiB, but the device has {site.device.memory_mib} MiB"
        )
    limits = {workload.name: workload.context_tokens, plan.suite.name: plan.suite.context_tokens}
    for name, limit in limits.items():
        if limit and (tokens := request_tokens(params)) > limit:
            raise InputError(
                f"input_tokens and output_tokens, with {CHAT_TEMPLATE_TOKENS} for the chat "
                f"template, add up to {tokens}, but {name} takes at most {limit}"
            )
    if (load_s := plan.load_s) > MAX_LOAD_S:
        raise InputError(
            f"concurrency x trials x duration_s is {load_s} s of load; the limit is {MAX_LOAD_S} s"
        )


def _check_consent(plan: RunPlan) -> None:
    site, faults = plan.site, dict.fromkeys(case.fault for case in plan.fault_cases)
    risky = [fault for fault in faults if needs_consent(fault, plan.on_gpu)]
    if barred := [fault for fault in risky if fault not in site.may_inject]:
        raise InputError(
            f"faults: {', '.join(barred)} can reach other work on the GPU. To consent, list them "
            f"under `may_inject` in the site {site.name}"
        )
    if risky and not site.telemetry.host_pid:
        raise InputError(
            f"faults: {', '.join(risky)} may run only on a GPU with no foreign process, and "
            f"without telemetry.host_pid the site {site.name} cannot show that"
        )


def _with_tenants(plan: RunPlan) -> RunPlan:
    in_mode, in_engine = f"mode {plan.mode.name}", f"engine {plan.engine.name}"
    by_device = [divide(device, plan.params, slot) for slot, device in enumerate(plan.devices)]
    scopes = [(each, _names(plan, each, portions)) for portions in by_device for each in portions]
    for _, names in scopes:
        require(plan.mode.requires, names, in_mode)
    tenants = [_tenant(plan, portion, names) for portion, names in scopes]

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
        "request_tokens": request_tokens(plan.params),
        # The lease makes it unique: a node has one run at a time.
        "object_name": f"cotenant-{plan.site.node}-{portion.slot + 1}",
    }


def _tenant(plan: RunPlan, portion: Portion, names: Mapping[str, object]) -> Tenant:
    mode, engine = plan.mode, plan.engine
    in_mode, in_engine = f"mode {mode.name}", f"engine {engine.name}"
    grant = Grant.of_mode(fill(mode.grant, names, in_mode), plan.site.device, portion, in_mode)
    serving = size_engine(plan.params, plan.workload, engine, plan.suite, portion, grant)
    names = {**names, "grant": grant, "serving": serving}
    require(engine.requires, names, in_engine)
    launcher = fill(mode.launcher, names, in_mode)
    return Tenant.parse(
        {
            "name": portion.name,
            "slot": portion.slot,
            "index": portion.index,
            "share": portion.share,
            "grant": grant,
            "serving": serving,
            "launcher": launcher,
            "command": [
                *launcher,
                plan.engine_runtime.program,
                *fill_words(engine.args, names, in_engine),
                *plan.workload.args,
            ],
            "env": fill(engine.env, names, in_engine) | plan.workload.env,
            "pod": fill(mode.pod, names, in_mode),
            "container": fill(mode.container, names, in_mode),
            "objects": fill_entries(mode.objects, names, in_mode) if portion.index == 0 else [],
            "evidence": evidence_for(mode, grant, names),
        },
        in_mode,
    )
