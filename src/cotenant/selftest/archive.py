"""Builds the self-check: one zip archive that `python3` runs, with our real pod programs in it."""

import io
import json
import zipfile
from collections.abc import Mapping
from importlib.metadata import distribution, version
from pathlib import Path

from cotenant.benchmark.plan.shares import PROBE_STEP_MIB
from cotenant.config.devices import IDLE_MIB, known_cards
from cotenant.config.site import EXAMPLE_SITES, Site
from cotenant.config.templates import Mode
from cotenant.kube.agents import pod_programs
from cotenant.power.params import KERNELS
from cotenant.selftest.assumptions import bundled_catalogue

# Every archive starts with this. Python skips it, and it lets a shell run the file directly.
HEADING = b"#!/usr/bin/env python3\n# cotenant's self-check. Run it with: python3 FILE\n"

# The recorder's time limits and sizes. Ending a stage that hangs, and the last inspection of the
# GPU, add at most 34 s to `limit_s`.
_RECORDER_DEFAULTS = {
    "limit_s": 144,
    "stage_limit_s": 60,
    "baseline_s": 1,
    "watch_s": 1,
    "hog_s": 3,
    "stress_s": 3,
    "copies": 5,
    "copy_sizes_mib": [1, 16, 256],
}
STRESSES = [*((load, 100) for load in KERNELS), ("compute", 50)]


def build_archive(changes: Mapping[str, object] | None = None) -> bytes:
    """Return the bytes of the self-check, a zip file that `python3` runs on a GPU machine.

    `changes` override its settings, such as its time limits.
    """
    folder = Path(__file__).with_name("recorder")
    recorder = {path.name: path.read_text() for path in sorted(folder.glob("*.py"))}
    programs = pod_programs(with_nvml=True) | {"launcher.py": recorder.pop("launcher.py")}
    files = {
        "__main__.py": recorder.pop("entry.py"),
        **{f"recorder/{name}": text for name, text in recorder.items()},
        **{f"programs/{name}": text for name, text in programs.items()},
        "settings.json": json.dumps(_settings() | dict(changes or {}), indent=2),
        "LICENSES.txt": _licences(programs["pynvml.py"]),
    }
    content = io.BytesIO()
    content.write(HEADING)
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            # A ZipInfo has no date of its own, so one release always gives the same bytes.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _settings() -> dict[str, object]:
    """Return the content of the archive's settings.json: time limits and cotenant's constants.

    The self-check runs where cotenant is not installed, so it cannot import them.
    """
    catalogue = bundled_catalogue()
    drivers = [each.get("at_least", 0) for each in catalogue.get(Mode, "mps_v3").installed]
    return {
        **_RECORDER_DEFAULTS,
        "cotenant": version("cotenant"),
        "stresses": STRESSES,
        "idle_mib": IDLE_MIB,
        "probe_step_mib": PROBE_STEP_MIB,
        "sample_period_s": 1 / catalogue.get(Site, EXAMPLE_SITES["gpu"]).telemetry.rate_hz,
        "mps_v3_driver": max(drivers),
        "sms_per_chunk": {
            product: card.get("sms_per_chunk")
            for card in known_cards().values()
            for product in card["products"]
        },
    }


def _licences(pynvml: str) -> str:
    """Return the text of the archive's LICENSES.txt: NVIDIA's licence for pynvml.py, and ours.

    NVIDIA's is taken from the comment atop `pynvml`, since its package has no other copy.
    """
    ours = distribution("cotenant").read_text("licenses/LICENSE")
    nvidias = pynvml.partition("\n\n")[0]
    return f"programs/pynvml.py, from nvidia-ml-py:\n\n{nvidias}\n\nAll other files:\n\n{ours}"
