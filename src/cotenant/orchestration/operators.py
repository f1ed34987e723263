"""The pod operators. Their pods outlive the task, and the run's teardown removes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from airflow.sdk import Context
from kubernetes.client import ApiException, V1ObjectMeta, V1Pod

from cotenant.common.errors import CotenantError, CutOffError
from cotenant.kube.naming import CONTAINER, LOAD
from cotenant.orchestration import task_code
from cotenant.orchestration.task_context import run_of

if TYPE_CHECKING:
    from cotenant.benchmark.run import LiveAttempt
    from cotenant.config.site import Site
    from cotenant.kube.pods import Create, Manifest
    from cotenant.kube.private_values import PrivateValues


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
        keep: Callable[[Manifest], None],
        private: PrivateValues | None = None,
    ) -> None:
        """`keep` gets the manifest as it is sent, but with marks for its private values."""
        self.pod_template_dict = pod
        private = private or task_code.services.private_values_of(context)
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
            raise CutOffError(f"The task {self.task_id} was cut off by SIGTERM")


class RunPodOperator(OutlivingPodOperator):
    def execute(self, context: Context) -> None:
        with (
            task_code.resuming.attended(context),
            run_of(context).step() as attempt,
            self.on_site(attempt.plan.site),
        ):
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
            made, context, partial(self._keep, attempt, part), attempt.run.cluster.private
        )

    @staticmethod
    def _keep(attempt: LiveAttempt, name: str, made: Manifest) -> None:
        attempt.keep_json("manifest", attempt.unused_name(f"manifests/{name}", "json"), made)


class StartCollectorOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        task_code.pod_steps.start_observers(attempt, create)


class StartMpsOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        task_code.pod_steps.start_mps_daemon(attempt, create)


class DeployTenantsOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        def create_and_mind_the_tenant(part: str, made: Manifest) -> None:
            awaited = self.pod
            create(part, made)
            if part == LOAD:
                # SIGTERM deletes this pod, and only the tenant's end would end the wait for it.
                self.pod = awaited

        task_code.pod_steps.deploy_tenants(attempt, create_and_mind_the_tenant)


class LoadOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        if started := attempt.pods.pod(LOAD):
            self._delete_on_kill(started["metadata"])
        task_code.pod_steps.drive_load(attempt, create)

    def _delete_on_kill(self, metadata: Manifest) -> None:
        """An earlier task has started the pod, but its end is what stops this one's load."""
        self.client  # noqa: B018 - made now, since a signal handler must not wait for Airflow.
        self.pod = V1Pod(
            metadata=V1ObjectMeta(name=metadata["name"], namespace=metadata["namespace"])
        )
        self.require_not_killed()


class FaultsOperator(RunPodOperator):
    def work(self, attempt: LiveAttempt, create: Create) -> None:
        task_code.pod_steps.try_faults(attempt, create)
