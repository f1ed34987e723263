"""The process at the other end of a connection, as the host's /proc shows it."""

import re
import socket
import struct
from pathlib import Path

from tests.gpu.hardware import MIG_PROFILES, mig_uuid, select_devices


class Caller:
    def __init__(self, connection):
        self.connection = connection
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, self.uid, _ = struct.unpack("iII", credentials)
        self._proc = Path(f"/proc/{pid}")
        self.words = self._read("cmdline").split("\0")[:-1]
        self.program = Path(self.words[0]).name
        self.env = dict(each.split("=", 1) for each in self._read("environ").split("\0")[:-1])
        # Its PID in each PID namespace, from the outermost.
        self.pids = [int(each) for each in re.search("NSpid:(.*)", self._read("status"))[1].split()]
        pod = re.search(r"/pods/([-0-9a-f]{36})/etc-hosts /etc/hosts ", self._read("mountinfo"))
        self.pod_uid = pod and pod[1]

    def path(self, path):
        """Return the path on the host of a file that the caller sees at `path`."""
        return self._proc / ("root" if Path(path).is_absolute() else "cwd") / str(path).lstrip("/")

    def cuda_devices(self, uuids):
        """Return the GPUs that CUDA shows the caller. A MIG instance's UUID stands for its GPU."""
        listing = self.env.get("CUDA_VISIBLE_DEVICES", ",".join(uuids))
        if not listing.startswith("MIG-"):
            return select_devices(listing, uuids)
        places = [(name, i) for name, each in MIG_PROFILES.items() for i in range(each.per_gpu)]
        return tuple(gpu for gpu in uuids if any(mig_uuid(gpu, *at) == listing for at in places))

    def hang_up(self):
        try:
            self.connection.shutdown(socket.SHUT_RDWR)
        except OSError:
            return  # It has gone already.

    def _read(self, name):
        return (self._proc / name).read_text(errors="replace")
