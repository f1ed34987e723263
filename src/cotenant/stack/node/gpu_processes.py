"""Tell pods which processes use a GPU, from outside the node's PID namespace.

NVIDIA's driver answers in the caller's PID namespace and leaves out every process that is not in
it. A collector on the node would therefore miss a job that somebody starts on the host. Older
drivers do worse there: before release 565 they find no details of any listed process, and before
570 their utilisation samples carry the host's PIDs. On the host, every release answers correctly.

Run as `python -m cotenant.stack.node.gpu_processes SOCKET`. A request is one line of JSON that
names one of NVML's functions and a GPU. The client is
`include/collectors/common/nvml_library.py`.
"""

import contextlib
import fcntl
import json
import os
import socket
import socketserver
import struct
import sys
from pathlib import Path
from typing import Any

import pynvml

# An X server keeps about 4 MiB on each GPU that it does not draw with, and a login screen as much
# again. A single 1080p frame takes 8 MiB, and a desktop that is drawn holds many.
DORMANT_GRAPHICS_MIB = 16

_GRAPHICS = "nvmlDeviceGetGraphicsRunningProcesses_v3"
_FIELDS = {
    "nvmlDeviceGetComputeRunningProcesses_v3": ("usedGpuMemory",),
    "nvmlDeviceGetMPSComputeRunningProcesses_v3": ("usedGpuMemory",),
    _GRAPHICS: ("usedGpuMemory",),
    "nvmlDeviceGetProcessUtilization": ("timeStamp", "smUtil"),
}
_NS_GET_PARENT = 0xB702


def program_name(pid: int) -> str | None:
    """Return a process's command name, or None if it cannot be read."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return None


def pid_as_seen_by(viewer: int, pid: int) -> int | None:
    """Return `pid` as the process `viewer` sees it, or None if it is outside that PID namespace."""
    try:
        pids, viewer_pids = _pids(pid), _pids(viewer)
        namespace = os.open(f"/proc/{pid}/ns/pid", os.O_RDONLY)
    except OSError:  # It has ended, or is another user's.
        return None
    try:
        for _ in range(len(pids) - len(viewer_pids)):
            child, namespace = namespace, fcntl.ioctl(namespace, _NS_GET_PARENT)
            os.close(child)
        is_inside = os.path.samestat(os.fstat(namespace), Path(f"/proc/{viewer}/ns/pid").stat())
    except OSError:
        return None
    finally:
        os.close(namespace)
    return pids[len(viewer_pids) - 1] if is_inside else None


def _pids(pid: int) -> list[int]:
    """Return a process's PID in each of its namespaces, from the outermost."""
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return [int(each) for each in status.partition("\nNSpid:")[2].partition("\n")[0].split()]


def _entries(request: dict[str, Any], viewer: int) -> list[dict[str, Any]]:
    """Call the NVML function that a request names, and return an entry for each GPU process.

    PIDs are translated into the namespace of `viewer`, the process that asks. A process outside
    that namespace gets its host PID, negated, unless it is an idle display server, which is left
    out.
    """
    function = request["function"]
    fields, gpu = _FIELDS[function], pynvml.nvmlDeviceGetHandleByUUID(request["uuid"])
    entries = []
    for found in getattr(pynvml, function)(gpu, *request["arguments"]):
        pid, name = pid_as_seen_by(viewer, found.pid), program_name(found.pid)
        if pid is None and name is None and _has_ended(found.pid):
            continue
        held = found.usedGpuMemory if function == _GRAPHICS else None
        if pid is None and held is not None and held <= DORMANT_GRAPHICS_MIB * 2**20:
            continue
        values = {field: getattr(found, field) for field in fields}
        entries.append(values | {"pid": pid or -found.pid, "name": name})
    return entries


def _has_ended(pid: int) -> bool:
    """Return whether the process has ended. It asks the kernel, since hidepid can hide /proc."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class _Handler(socketserver.StreamRequestHandler):
    timeout = 5
    server: "_Server"

    def handle(self) -> None:
        request = json.loads(self.rfile.readline())
        credentials = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        answer: dict[str, Any]
        try:
            self.server.open_nvml()
            answer = {"entries": _entries(request, struct.unpack("iII", credentials)[0])}
        except pynvml.NVMLError as error:
            answer = {"error": error.value}
        self.wfile.write(json.dumps(answer).encode())


class _Server(socketserver.UnixStreamServer):
    """A socket server that holds NVML open only while requests keep coming.

    An open NVML keeps a GPU from being reset, and the driver from being unloaded.
    """

    timeout = 10
    _is_open = False

    def open_nvml(self) -> None:
        if not self._is_open:
            pynvml.nvmlInit()
            self._is_open = True

    def handle_timeout(self) -> None:
        if self._is_open:
            self._is_open = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


def serve(path: Path) -> None:
    """Answer requests on the Unix socket at `path`, until the process is killed."""
    os.chdir(path.parent)  # The whole path may be too long for a socket's.
    path.unlink(missing_ok=True)  # A server that was killed leaves it.
    with _Server(path.name, _Handler) as server:
        path.chmod(0o666)  # For a pod of any user. The node's folder keeps the host's users out.
        while True:
            server.handle_request()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
