"""The part of `doctor --site` that starts pods: for the GPUs, for the load, and for each mode.

The part of `doctor --site` that tries the model cache as each engine's user.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Literal, NamedTuple, Self
from uuid import UUID, uuid4

from cotenant.benchmark.deploy.engine_checks import (
    CACHE_PROGRAM,
    cache_access,
    cache_problem,
    cache_trial_pod,
    driver_gap,
    operator_may_grant,
)
from cotenant.benchmark.deploy.manifests import named_gpus
from cotenant.benchmark.deploy.preflight import PLUGINS_WITH_BARE_UUIDS, planned_switch
from cotenant.benchmark.deploy.scheduling import why_load_stays
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import CotenantError
from cotenant.config.devices import Inventory
from cotenant.config.site import Site
from cotenant.kube.cleanup import remove_run
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease
from cotenant.kube.naming import AttemptId
from cotenant.kube.node.facts import NodeFacts, foreign_gpu_pods
from cotenant.kube.node.settings import unfit_gpus_at_rest
from cotenant.kube.trial_pods import (
    TrialTimeoutError,
    gpu_problems,
    output_of_trial,
    read_gpus,
    require_gpu_by_uuid,
    try_load_pod,
)
from cotenant.stack.site_setup.local_doctor import Diagnosis
from cotenant.stack.site_setup.mode_trial import try_mode

_NAME = "model cache"


def diagnose_model_cache(
    plans: Iterable[RunPlan], run_trial: Callable[..., list[str]]
) -> Iterator[Diagnosis]:
    """Yield one result for each different user and model among `plans`.

    `run_trial(pod, program, *arguments)` returns the lines that a Python program prints in a pod.
    """
    trials = {access: plan for plan in plans if (access := cache_access(plan))}
    for access, plan in trials.items():
        pod = cache_trial_pod(plan, AttemptId(uuid4(), 1), access)
        try:
            problem = cache_problem(access, run_trial(pod, CACHE_PROGRAM, *access.arguments))
        except CotenantError as error:
            yield Diagnosis(_NAME, "failed", f"it was not tried as user {access.user}: {error}")
            continue
        if not problem:
            yield Diagnosis(_NAME, "ok", f"user {access.user} can {access.action} it")
        elif operator_may_grant(plan, access):
            note = "The operator's `fsGroup` does so by itself on block storage, but not on NFS"
            yield Diagnosis(_NAME, "warning", f"{problem}. {note}")
        else:
            yield Diagnosis(_NAME, "failed", problem)


_OWNER = "cotenant doctor"
_SETTINGS = {
    "plugin": "device plugin",
    "plugin_config": "plugin config",
    "mig_layout": "MIG layout",
}


class Verdict(NamedTuple):
    state: Literal["ready", "not tried", "not ready"]
    # What the trial showed, why there was none, or what is lacking.
    reason: str


class SiteTrials:
    """Starts trial pods on a site's node. Call `own_pods` first, which reads the GPUs."""

    def __init__(
        self, cluster: Cluster, site: Site, run_id: UUID, tell: Callable[[str], None]
    ) -> None:
        self._cluster, self._site, self._tell = cluster, site, tell
        self._attempts = (AttemptId(run_id, number) for number in count(1))
        self._inventory: Inventory | None = None
        # Why no pod may start, and why no tenant may.
        self._no_pods: str | None = None
        self._no_tenants: str | None = None
        # Why a pod gets no GPU at all, and why it gets none by its UUID.
        self._no_gpus: str | None = None
        self._no_uuids: str | None = None

    @classmethod
    @contextmanager
    def on(
        cls, cluster: Cluster, site: Site, start_pods: bool, tell: Callable[[str], None]
    ) -> Iterator[Self]:
        """Hold the node's lease for the trials, so that they and a run never meet."""
        run_id = uuid4()
        trials = cls(cluster, site, run_id, tell)
        lease = NodeLease(cluster, site.node, str(run_id), _OWNER)
        trials._no_pods = (
            _why_not_acquired(cluster, site, lease) if start_pods else "no pod was started"
        )
        if trials._no_pods:
            yield trials
            return
        try:
            with lease.heartbeat():
                yield trials
        except KeyboardInterrupt:
            tell(f"Interrupted. The trial pods on {site.node} have been deleted, and none goes on.")
            raise
        finally:
            lease.release()

    def own_pods(self, plan: RunPlan, candidates: Iterable[RunPlan]) -> list[Diagnosis]:
        """Try the GPUs and the load for a plan, and the model cache for those that may run."""
        if self._no_pods:
            return [Diagnosis("load", "warning", f"not tried: {self._no_pods}")]
        self._tell(f"Starting trial pods on {self._site.node}. Their images may take minutes.")
        return [
            *([self._gpus()] if plan.on_gpu else []),
            self._load(plan),
            *diagnose_model_cache(candidates, partial(output_of_trial, self._cluster)),
        ]

    def mode(self, name: str, plan: RunPlan) -> Verdict:
        """Return the verdict on a configuration in which preflight has found nothing lacking."""
        needs_uuids = (
            named_gpus(plan, plan.tenants[0]) or plan.node.plugin in PLUGINS_WITH_BARE_UUIDS
        )
        if gap := self._no_gpus or (self._no_uuids if needs_uuids else None):
            return Verdict("not ready", gap)
        if gaps := self._gpu_gaps(plan):
            return Verdict("not ready", "; ".join(gaps))
        if why := self._why_it_needs_a_change(plan) or self._no_pods or self._no_tenants:
            return Verdict("not tried", why)
        self._tell(f"Starting a trial tenant for {name}.")
        try:
            return Verdict(
                "ready", try_mode(self._cluster, plan, next(self._attempts), self._inventory)
            )
        except TrialTimeoutError as error:
            return Verdict("not tried", str(error))
        except CotenantError as error:
            return Verdict("not ready", str(error))

    def _gpu_gaps(self, plan: RunPlan) -> list[str]:
        """Return why a run would refuse the driver, or the GPUs' compute or MIG mode."""
        if self._inventory is None:
            return []
        node = NodeFacts.read(self._cluster, self._site.node)
        return [
            *filter(None, [driver_gap(plan, self._inventory.driver)]),
            *unfit_gpus_at_rest(plan, node, self._inventory.gpus),
        ]

    def _gpus(self) -> Diagnosis:
        site = self._site
        fix = (
            f"the site has gpu_access: {site.gpu_access}; find a way that works with: "
            f"cotenant discover {site.node}"
        )
        try:
            self._inventory = inventory = read_gpus(self._cluster, site)
        except TrialTimeoutError as error:
            self._no_tenants = "the GPUs could not be read first; see the row GPUs"
            return Diagnosis("GPUs", "warning", f"not tried: {error}")
        except CotenantError as error:
            self._no_gpus = "the collector would get no GPU; see the row GPUs"
            return Diagnosis("GPUs", "failed", f"{error}; {fix}")
        if any(gpu.mig_mode == "enabled" for gpu in inventory.gpus):
            # Where SYS_ADMIN is forbidden, preflight has refused the mode that needs the instances.
            with suppress(CotenantError):
                self._inventory = inventory = read_gpus(self._cluster, site, monitors_mig=True)
        if problems := gpu_problems(site, inventory.gpus):
            self._no_tenants = "; ".join(problems)
            return Diagnosis("GPUs", "failed", self._no_tenants)
        if foreign_gpu_pods(self._cluster, site.node):
            self._no_tenants = "other pods use the node's GPUs"
        try:
            require_gpu_by_uuid(self._cluster, site, inventory)
        except TrialTimeoutError as error:
            return Diagnosis("GPUs", "warning", f"a GPU by its UUID was not tried: {error}")
        except CotenantError as error:
            self._no_uuids = f"no pod gets a GPU by its UUID; {fix}"
            return Diagnosis("GPUs", "warning", f"no pod gets a GPU by its UUID: {error}")
        found = f"{len(inventory.gpus)} x {inventory.gpus[0].product}"
        return Diagnosis("GPUs", "ok", f"{found}, idle, as the site lists")

    def _load(self, plan: RunPlan) -> Diagnosis:
        stays = why_load_stays(self._cluster, plan)
        try:
            reached = try_load_pod(self._cluster, plan, not stays)
        except TrialTimeoutError as error:
            return Diagnosis("load", "warning", f"not tried: {error}")
        except CotenantError as error:
            return Diagnosis("load", "failed", f"a load pod cannot reach a server: {error}")
        where = f"; it stays on the device's node, since {stays}" if stays else ""
        port = plan.engine.port
        return Diagnosis("load", "ok", f"{reached} reaches port {port} of a server{where}")

    def _why_it_needs_a_change(self, plan: RunPlan) -> str | None:
        if not plan.on_gpu:
            return None
        if changes := planned_switch(self._cluster, plan).changes:
            settings = " and ".join(dict.fromkeys(_SETTINGS[each.setting] for each in changes))
            return f"it needs a change to the node's {settings}, which only a run makes"
        if plan.node.dra_driver and plan.tenants[0].checks("mps_client"):
            return "the DRA driver would change the GPU's compute mode, which only a run allows"
        return None


def _why_not_acquired(cluster: Cluster, site: Site, lease: NodeLease) -> str | None:
    """Take the lease if the node is at rest. A run whose lease has lapsed may still be alive."""
    holding = lease.holding()
    if holding and holding.owner != _OWNER:
        return f"{holding.owner} has the node"
    node = NodeFacts.read(cluster, site.node)
    if node.awaits_gpu_repair:
        return (
            "a run left a GPU in another compute or MIG mode; run the janitor, which names the "
            "command that mends it"
        )
    if node.saved:
        return "a run has not yet restored the node"
    if owner := lease.try_acquire():
        return f"{owner} has the node"
    if holding:
        remove_run(cluster, holding.holder)
    return None
