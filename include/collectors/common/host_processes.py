"""NVML's lists of processes, read on the host where the node has a PID namespace of its own.

The embedded node mounts a socket for this, which `cotenant.stack.node.gpu_processes` serves. On
any other node, a pod with `hostPID` is in the host's namespace and asks NVML itself.
"""

import json
import socket
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pynvml
from nvml_library import Failure, Handle, ask
from sources import Missing

SOCKET = Path("/run/cotenant-gpu-processes/socket")
_TIMEOUT_S = 20


def ask_about_processes(function: Callable[..., Any], gpu: Handle, *arguments: object) -> Any:
    """Return the function's entries, or why they are missing.

    An entry from the host also has a `name`. If its process is outside the node, its `pid` is the
    host's, negated, so that it cannot be taken for a process of the node.
    """
    if not SOCKET.parent.exists():
        return ask(function, gpu, *arguments)
    if isinstance(uuid := ask(pynvml.nvmlDeviceGetUUID, gpu), Missing):
        return uuid
    request = {"function": function.__name__, "uuid": uuid, "arguments": arguments}
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(str(SOCKET))
            connection.sendall(f"{json.dumps(request)}\n".encode())
            with connection.makefile() as reply:
                answer = json.load(reply)
    except (OSError, ValueError) as error:
        return Missing(f"the host did not list the GPU's processes ({error}); run cotenant up")
    if "error" in answer:
        return Failure(f"NVML: {pynvml.NVMLError(answer['error'])}", answer["error"])
    return [SimpleNamespace(**entry) for entry in answer["entries"]]
