"""Builds local stand-ins for the three images that the Compose file and our Dockerfile name.

No registry is needed. Each image is a minimal Debian with the real program, and a Dockerfile and
entry point in images/ that follow the upstream images' users, folders and start-up steps.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml
from packaging.requirements import Requirement

from cotenant.common.paths import bundled_dir
from cotenant.stack.cache import cached_folder, conda_environment, unpack_packages
from cotenant.stack.postgres import postgres_programs
from cotenant.stack.processes import run_checked

# Airflow's image is a Debian 12 too.
DEBIAN_RELEASE = "bookworm"
DEBIAN_PACKAGES = "python3,python3-venv,dumb-init,libstdc++6"
DEBIAN_PYTHON = {"python_version": "3.11", "python_full_version": "3.11.2"}


@dataclass(frozen=True)
class BaseImages:
    """The cached files of the stand-in images: a Debian root, and each image's program."""

    debian: Path
    files: dict[str, Path]

    @classmethod
    def download(cls):
        """Fetch what the images hold into the cache. Building them then needs no network."""
        valkey = conda_environment("valkey", ["valkey-server=9.1.0"])
        files = {"airflow": wheels(), "postgres": postgres_programs(), "valkey": valkey}
        return cls(debian_root(), files)

    def build(self, engine):
        """Build the stand-in images in `engine`, under the tags of the upstream images."""
        debian = import_once(engine, self.debian)
        for name, tag in upstream_tags().items():
            folder = self.files[name]
            arguments = {"DEBIAN": debian, "FILES": import_once(engine, folder), "PREFIX": folder}
            options = [f"--build-arg={key}={value}" for key, value in arguments.items()]
            engine.docker("build", "--tag", tag, *options, Path(__file__).parent / "images" / name)


def upstream_tags():
    """Return the tags of the Postgres, Valkey and Airflow images that the deployment names."""
    services = yaml.safe_load((bundled_dir() / "docker-compose.yaml").read_text())["services"]
    [airflow] = re.findall(r"^FROM (\S+)", (bundled_dir() / "deploy/Dockerfile").read_text(), re.M)
    return {
        "postgres": services["postgres"]["image"],
        "valkey": services["broker"]["image"],
        "airflow": airflow,
    }


def import_once(engine, folder):
    """Import a cached folder as an image, unless that was done before, and return its tag."""
    tag = f"localhost/{folder.name}"
    if not engine.docker("images", "--quiet", tag):
        with subprocess.Popen(["tar", "-c", "-C", folder, "."], stdout=subprocess.PIPE) as tar:
            path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            engine.docker("import", "--change", path, "-", tag, stdin=tar.stdout)
        assert tar.returncode == 0
    return tag


def debian_root():
    """Return a cached folder that holds the root file system of a minimal Debian."""

    def build(folder):
        tools = cached_folder(
            "mmdebstrap",
            DEBIAN_RELEASE,
            "Unpacking mmdebstrap",
            lambda target: unpack_packages(["mmdebstrap"], target),
        )
        options = ["--mode=root", "--variant=essential", f"--include=passwd,{DEBIAN_PACKAGES}"]
        # It mounts /dev, /proc and /sys in the new root, which the host must not see.
        command = ["unshare", "--mount", tools / "usr/bin/mmdebstrap", *options]
        run_checked([*command, DEBIAN_RELEASE, folder], os.environ | {"LC_ALL": "C"})

    recipe = f"{DEBIAN_RELEASE} {DEBIAN_PACKAGES}"
    return cached_folder("debian-root", recipe, "Installing a minimal Debian", build)


def wheels():
    """Return a folder with every wheel that deploy/Dockerfile asks pip for."""
    files = [bundled_dir() / name for name in ("requirements.txt", "requirements-celery.txt")]
    pins = [Requirement(line) for file in files for line in file.read_text().splitlines()]
    wanted = [
        f"{pin.name}{pin.specifier}"
        for pin in pins
        if pin.marker is None or pin.marker.evaluate(DEBIAN_PYTHON)
    ]

    def build(folder):
        download = [sys.executable, "-m", "pip", "download", "--dest", folder, "--no-cache-dir"]
        download += ["--only-binary=:all:", "--python-version", DEBIAN_PYTHON["python_version"]]
        run_checked([*download, "pip", "hatchling"])
        run_checked([*download, "--no-deps", *wanted])

    return cached_folder("image-wheels", " ".join(wanted), "Downloading the image's wheels", build)
