"""Install the engine and download the models that a run on this machine's GPUs needs."""

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import InputError
from cotenant.common.paths import own_command
from cotenant.config.site import EMBEDDED_GPU_SITE
from cotenant.stack.embedded_site import KUBERNETES_CONN_ID, llamacpp_engines
from cotenant.stack.gpus.engines import engine_builds, why_no_engine
from cotenant.stack.gpus.survey import survey_gpus
from cotenant.stack.pod_software import obtain_weights, weights_folder


def obtain_for(plan: RunPlan) -> None:
    """Fetch what is missing. On a cluster this does nothing, since pods fetch their own there."""
    if not plan.on_gpu or plan.site.kubernetes_conn_id != KUBERNETES_CONN_ID:
        return
    if plan.engine.name not in plan.site.runtimes:
        survey, engine = survey_gpus(), plan.engine.name
        reason = why_no_engine(survey, engine) if survey.gpus else None
        unlisted = f"the site {plan.site.name} has no {engine} under `runtimes`."
        raise InputError(f"engine: {reason or unlisted}")
    for each in plan.by_workload:
        _check_files(each)
    for build in engine_builds():
        if str(build.program) == plan.engine_runtime.program:
            build.install()
    for each in plan.by_workload:
        model = each.workload.model, each.workload.revision
        if each.files.model == str(weights_folder(*model)):
            obtain_weights(*model)


def _check_files(plan: RunPlan) -> None:
    name, files = plan.workload.name, plan.files
    for location in (files.model, files.tokenizer):
        if not location.startswith("/"):
            raise InputError(
                f"model: the embedded node's pods reach no hub, and the site {plan.site.name} has "
                f"no copy of {location}. `{own_command()} up` adds each workload's model to "
                f"{EMBEDDED_GPU_SITE}, in one revision; a tokenizer of its own must be a folder."
            )
    is_download = files.model == str(weights_folder(plan.workload.model, plan.workload.revision))
    if is_download and plan.engine.name in llamacpp_engines():
        raise InputError(
            f"engine: llama.cpp needs a GGUF file, and {name} has none. Use engine=vllm, or "
            "give the workload the path of such a file."
        )
