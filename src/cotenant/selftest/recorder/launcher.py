"""Runs a pod program outside a pod: `launcher.py SCRIPT SETTINGS`.

It replaces the two things that need a pod. Requests arrive on an inherited socket, since every
user of the machine could reach a port. A tenant's processes are known by their working folder,
since a mount point of their own would take root. As on the embedded node, the collector does not
see a display server that only keeps the GPU open.
"""

import contextlib
import runpy
import signal
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import pod_server
import sources

_MPS_PROGRAMS = "nvidia-cuda-mps"
# Xorg keeps a few MiB on every GPU of a workstation, even on one that drives no display.
_DORMANT_GRAPHICS_BYTES = 16 * 2**20


class OwnersByFolder(sources.ProcessOwners):
    """Finds the tenant of a process by its working folder, in place of a mount point."""

    def owner(self, pid: int | str) -> str | None:
        """Return the tenant in whose folder this process runs, or None if it is no tenant's."""
        try:
            folder = str((self._proc / f"{pid}/cwd").readlink())
        except OSError:  # It has ended, or is another user's.
            return None
        return next((name for name, marker in self._markers.items() if marker == folder), None)

    def program_name(self, pid: int) -> str | None:
        """Return the name of a tenant's process or an MPS server. Others' names stay private."""
        name = super().program_name(pid)
        return name if self.owner(pid) or (name or "").startswith(_MPS_PROGRAMS) else None


def _hide_dormant_graphics() -> None:
    """Make NVML's process lists omit graphics processes that hold only a few MiB."""
    # This import is here because only the collector needs NVML's binding.
    import nvml_library

    def ask_about_processes(function: Callable[..., Any], *arguments: object) -> Any:
        found = nvml_library.try_call(function, *arguments)
        if "Graphics" not in function.__name__ or not isinstance(found, list):
            return found
        return [
            each
            for each in found
            if each.usedGpuMemory is None or each.usedGpuMemory > _DORMANT_GRAPHICS_BYTES
        ]

    vars(nvml_library)["ask_about_processes"] = ask_about_processes


def serve(port: int, outbox: pod_server.Outbox, actions: Mapping[str, pod_server.Action]) -> None:
    """Answer requests on the file descriptor `port`, until its other end is closed."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with Connection(port) as connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            number, action, request = connection.recv()
            try:
                answer, error = actions[action](request), None
            except Exception as cause:  # noqa: BLE001 - the recorder stores it.
                answer, error = None, f"{type(cause).__name__}: {cause}"
            connection.send((number, answer, error))


if __name__ == "__main__":
    vars(pod_server)["serve"] = serve
    vars(sources)["ProcessOwners"] = OwnersByFolder
    del sys.argv[0]
    if sys.argv[0].endswith("collector.py"):
        _hide_dormant_graphics()
    runpy.run_path(sys.argv[0], run_name="__main__")
