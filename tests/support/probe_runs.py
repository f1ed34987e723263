"""Runs probes as processes of this machine, and finds their sample logs."""

import os
import subprocess
from pathlib import Path

from cotenant.common.paths import bundled_dir
from cotenant.config.probe_templates import Probe
from cotenant.probes.parser import LogParser
from cotenant.probes.runner import PodSetting, runner_config
from tests.support.pod_programs import PROGRAMS

SAMPLES = bundled_dir() / "include" / "examples" / "probe-logs"
# No GPU has printed it, so it is not shipped.
STAND_IN_SAMPLE = Path(__file__).parents[1] / "gpu" / "gpu-bandwidth-stand-in.log"


def sample_log(name):
    return (STAND_IN_SAMPLE if name == "gpu-bandwidth" else SAMPLES / f"{name}.log").read_bytes()


def parse_log(probe, chunks):
    parser = LogParser(probe)
    return [section for chunk in chunks for section in parser.feed(chunk)], parser.close()


def made_up_probe(**keys):
    usual = {"name": "own", "description": "Ours.", "family": "own", "link": "https://example.org"}
    return Probe.parse(usual | keys, "the test's probe")


class LocalRun:
    def __init__(self, folder, probe, options=None, env=None, **setting):
        folder.mkdir(exist_ok=True)
        places = {
            "programs_dir": str(PROGRAMS),
            "work_dir": str(folder),
            "scratch_dir": str(folder),
        }
        self.probe = probe
        self.config = runner_config(probe, options or {}, PodSetting(**places | setting))
        self.process = subprocess.Popen(
            self.config.command,
            env=os.environ | self.config.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def finish(self):
        self.log, _ = self.process.communicate(timeout=120)
        self.sections, self.summary = parse_log(self.probe, [self.log])
        self.readings = [each for section in self.sections for each in section.readings]
        self.values = {each.name: each.value for each in self.readings}
        return self
