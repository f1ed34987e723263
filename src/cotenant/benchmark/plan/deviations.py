"""How a run departs from the published study that its suite repeats."""

from collections.abc import Mapping

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.serving import prefix_caching

_FIXED_BY_A_SUITE = (
    "model",
    "engine",
    "gpus",
    "concurrency",
    "trials",
    "duration_s",
    "input_tokens",
    "output_tokens",
)


def deviations(plan: RunPlan, versions: Mapping[str, str | None]) -> list[str] | None:
    """Return how a run differs from the published study, or None if its suite repeats no study.

    `versions` holds the software and hardware versions that have been observed so far.
    """
    suite, study = plan.suite, plan.suite.published
    if study is None:
        return None
    pairs = {name: (getattr(plan.params, name), getattr(suite, name)) for name in _FIXED_BY_A_SUITE}
    pairs["prefix caching"] = (
        prefix_caching(plan.engine, suite, plan.params),
        suite.prefix_caching,
    )
    usual = {"arrival": "closed", "load_split": "equal", "models": []}
    pairs |= {name: (getattr(plan.params, name), value) for name, value in usual.items()}
    found = [
        f"{name} is {used}, not {wanted}"
        for name, (used, wanted) in pairs.items()
        if wanted is not None and used != wanted
    ]
    found += ["the prompts come from a dataset"] * bool(plan.params.dataset)
    if suite.engine_tuning == "automatic" and any(tenant.pinned for tenant in plan.tenants):
        found.append(f"the engine is given {plan.engine_tuning}, and is not left to choose")
    found += _arm_deviations(plan)
    for name, wanted in study.versions.items():
        if wanted not in (seen := versions.get(name) or "unknown"):
            found.append(f"{name} is {seen}, not {wanted}")
    return [*found, *study.always_differs]


def _arm_deviations(plan: RunPlan) -> list[str]:
    """Return how the run differs from the published configuration that it is closest to."""
    defaults = {name: option.default for name, option in plan.mode.options.items()}
    defaults |= {"memory_use": type(plan.params).model_fields["memory_use"].default}
    wanted = {"tenants": 1 if plan.mode.single_tenant else 2, "share": "equal", **defaults}
    differences = [
        [
            f"{name} is {plan.settings[name]}, not {value}"
            for name, value in (wanted | arm).items()
            if plan.settings.get(name, value) != value
        ]
        for arm in plan.suite.arms
        if arm["mode"] == plan.mode.name
    ]
    return min(differences, key=len, default=[f"the study has no arm {plan.mode.name}"])
