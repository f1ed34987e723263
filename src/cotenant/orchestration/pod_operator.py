"""The operator that starts a job's pods. They outlive its task, and the teardown removes them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from airflow.sdk import Context
from kubernetes.client import ApiException

from cotenant.common.errors import CotenantError, CutOffError
from cotenant.jobs.job import Attempt
from cotenant.kube.pods import CONTAINER, Create, Manifest


class _Terminated(BaseException):
    """Ends a step on SIGTERM. It is no `Exception`, so that no handler in the step swallows it."""


class StartPodsOperator(KubernetesPodOperator):
    """Runs `step(attempt, create)`, in which each call of `create` starts a pod.

    The step renders its manifests when the task runs. They never pass through Airflow's
    templating, which would evaluate users' text. `enter_attempt` yields the live attempt, or None
    for a job that needs no node.
    """

    def __init__(
        self,
        *,
        enter_attempt: Callable[[Context], AbstractContextManager[Attempt[Any] | None]],
        step: Callable[[Any, Create], None],
        **kwargs: Any,
    ) -> None:
        super().__init__(
            base_container_name=CONTAINER,
            random_name_suffix=False,
            # Never attach to a pod of an earlier try.
            durable=False,
            deferrable=False,
            do_xcom_push=False,
            **kwargs,
        )
        self.enter_attempt, self.step = enter_attempt, step
        self._is_in_step = self._got_sigterm = False

    def execute(self, context: Context) -> None:
        with self.enter_attempt(context) as attempt:
            if attempt is None:
                self.log.info("This job works from stored data, and starts no pod")
                return
            self.kubernetes_conn_id = attempt.plan.site.kubernetes_conn_id
            try:
                self._is_in_step = True
                if self._got_sigterm:
                    raise _Terminated
                self.step(attempt, partial(self._create, attempt, context))
            except _Terminated:
                raise CutOffError(f"The task {self.task_id} was cut off by SIGTERM") from None
            finally:
                self._is_in_step = False

    def on_kill(self) -> None:
        """Interrupt the step. Airflow calls this from its handler of SIGTERM."""
        self._got_sigterm = True
        if self._is_in_step:
            self._is_in_step = False
            raise _Terminated

    def _create(
        self, attempt: Attempt[Any], context: Context, part: str, manifest: Manifest
    ) -> None:
        """Create a pod or other Kubernetes object, and store its manifest with secrets redacted.

        `part` is the name under which the manifest is stored with the attempt.
        """
        attempt.require_current()
        cluster, metadata = attempt.job.cluster, manifest["metadata"]
        if manifest["kind"] != "Pod":
            attempt.save_manifest(f"{part}-{manifest['kind'].lower()}", manifest)
            cluster.create(manifest)
            return
        if cluster.pod(metadata["namespace"], metadata["name"]):
            raise CotenantError(f"This attempt has a {part} pod already. Clear the whole DAG run.")
        self.pod_template_dict = manifest
        request = self.build_pod_request_obj(context)
        redacted = self.client.api_client.sanitize_for_serialization(request)
        attempt.save_manifest(part, redacted)
        if (complete := cluster.private.resolve_placeholders(redacted)) != redacted:
            request = PodGenerator.deserialize_model_dict(complete)
        try:
            self.get_or_create_pod(request, context)
        except ApiException as error:
            # An admission policy may quote what it refuses, and a run's failure is stored.
            if (message := cluster.private.redact_text(str(error))) != str(error):
                raise CotenantError(message) from None
            raise
