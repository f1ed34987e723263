"""The node's one image: an almost empty root, in which pods mount the host's programs."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path

from cotenant.common.errors import CotenantError
from cotenant.stack.node.layout import IMAGE, SYSTEM_PATH

_SYSTEM_FOLDERS = [Path(name) for name in ("/usr", "/bin", "/sbin", "/lib", "/lib64")]
_ETC_FILES = {
    "etc/passwd": b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": b"root:x:0:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files\n",
}


def host_program_folders() -> list[str]:
    """Return the host's folders that a pod must mount to run the host's programs."""
    # Commands such as awk are links that lead through /etc/alternatives.
    folders = [*_SYSTEM_FOLDERS, Path("/etc/alternatives")]
    return [str(folder) for folder in folders if folder.is_dir() and not folder.is_symlink()]


def image_archive() -> bytes:
    """Return the image as a tar archive in the format of `docker save`."""
    sandbox_files, sandbox_command = _sandbox()
    layer = _tar(
        {**_ETC_FILES, **sandbox_files},
        # /root is open, since a pod that is not root may have to reach root's cache through it.
        folders={"etc": 0o755, "pause": 0o755, "root": 0o755, "tmp": 0o1777},
        links={each.name: each.readlink() for each in _SYSTEM_FOLDERS if each.is_symlink()},
    )
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": [f"PATH={SYSTEM_PATH}"], "Cmd": sandbox_command},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    return _tar(files, folders={}, links={})


def _sandbox() -> tuple[dict[str, bytes], list[str]]:
    """Return the files and the command of a pod's sandbox container.

    That container gets no mounts, so the image holds `sleep` with its libraries.
    """
    sleep = shutil.which("sleep", path=SYSTEM_PATH)
    if sleep is None:
        raise CotenantError("The node needs the program `sleep`: install coreutils")
    # ldd fails on a static program, which needs no libraries.
    listing = subprocess.run(
        ["ldd", sleep], env={"PATH": SYSTEM_PATH}, capture_output=True, text=True
    ).stdout
    libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", listing)]
    files = {f"pause/{file.name}": file.read_bytes() for file in (Path(sleep), *libraries)}
    command = ["/pause/sleep", str(2**31 - 1)]
    if loader := next((file for file in libraries if file.name.startswith("ld-")), None):
        command = [f"/pause/{loader.name}", "--library-path", "/pause", *command]
    return files, command


def _tar(
    files: Mapping[str, bytes], folders: Mapping[str, int], links: Mapping[str, Path]
) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, mode in folders.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            archive.addfile(entry)
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, str(target)
            archive.addfile(entry)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755 if name.startswith("pause/") else 0o644
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
