"""Installs cotenant as a user does: in a new environment that cannot see the checkout."""

import copy
import json
import os
import pwd
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from cotenant.stack.cache import conda_environment

CHECKOUT = Path(__file__).resolve().parents[2]
# Variables with these prefixes are passed on, since they tell installers where the registries are.
_INHERITED_PREFIXES = (
    "PIP_",
    "UV_INDEX",
    "UV_DEFAULT_INDEX",
    "HF_HUB_",
    "HF_ENDPOINT",
    "SSL_",
    "REQUESTS_CA",
)


class Account:
    """A user whose home is `folder`. With `plain`, tests run by root run commands as `nobody`."""

    def __init__(self, folder, plain=False):
        self.folder, self.identity = folder, {}
        folder.mkdir(exist_ok=True)
        if plain and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        self.programs = folder / "my env" / "bin"
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_INHERITED_PREFIXES) or name.lower().endswith("_proxy")
        } | {
            "HOME": str(folder),
            "COTENANT_GPUS": "none",
            "PATH": f"{self.programs}:/usr/local/bin:/usr/bin:/bin",
            # No bytecode, as uv leaves an environment. It also halves the time of these tests.
            "PIP_COMPILE": "0",
        }

    @property
    def cotenant_home(self):
        return Path(self.env.get("COTENANT_HOME", self.folder / ".local/share/cotenant"))

    def start(self, *command, **options):
        return subprocess.Popen(
            list(map(str, command)),
            env=self.env,
            cwd=self.folder,
            umask=0o022,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **self.identity,
            **options,
        )

    def run(self, *command):
        with self.start(*command) as process:
            output, messages = process.communicate()
        assert process.returncode == 0, f"{shlex.join(map(str, command))}\n{output}{messages}"
        return output

    def shell(self, script):
        return self.run("sh", "-ec", script)

    def json(self, *arguments):
        return json.loads(self.run("cotenant", *arguments, "--format", "json"))

    def rows(self, query):
        return self.json("sql", query)

    def in_home(self, name):
        """Return the same account with another COTENANT_HOME."""
        same = copy.copy(self)
        same.env = self.env | {"COTENANT_HOME": str(self.folder / name)}
        return same

    def create_environment(self, version):
        """Create the account's virtual environment with this version of Python.

        The Python is conda-forge's, since the machine's may be in a folder that only root can read.
        """
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(self.folder.parent / "pythons"))
            python = conda_environment("python", [f"python {version}.*"]) / "bin" / "python3"
        self.run(python, "-m", "venv", self.programs.parent)


def add_nimble_model(templates):
    """Write the workload `nimble`, whose requests finish within a point even on a busy machine.

    It uses one thread, very few tokens and no system prompt.
    """
    model = yaml.safe_load((CHECKOUT / "include/templates/workloads/smollm2-135m.yaml").read_text())
    model |= {"input_tokens": 4, "output_tokens": 4, "env": {"OMP_NUM_THREADS": "1"}}
    model["args"] = ["--threads", "1", "--chat-template", "chatml"]
    (templates / "workloads").mkdir(parents=True, exist_ok=True)
    (templates / "workloads/nimble.yaml").write_text(yaml.safe_dump(model))


def build_wheel(folder):
    uv = Path(sys.executable).with_name("uv")
    # uv builds the wheel from the source archive, which tests that the archive is complete too.
    subprocess.run([uv, "build", "--quiet", "--out-dir", folder, CHECKOUT], check=True)
    [wheel] = folder.glob("*.whl")
    return wheel


def code_blocks(page, heading, placeholders):
    """Return the code blocks of one section of the docs, with `placeholders` filled in."""
    section = (CHECKOUT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for placeholder, value in placeholders.items():
        assert placeholder in section
        section = section.replace(placeholder, value)
    return re.findall(r"^```\w+\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
