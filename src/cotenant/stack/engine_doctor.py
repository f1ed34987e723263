"""The part of `doctor --site` that tries the model cache as each engine's user."""

from collections.abc import Callable, Iterable, Iterator
from uuid import uuid4

from cotenant.cluster.engine_checks import (
    CACHE_PROGRAM,
    cache_access,
    cache_problem,
    cache_trial_pod,
    operator_may_grant,
)
from cotenant.cluster.naming import Attempt
from cotenant.errors import CotenantError
from cotenant.spec.plan import RunPlan
from cotenant.stack.local_doctor import Diagnosis

_NAME = "model cache"


def diagnose_model_cache(
    plans: Iterable[RunPlan], run_trial: Callable[..., list[str]]
) -> Iterator[Diagnosis]:
    """Yield one result for each different user and model among `plans`.

    `run_trial(pod, program, *arguments)` returns the lines that a Python program prints in a pod.
    """
    trials = {access: plan for plan in plans if (access := cache_access(plan))}
    for access, plan in trials.items():
        pod = cache_trial_pod(plan, Attempt(uuid4(), 1), access)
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
