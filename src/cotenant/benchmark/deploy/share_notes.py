"""Tells the user, before anything runs, which share each service gets and what that requires."""

from collections.abc import Iterable

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.kube.node.layout_names import layout_to_add


def notes_on_shares(plans: Iterable[RunPlan]) -> list[str]:
    """Return a line with the shares of each plan's services, and one for a MIG layout to add."""
    notes = []
    for plan in plans:
        if len(services := plan.params.tenant_services) > 1:
            sizes = plan.node.mig_profiles or [f"{each.share:.3g}" for each in plan.tenants]
            pairs = (f"{each.name} {size}" for each, size in zip(services, sizes, strict=False))
            notes.append(f"Shares under {plan.mode.name}: {', '.join(pairs)}.")
        if lacking := layout_to_add(plan.node, plan.site):
            notes.append(f"Unless {plan.site.node} has these instances already, {lacking}.")
    return list(dict.fromkeys(notes))
