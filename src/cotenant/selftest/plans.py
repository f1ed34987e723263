"""Plans the runs that the recorder stands in for, so that a run's own checks can judge them."""

from collections.abc import Mapping
from typing import Any

from cotenant.paths import bundled_dir
from cotenant.selftest.recorder.sharing import CONFIGURATIONS
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.plan import RunPlan, plan_run
from cotenant.spec.site import EXAMPLE_SITES, Site

_SITE = "selftest"
# The smallest model, so that the plan fits any card. No engine is started.
_PARAMS = {"site": _SITE, "model": "smollm2-135m", "tenants": 2}


def bundled_catalogue(site: dict[str, Any] | None = None) -> Catalogue:
    """Return the templates as shipped, since the recorder knows nothing of the user's own."""
    return Catalogue([bundled_dir() / "include" / "templates"], lambda _: site)


def plan_pair(configuration: str, device: Mapping[str, object] | None = None) -> RunPlan:
    """Return the plan of two equal tenants on `device`, or else on the example site's GPU."""
    example = bundled_catalogue().get(Site, EXAMPLE_SITES["gpu"])
    site = example.model_dump(exclude_unset=True)
    if device:
        site["devices"] = [{"name": "gpu0", "kind": "gpu", **device}]
    mode, options, *_ = CONFIGURATIONS[configuration]
    return plan_run(bundled_catalogue(site), mode, _PARAMS | options)
