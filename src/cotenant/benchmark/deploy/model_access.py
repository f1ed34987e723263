"""How a pod reaches the model or the tokenizer: volumes, the hub's cache and its token."""

from pathlib import PurePosixPath

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.config.templates import Volume
from cotenant.kube.pods import Manifest, env_patch, host_volumes

# Without this, the hub's client in every engine and in AIPerf sends telemetry about its downloads.
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1"}


def server_volumes(plan: RunPlan) -> list[Volume]:
    """Return the volumes of a model server: host paths, its workload's, and the hub's cache."""
    cache = plan.site.hub.cache if _uses_hub(plan.files.model, plan.files.tokenizer) else None
    return [*host_volumes(plan), *plan.workload.volumes, *filter(None, [cache])]


def tokenizers(plan: RunPlan) -> list[str]:
    """Return the path or hub name of each workload's tokenizer."""
    return [each.files.tokenizer for each in plan.by_workload]


def tokenizer_volumes(plan: RunPlan) -> list[Volume]:
    """Return the volumes that the load pod needs for tokenizers, apart from `host_paths`."""
    hub, needed = plan.site.hub, []
    for each in plan.by_workload:
        if not _uses_hub(tokenizer := each.files.tokenizer):
            needed += [volume for volume in each.workload.volumes if lies_in(tokenizer, volume)]
        elif hub.cache and hub.offline:
            needed.append(hub.cache)
    return list(dict.fromkeys(needed))


def hub_access(plan: RunPlan, volumes: list[Volume], *locations: str) -> Manifest:
    """Return a container patch with the hub's variables, for opening these paths or hub names."""
    hub = plan.site.hub
    if not _uses_hub(*locations):
        # HF_HUB_OFFLINE is not set here, since AIPerf would then take a tokenizer's path for a hub
        # name.
        return env_patch(**_NO_TELEMETRY)
    cache = {"HF_HOME": hub.cache.path} if hub.cache and hub.cache in volumes else {}
    offline = {"HF_HUB_OFFLINE": "1"} if hub.offline else {}
    patch = env_patch(**_NO_TELEMETRY, **cache, **offline)
    if hub.token_secret and not hub.offline:
        secret = {"name": hub.token_secret, "key": hub.token_key}
        patch["env"].append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret}})
    return patch


def lies_in(location: str, volume: Volume) -> bool:
    """Tell whether a path is inside the volume's mount point."""
    return PurePosixPath(location).is_relative_to(volume.path)


def _uses_hub(*locations: str) -> bool:
    return not all(location.startswith("/") for location in locations)
