"""Finds the true cause of a step's failure when its pods were ended from outside."""

from collections.abc import Iterator
from contextlib import contextmanager

from cotenant.common.errors import CutOffError
from cotenant.kube.client import Cluster
from cotenant.kube.naming import AttemptId
from cotenant.kube.pod_status import was_lost

ALL_PODS_LOST = (
    "All of the run's pods were ended from outside, as happens when a node is restarted or drained"
)


def are_all_lost(cluster: Cluster, attempt: AttemptId) -> bool:
    return all(was_lost(pod) for pod in cluster.pods(attempt.labels))


@contextmanager
def blaming_lost_pods(cluster: Cluster, attempt: AttemptId) -> Iterator[None]:
    """Raise `CutOffError` in place of any error, if the pods that were there are all gone.

    A node's restart shows in many ways, such as a command in a pod that ends without output.
    """
    had_pods = not are_all_lost(cluster, attempt)
    try:
        yield
    except CutOffError:
        raise
    except Exception as error:
        if had_pods and are_all_lost(cluster, attempt):
            raise CutOffError(ALL_PODS_LOST) from error
        raise
