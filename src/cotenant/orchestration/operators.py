"""The pod operators. Their pods outlive the task, and the run's teardown removes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from airflow.sdk import Context
from kubernetes.client import ApiException

from cotenant.cluster.agent_pods import collector_pod, load_pod
from cotenant.cluster.manifests import tenant_objects
from cotenant.cluster.naming import COLLECTOR, CONTAINER, LOAD
from cotenant.cluster.placement import why_load_stays, why_no_host_pid
from cotenant.cluster.pod_base import Manifest
from cotenant.cluster.private_values import PrivateValues
from cotenant.errors import CotenantError
from cotenant.orchestration.evidence import require_idle_gpus, take_evidence
from cotenant.orchestration.faults import inject_faults
from cotenant.orchestration.load import Agenda, measure
from cotenant.orchestration.run import LiveAttempt
from cotenant.orchestration.samples import sampling
from cotenant.orchestration.task_context import failing_plainly, run_of
from cotenant.orchestration.tenant_start import Create, mps_access, start_mps, start_tenant
from cotenant.spec.site import Site


class OutlivingPodOperator(KubernetesPodOperator):
    """Starts pods that are rendered when the task runs.

    They never pass through Airflow's templating, which would evaluate users' text.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(
            base_container_name=CONTAINER,
            random_name_suffix=False,
            # Never attach to a pod of an earlier try.
            durable=False,
            deferrable=False,
            do_xcom_push=False,
            **kwargs,
        )

    @contextmanager
    def on_site(self, site: Site) -> Iterator[None]:
        self.kubernetes_conn_id = site.kubernetes_conn_id
        try:
            yield
        finally:
            # On SIGTERM the provider deletes the pod and lets the task end as if all were well.
            self.require_not_killed()

    def start_pod(
        self,
        pod: Manifest,
        context: Context,
        private: PrivateValues,
        keep: Callable[[Manifest], None],
    ) -> None:
        """`keep` gets the manifest as it is sent, but with marks for its private values."""
        self.pod_template_dict = pod
        request = self.build_pod_request_obj(context)
        keep(marked := self.client.api_client.sanitize_for_serialization(request))
        if (revealed := private.reveal(marked)) != marked:
            request = PodGenerator.deserialize_model_dict(revealed)
        try:
            self.pod = self.get_or_create_pod(request, context)
        except ApiException as error:
            # An admission policy may quote what it refuses, and a run's failure is stored.
            if (told := private.conceal_text(str(error))) != str(error):
                raise CotenantError(told) from None
            raise

    def require_not_killed(self) -> None:
        if self._killed:
            raise CotenantError(f"The task {self.task_id} was told to stop")


class RunPodOperator(OutlivingPodOperator):
    def execute(self, context: Context) -> None:
        with failing_plainly(), run_of(context).step() as attempt, self.on_site(attempt.plan.site):
            self.work(attempt, partial(self._create, attempt, context))

    def work(self, attempt: LiveAttempt, create: Create) -> None:
        raise NotImplementedError

    def _create(self, attempt: LiveAttempt, context: Context, part: str, made: Manifest) -> None:
        self.require_not_killed()
        attempt.require_current()
        if made["kind"] != "Pod":
            self._keep(attempt, f"{part}-{made['kind'].lower()}", made)
            attempt.run.cluster.create(made)
            return
        if attempt.pods.pod(part) is not None:
            raise CotenantError(f"This attempt has a {part} pod already. Clear the whole DAG run.")
        self.start_pod(
            made, context, attempt.run.cluster.private, partial(self._keep, attempt, part)
        )

    @staticmethod
    def _keep(attempt: LiveAttempt, name: str, made: Manifest) -> None:
        attempt.keep_json("manifest", attempt.unused_name(f"manifests/{name}", "json"), made)


class StartCollectorOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        plan = attempt.plan
        if barred := why_no_host_pid(attempt.run.cluster, plan, attempt.identity):
            self.log.warning("The collector keeps to device-level metrics: %s", barred)
        create(COLLECTOR, collector_pod(plan, attempt.identity, not barred))
        with attempt.pods.agent(COLLECTOR) as collector:
            attempt.add_versions(collector.call("describe"))
            if plan.on_gpu:
                require_idle_gpus(attempt, collector)


class StartMpsOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        attempt.keep_json("observation", "mps.json", start_mps(attempt, create))


class DeployTenantsOperator(RunPodOperator):
    """One after the other: servers that start together misjudge each other's memory."""

    def work(self, attempt: LiveAttempt, create: Create) -> None:
        plan, previous = attempt.plan, None
        with sampling(attempt) as store_samples:
            for tenant in plan.start_order:
                if previous:
                    attempt.pods.await_ready(previous, store_samples)
                objects = tenant_objects(
                    plan, attempt.identity, tenant, mps_access(attempt, tenant)
                )
                start_tenant(attempt, tenant, objects, create)
                previous = tenant.name


class LoadOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        if not (agenda := Agenda(attempt)).levels:
            self.log.info("An earlier attempt has measured every level")
            return
        if stays := why_load_stays(attempt.run.cluster, attempt.plan):
            self.log.info("The load pod runs on the device's node: %s", stays)
        create(LOAD, load_pod(attempt.plan, attempt.identity, not stays))
        measure(attempt, agenda)


class FaultsOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        # Clearing this task starts a new attempt, but runs neither the load nor its evidence.
        if not attempt.measurements.has_evidence("after"):
            take_evidence(attempt.run, "after")
        if attempt.plan.params.faults:
            inject_faults(attempt, create)
        else:
            self.log.info("No fault was asked for")
