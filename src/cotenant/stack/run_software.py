"""Installs the engines and models that one run on the embedded node needs, on their first use."""

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import InputError
from cotenant.common.paths import command_name
from cotenant.stack.gpus.engines import engine_builds, why_no_engine
from cotenant.stack.gpus.survey import survey_gpus
from cotenant.stack.model_files import obtain_model
from cotenant.stack.pytorch import ENGINE_ENVIRONMENTS


def obtain_engine_and_models(plan: RunPlan) -> None:
    """Install each tenant's engine, and download and convert its model.

    On a user's cluster this does nothing, since pods fetch their own there.
    """
    if not plan.site.is_embedded:
        return
    plans = plan.by_workload
    for each in plans:
        _check_engine(each)
        _check_tokenizer(each)
    for each in plans:
        if copy := each.cached_model:
            obtain_model(copy)
    programs = {each.engine_runtime.program for each in plans}
    for environment in ENGINE_ENVIRONMENTS.values():
        if str(environment.python) in programs:
            environment.install()
    for build in engine_builds():
        if str(build.program) in programs:
            build.install()


def _check_engine(plan: RunPlan) -> None:
    """Refuse an engine for which the site names no program, since the node pulls no image."""
    engine, site = plan.engine.name, plan.site
    if engine in site.runtimes or not (plan.on_gpu or engine in ENGINE_ENVIRONMENTS):
        return
    if plan.on_gpu and (survey := survey_gpus()).gpus and (why := why_no_engine(survey, engine)):
        raise InputError(f"engine: {why}")
    raise InputError(
        f"engine: the site {site.name} has no {engine} under `runtimes`. "
        f"`{command_name()} up` writes the embedded sites anew."
    )


def _check_tokenizer(plan: RunPlan) -> None:
    """Refuse a tokenizer that the load pod could not open, before anything is downloaded."""
    tokenizer, has_hub_cache = plan.files.tokenizer, plan.site.hub.cache and plan.site.hub.offline
    if plan.workload.kind != "batch" and not tokenizer.startswith("/") and not has_hub_cache:
        raise InputError(
            f"model: the embedded node's pods reach no hub, and the site {plan.site.name} has no "
            f"copy of {tokenizer}. Give the workload a `tokenizer` that is a folder."
        )
