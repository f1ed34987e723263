"""Checks, before its image is pulled, that an engine can run: the driver and the model cache."""

from collections.abc import Sequence
from typing import NamedTuple

from cotenant.benchmark.deploy.model_access import server_volumes
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import CotenantError
from cotenant.config.expressions import merge
from cotenant.config.templates import Volume
from cotenant.kube.agents import PYTHON
from cotenant.kube.gpu_access import BYPASS_HAMI
from cotenant.kube.naming import COLLECTOR, AttemptId
from cotenant.kube.pods import Manifest, base_container, base_pod, host_volumes

# GPU Feature Discovery sets it, so it is known without starting a pod.
DRIVER_LABEL = "nvidia.com/cuda.driver-version.major"

_REFUSED = "refused: "
# A program that tries the model cache. Its arguments are `read` or `write`, and then folders. It
# leaves no file behind.
CACHE_PROGRAM = f"""
import os, sys, tempfile
for folder in sys.argv[2:]:
    try:
        os.listdir(folder)
        if sys.argv[1] == "write":
            tempfile.TemporaryFile(dir=folder).close()
    except FileNotFoundError:
        pass
    except OSError as error:
        print("{_REFUSED}" + folder + ": " + error.strerror)
"""


def driver_gap(plan: RunPlan, driver_version: str | None) -> str | None:
    """Return why the driver is too old for the engine's image; None if it is not, or is unknown."""
    release = (driver_version or "").partition(".")[0].strip()
    if not (plan.on_gpu and release.isdecimal()):
        return None
    for each in plan.by_workload:
        if int(release) < (needed := _min_driver(each)):
            return (
                f"{each.engine_runtime.image} needs NVIDIA's driver {needed} or later, and the "
                f"node has {driver_version}. Upgrade the driver, or name an image for an older "
                f"CUDA under `runtimes.{plan.engine.name}` in the site (docs/engines.md lists them)"
            )
    return None


def require_driver(plan: RunPlan, driver_version: str | None) -> None:
    """Raise an error if the node's driver is too old for the engine's image."""
    if gap := driver_gap(plan, driver_version):
        raise CotenantError(f"The engine {plan.engine.name} cannot run on {plan.site.node}: {gap}")


def _min_driver(plan: RunPlan) -> int:
    """Return the oldest driver release that the engine's image runs on, or 0 if that is unknown.

    The site's word comes first, and then the engine's for its default image. A mirror's copy is
    known by its name and tag. Nothing is assumed of any other image.
    """
    engine, override = plan.engine, plan.site.runtimes.get(plan.engine.name)
    if override and override.min_driver is not None:
        return override.min_driver
    used, default = (
        image.partition("@")[0].rpartition("/")[2]
        for image in (plan.engine_runtime.image, engine.gpu_image or engine.runtime.image)
    )
    return (engine.min_driver or 0) if used == default else 0


class CacheAccess(NamedTuple):
    """What a plan's servers do in the site's model cache, and as which user."""

    cache: Volume
    user: int
    group: int
    action: str
    folders: tuple[str, ...]

    @property
    def arguments(self) -> list[str]:
        """The arguments of `CACHE_PROGRAM`."""
        return [self.action, *self.folders]


def cache_access(plan: RunPlan) -> CacheAccess | None:
    """Return how the plan's servers use the model cache, or None if they do not."""
    cache = plan.site.hub.cache
    users = [each for each in plan.by_workload if cache in server_volumes(each)]
    if not (cache and users):
        return None
    # The hub's client keeps a folder for each model, and another for that model's locks.
    models = [f"models--{each.workload.model.replace('/', '--')}" for each in users]
    inner = [f"hub/{place}" for name in models for place in (name, f".locks/{name}")]
    inner += [f"hub/{name}/{part}" for name in models for part in ("blobs", "refs", "snapshots")]
    tenant = plan.tenants[0]
    context = {
        **tenant.pod.get("spec", {}).get("securityContext", {}),
        **tenant.container.get("securityContext", {}),
    }
    return CacheAccess(
        cache,
        user=context.get("runAsUser", plan.engine.user),
        group=context.get("runAsGroup", 0),
        action="read" if plan.site.hub.offline else "write",
        folders=(cache.path, *(f"{cache.path}/{each}" for each in ("hub", "hub/.locks", *inner))),
    )


def cache_trial_pod(plan: RunPlan, attempt: AttemptId, access: CacheAccess) -> Manifest:
    """Return a pod that has the cache and the engine's user, but the collector's small image."""
    python = plan.runtime(COLLECTOR, PYTHON)
    container = base_container(plan, "collector", python.image, [python.program], {})
    volumes = [*host_volumes(plan), access.cache]
    pod = base_pod(plan, attempt, "cache", "tenant", container, volumes)
    # Root is left to the image, as it is in the engine's own pod.
    identity = {"runAsUser": access.user, "runAsGroup": access.group} if access.user else {}
    return merge(pod, BYPASS_HAMI, {"spec": {"securityContext": identity}})


def cache_problem(access: CacheAccess, printed: Sequence[str]) -> str | None:
    """Return which access `CACHE_PROGRAM` was denied, with the remedy, or None if it had all."""
    refusals = [line.removeprefix(_REFUSED) for line in printed if line.startswith(_REFUSED)]
    if not refusals:
        return None
    cache = access.cache
    where = f"{cache.host_path} on the node" if cache.host_path else f"the claim {cache.claim}"
    return (
        f"user {access.user} cannot {access.action} the model cache ({refusals[0]}). Give that "
        f"user access to all of {where}, for example with `chmod -R a+rwX`"
    )


def operator_may_grant(plan: RunPlan, access: CacheAccess) -> bool:
    """Tell whether the real pods may get access to the cache although the trial pod did not.

    Dynamo's operator gives its pods an `fsGroup`, with which the kubelet changes the owner of every
    file on some kinds of claim. A trial must change nothing, so its pod has none.
    """
    return plan.engine.operator is not None and access.cache.claim is not None
