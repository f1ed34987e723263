"""Sets up docker-compose.yaml as a user does, and resolves it with Compose but no engine."""

import json
import os
import shutil
import subprocess

from cotenant.common.paths import bundled_dir
from cotenant.stack.cache import conda_environment


def deployment_tools():
    packages = ["docker-compose=5.5.1", "valkey-server=9.1.0", "shellcheck=0.11.0"]
    return conda_environment("deployment-tools", packages) / "bin"


class ComposeProject:
    """A copy of the deployment's files, so that the checkout's own .env is left alone."""

    def __init__(self, folder):
        self.folder, self.env_file = folder, folder / ".env"
        shutil.copytree(bundled_dir() / "deploy", folder / "deploy")
        shutil.copy(bundled_dir() / "docker-compose.yaml", folder)

    def call(self, *command, expect=0, path=os.defpath):
        done = subprocess.run(
            command,
            cwd=self.folder,
            env={"PATH": path, "HOME": str(self.folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def configure(self, *arguments, expect=0):
        return self.call("deploy/configure.sh", *arguments, expect=expect)

    def settings(self):
        return dict(line.split("=", 1) for line in self.env_file.read_text().splitlines())

    def add_setting(self, line):
        with self.env_file.open("a") as file:
            print(line, file=file)

    def config(self, expect=0):
        compose = deployment_tools() / "docker-compose"
        return self.call(compose, "config", "--format", "json", expect=expect)

    def services(self):
        # Compose prints a file that it could read again, in which a $ is doubled.
        return json.loads(self.config().stdout.replace("$$", "$"))["services"]
