"""Renders and dry-runs the five-service example with the commands that a user would type."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.five_models import EXAMPLE, use_five_models


@pytest.fixture
def cotenant(tmp_path, monkeypatch):
    use_five_models(tmp_path / "hub", monkeypatch)

    def run(*words):
        command = [Path(sys.executable).with_name("cotenant"), *words, "--conf", EXAMPLE]
        env = os.environ | {"COTENANT_HOME": str(tmp_path / "home")}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_render_prints_a_pod_for_each_service_and_the_layout_to_add(cotenant):
    printed = cotenant("render", "mig")
    assert [each["kind"] for each in yaml.safe_load_all(printed.stdout)] == ["Pod"] * 5
    assert "mig-devices: {3g.20gb: 1, 1g.5gb: 4}" in printed.stderr


def test_a_dry_run_has_each_mode_and_each_service_alone(cotenant):
    options = ["--set", "site=example-gpu", "--set", "modes=[hami,mps,mig]", "--set", "rounds=1"]
    printed = cotenant("run", "compare_modes", *options, "--dry-run", "--format", "json")
    runs = sorted((row["mode"], row["tenants"]) for row in json.loads(printed.stdout))
    assert runs == [*[("exclusive", 1)] * 5, ("hami", 5), ("mig", 5), ("mps", 5)]
    assert "mig-devices: {3g.20gb: 1, 1g.5gb: 4}" in printed.stderr
