"""Decide whether the demo runs on this machine's GPU, for `demo` and `doctor` alike."""

from cotenant.errors import InputError
from cotenant.spec.settings import DEFAULT_MODEL, DEFAULT_SUITE
from cotenant.spec.site import EMBEDDED_GPU_SITE
from cotenant.stack.gpus.engines import LLAMACPP, VLLM, choose_build
from cotenant.stack.gpus.survey import Survey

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


def why_not_on_gpu(survey: Survey, engine: str = LLAMACPP) -> str | None:
    """Return why the demo has to run on the CPU."""
    if reason := survey.why_not_now() or why_no_engine(survey, engine):
        vllm_helps = not survey.why_not_now() and not why_no_engine(survey, VLLM)
        return f"{reason} With `--set engine={VLLM}`, it runs on the GPU." if vllm_helps else reason
    return None


def why_no_engine(survey: Survey, engine: str) -> str | None:
    try:
        choose_build(engine, survey.gpus[0], survey.driver_release)
    except InputError as error:
        return str(error)
    return None
