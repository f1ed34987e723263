"""The GPUs, CPUs and nodes in one of sacct's lists, such as `cpu=8,gres/gpu=2,node=1`."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from cotenant.planning.behaviour import WHOLE

# Old releases print the number of the GPU's plugin in place of its name.
_GPU = re.compile(r"(?:gres[/:])?(?:gpu|7696487)(?::(.+))?")
_MIG_PROFILE = re.compile(r"(?<!\d)(\d)(?:c\.\d)?g\.\d+gb")
# The A30 and the RTX PRO 6000 have four compute slices, and other cards seven.
_OF_FOUR_SLICES = re.compile(r"a30|6000|(?<!\d)(1g\.6|2g\.12|4g\.24|2g\.48|4g\.96)gb")


class Resources(NamedTuple):
    gpus: float
    # 0 where the list does not say.
    cpus: int
    nodes: int


@lru_cache(maxsize=2**16)
def read_resources(cell: str) -> Resources:
    """Read a list of TRES, or of GRES as in `gpu:v100:2`. Raises ValueError, with the cause."""
    counts: dict[str, int] = {}
    for item in filter(None, cell.lower().split(",")):
        name, _, amount = item.strip().rpartition("=" if "=" in item else ":")
        if not name:
            raise ValueError("it is no list of resources, such as cpu=8,gres/gpu=1")
        if re.match(r"(gres/)?(shard|mps)\b", name):
            raise ValueError(
                f"sacct does not say how much of a GPU one {name} is. Remove such jobs, or give "
                "a table with their fractions in a column gpus"
            )
        if name in ("cpu", "node") or _GPU.fullmatch(name):
            if not re.fullmatch(r"[0-9]{1,6}", amount):
                raise ValueError(f"the count of {name} must be a whole number; use --noconvert")
            counts[name] = counts.get(name, 0) + int(amount)
    return Resources(_gpus(counts), counts.get("cpu", 0), counts.get("node", 0))


def _gpus(counts: dict[str, int]) -> float:
    """Count each GPU once: `gres/gpu` is the total, which includes every `gres/gpu:TYPE`."""
    by_type = {found[1]: n for name, n in counts.items() if (found := _GPU.fullmatch(name))}
    total = by_type.pop(None, 0)
    untyped = max(total - sum(by_type.values()), 0)
    gpus = untyped + sum(count * _size(name) for name, count in by_type.items())
    # Down, so that all the MIG instances of a GPU fit on it.
    return math.floor(gpus * WHOLE + 1e-6) / WHOLE if gpus < 1 else math.ceil(gpus - 1e-9)


def _size(gpu_type: str) -> float:
    if not (profile := _MIG_PROFILE.search(gpu_type)):
        return 1
    return int(profile[1]) / (4 if _OF_FOUR_SLICES.search(gpu_type) else 7)
