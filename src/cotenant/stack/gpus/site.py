"""The site `embedded-gpu`, which describes this machine's GPUs on the embedded node."""

import contextlib
import os
from pathlib import Path

from cotenant.benchmark.deploy.engine_checks import DRIVER_LABEL
from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.devices import device_entry
from cotenant.config.site import EMBEDDED_GPU_SITE, ModelFiles, RuntimeOverride, Site
from cotenant.config.templates import Workload
from cotenant.stack.embedded_site import llamacpp_engines, remove_site, write_site
from cotenant.stack.gpus.engines import LLAMACPP, VLLM, choose_build
from cotenant.stack.gpus.survey import Survey, survey_gpus
from cotenant.stack.node import LocalNode
from cotenant.stack.node.gpu_offer import POD_LIBRARIES, POD_PROGRAMS, RUNTIME_CLASS, GpuOffer
from cotenant.stack.node.layout import SYSTEM_PATH
from cotenant.stack.pod_software import weights_folder


def set_up_gpus(node: LocalNode, cpu_site: Site) -> None:
    """Give the node this machine's GPUs and write their site, or remove both if there are none."""
    survey = survey_gpus()
    if not survey.gpus:
        remove_site(EMBEDDED_GPU_SITE)
        node.withdraw_gpus()
        return
    minors = {gpu.uuid: gpu.minor for gpu in survey.gpus if gpu.minor is not None}
    node.offer_gpus(GpuOffer.of(minors), {DRIVER_LABEL: str(survey.driver_release)})
    write_site(gpu_site(survey, cpu_site))


def gpu_site(survey: Survey, cpu_site: Site) -> Site:
    """Return the site of the chosen GPUs. It shares the CPU site's node, files and programs."""
    gpus, python = survey.gpus, cpu_site.runtimes["collector"]
    shared = {"kubernetes_conn_id", "namespace", "node", "host_paths", "probes"}
    no_mps = survey.why_no_mps()
    return Site.parse(
        cpu_site.model_dump(include=shared, exclude_unset=True)
        | {
            "name": EMBEDDED_GPU_SITE,
            "description": f"{len(gpus)} x {gpus[0].product} of this machine, on the local node.",
            "devices": [device_entry(gpu) for gpu in gpus],
            "runtime_class": RUNTIME_CLASS,
            "runtimes": {"aiperf": python, "collector": python, **_engines(survey, python.image)},
            "models": _models(cpu_site),
            "lacks": {"mps": no_mps} if no_mps else {},
            # The node has no device plugin.
            "mode_options": {"exclusive": {"attach": "uuid"}},
            # A GPU image would set these. A tenant is verified with the `python3` on its PATH.
            "env": {
                "PATH": os.pathsep.join(
                    [POD_PROGRAMS, str(Path(python.program or "").resolve().parent), SYSTEM_PATH]
                ),
                "LD_LIBRARY_PATH": POD_LIBRARIES,
            },
            # The requests keep their usual ratio, scaled down to fit a machine with few cores.
            "resources": {
                "tenant": {"requests": {"cpu": "100m"}},
                "load": {"requests": {"cpu": "200m"}},
            },
        },
        f"the site {EMBEDDED_GPU_SITE}",
    )


def _engines(survey: Survey, image: str | None) -> dict[str, RuntimeOverride]:
    """Return the runtime of each engine that has a build for these GPUs and this driver."""
    runtimes: dict[str, RuntimeOverride] = {}
    for engine, names in ((LLAMACPP, llamacpp_engines()), (VLLM, [VLLM])):
        with contextlib.suppress(InputError):  # `doctor`, and a run that asks for it, say why.
            build = choose_build(engine, survey.gpus[0], survey.driver_release)
            runtime = RuntimeOverride(
                image=image, program=str(build.program), min_driver=build.min_driver
            )
            runtimes |= dict.fromkeys(names, runtime)
    return runtimes


def _models(cpu_site: Site) -> dict[str, ModelFiles]:
    """Return where each workload's model will be once it is downloaded. Pods reach no hub."""
    models = {}
    for workload in Catalogue().readable(Workload):
        if not workload.model.startswith("/"):
            folder = str(weights_folder(workload.model, workload.revision))
            models[workload.model] = ModelFiles(
                revision=workload.revision, model=folder, tokenizer=folder
            )
    for name, gguf in cpu_site.models.items():
        folder = str(weights_folder(name, gguf.revision))
        models[name] = gguf.model_copy(update={"safetensors": folder})
    return models
