"""Decide whether the demo runs on this machine's GPU, for `demo` and `doctor` alike."""

from collections.abc import Mapping
from typing import Any

from cotenant.benchmark.plan.settings import DEFAULT_MODEL, DEFAULT_SUITE
from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import EMBEDDED_GPU_SITE, EMBEDDED_SITE, Site
from cotenant.config.templates import Engine, Workload
from cotenant.stack.gpus.engines import LLAMACPP, VLLM, why_no_engine
from cotenant.stack.gpus.survey import Survey, label, survey_gpus
from cotenant.stack.progress import say
from cotenant.study.plan.build import outline_study

MODES = ("exclusive", "native_pair", "mps")
# The workload's own replies would end within milliseconds on a GPU, so that the load generator
# would be measured. No fault is injected, since on a GPU that takes the owner's consent.
PARAMS = {
    "site": EMBEDDED_GPU_SITE,
    "model": DEFAULT_MODEL,
    "suite": DEFAULT_SUITE,
    "input_tokens": 256,
    "output_tokens": 128,
}


def gpu_demo_params(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the defaults of the demo on a GPU, or say why it runs on the CPU and return None.

    `given` are the user's own params. If they ask for what only a GPU can run, there is nothing to
    fall back to, and InputError is raised.
    """
    catalogue, survey = Catalogue(), survey_gpus()
    workload = catalogue.get(Workload, given.get("model", DEFAULT_MODEL))
    engine = catalogue.get(Engine, given.get("engine", workload.engine))
    kinds = _kinds_of_named_modes(catalogue, given)
    reason = (
        "Only CPU modes were named."
        if kinds == {"cpu"}
        else why_not_on_gpu(survey, engine.name) or _why_site_is_stale(catalogue, survey)
    )
    if reason and ("gpu" in kinds or "cpu" not in engine.device_kinds):
        what = "the modes that were named need" if "gpu" in kinds else f"{engine.name} needs"
        raise InputError(f"The demo cannot use a GPU, which {what}. {reason}")
    if reason:
        if survey.has_driver:
            say(f"The demo runs on the CPU. {reason}")
        return None
    say(f"The demo runs on {label(survey.gpus[0])}.")
    if kinds:
        return PARAMS
    if no_mps := survey.why_no_mps():
        say(f"Leaving out mps: {no_mps}")
    return PARAMS | {"modes": [mode for mode in MODES if not (no_mps and mode == "mps")]}


def why_not_on_gpu(survey: Survey, engine: str = LLAMACPP) -> str | None:
    """Return why the demo has to run on the CPU, or None if it can use a GPU."""
    if reason := survey.why_not_now():
        return reason
    reason = why_no_engine(survey, engine)
    if reason and not why_no_engine(survey, VLLM):
        return f"{reason} With `--set engine={VLLM}`, it runs on the GPU."
    return reason


def _kinds_of_named_modes(catalogue: Catalogue, given: Mapping[str, Any]) -> set[str]:
    """Return the device kinds, "cpu" or "gpu", of the modes that the user's params name."""
    named = {key: given[key] for key in ("modes", "arms") if given.get(key)}
    arms = outline_study(catalogue, named | {"site": EMBEDDED_SITE}).arms if named else []
    return {arm.mode.device_kind for arm in arms}


def _why_site_is_stale(catalogue: Catalogue, survey: Survey) -> str | None:
    """Return why the site does not list the GPUs that are idle now, or None if it does.

    `up` does not rewrite the site during a run.
    """
    has_site = EMBEDDED_GPU_SITE in catalogue.names(Site)
    if has_site and catalogue.get(Site, EMBEDDED_GPU_SITE).device.uuid == survey.gpus[0].uuid:
        return None
    return "Another run has the node, so its GPUs cannot be chosen anew."
