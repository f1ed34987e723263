"""The NVIDIA GPUs of the clouds' machine types. Types with a part of one GPU are not listed."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")


class Machine(NamedTuple):
    gpus: int = 0
    # As the cloud's own label would name it.
    model: str = ""


_AWS_SMALL = {"xlarge": 1, "2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "16xlarge": 1}
_AWS_G5 = _AWS_SMALL | {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
_AWS_G7 = {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 2, "24xlarge": 4, "48xlarge": 8}
_GOOGLE_A = {"1": 1, "2": 2, "4": 4, "8": 8, "16": 16}
_GOOGLE_G2 = {"4": 1, "8": 1, "12": 1, "16": 1, "24": 2, "32": 1, "48": 4, "96": 8}
# Each family's pattern, whose group is the size, with its model and the GPUs of each size.
_FAMILIES: dict[str, tuple[str, Mapping[str, int]]] = {
    r"g4dn\.(\w+)": ("t4", _AWS_SMALL | {"12xlarge": 4, "metal": 8}),
    r"g5\.(\w+)": ("a10g", _AWS_G5),
    r"g5g\.(\w+)": ("t4g", _AWS_SMALL | {"16xlarge": 2, "metal": 2}),
    r"gr?6\.(\w+)": ("l4", _AWS_G5),
    r"g6e\.(\w+)": ("l40s", _AWS_G5),
    r"g7\.(\w+)": ("rtx-pro-4500", _AWS_G7),
    r"g7e\.(\w+)": ("rtx-pro-server-6000", _AWS_G7),
    r"p3(?:dn)?\.(\w+)": ("v100", {"2xlarge": 1, "8xlarge": 4, "16xlarge": 8, "24xlarge": 8}),
    r"p4de?\.(\w+)": ("a100", {"24xlarge": 8}),
    r"p5\.(\w+)": ("h100", {"4xlarge": 1, "48xlarge": 8}),
    r"p5en?\.(\w+)": ("h200", {"48xlarge": 8}),
    r"p6-b200\.(\w+)": ("b200", {"48xlarge": 8}),
    r"p6-b300\.(\w+)": ("b300", {"48xlarge": 8}),
    r"a2-(?:high|mega)gpu-(\d+)g": ("nvidia-tesla-a100", _GOOGLE_A),
    r"a2-ultragpu-(\d+)g": ("nvidia-a100-80gb", _GOOGLE_A),
    r"a3-highgpu-(\d+)g": ("nvidia-h100-80gb", _GOOGLE_A),
    r"a3-megagpu-(\d+)g": ("nvidia-h100-mega-80gb", _GOOGLE_A),
    r"a3-ultragpu-(\d+)g": ("nvidia-h200-141gb", _GOOGLE_A),
    r"a4-highgpu-(\d+)g": ("nvidia-b200", _GOOGLE_A),
    r"g2-standard-(\d+)": ("nvidia-l4", _GOOGLE_G2),
    r"standard_nc(\d+)r?s_v3": ("V100", {"6": 1, "12": 2, "24": 4}),
    r"standard_nd(\d+)rs_v2": ("V100", {"40": 8}),
    r"standard_nc(\d+)as_t4_v3": ("T4", {"4": 1, "8": 1, "16": 1, "64": 4}),
    r"standard_nv(\d+)adm?s_a10_v5": ("A10", {"36": 1, "72": 2}),
    r"standard_nc(\d+)ads_a100_v4": ("A100", {"24": 1, "48": 2, "96": 4}),
    r"standard_nd(\d+)(?:asr|amsr_a100)_v4": ("A100", {"96": 8}),
    r"standard_nc(\d+)adi?s_h100_v5": ("H100", {"40": 1, "80": 2}),
    r"standard_nd(\d+)isr_h100_v5": ("H100", {"96": 8}),
    r"standard_nd(\d+)isr_h200_v5": ("H200", {"96": 8}),
}


def machine_of(labels: Mapping[str, str]) -> Machine:
    """Return the GPUs of a node's instance type. Their number is 0 if the type is not listed."""
    return _machine(next((labels[key] for key in _LABELS if key in labels), ""))


@lru_cache(maxsize=256)
def _machine(instance_type: str) -> Machine:
    # SageMaker's types are EC2's with a prefix.
    name = instance_type.lower().removeprefix("ml.")
    for pattern, (model, sizes) in _FAMILIES.items():
        if (found := re.fullmatch(pattern, name)) and found[1] in sizes:
            return Machine(sizes[found[1]], model)
    return Machine()
