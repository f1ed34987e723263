"""The stand-in's GPU driver. The stubs pass every call to it over a Unix socket.

It needs no Kubernetes: `grant_for(pod_uid)` says what a caller may use, or raises RefusedError.
"""

import contextlib
import os
import socket
import struct
import subprocess
import threading

from tests.gpu import hardware
from tests.gpu.caller import Caller
from tests.gpu.cuda_process import CudaProcess
from tests.gpu.hardware import RefusedError, gpu_uuid, mig_uuid
from tests.gpu.mps_control import CommandError, MpsControl
from tests.gpu.stubs import FOREIGN_PROGRAM, MPS_SERVER, build_stubs

_EXIT, _STAY, _DAEMONIZE = range(3)
_RESIDENTS = (MPS_SERVER, FOREIGN_PROGRAM)
_UNKNOWN_ERROR = 999


class Driver:
    """The state of all stand-in GPUs, and the server that answers the stub libraries.

    `enter_node` is the command prefix that runs a program in the node's PID namespace.
    """

    def __init__(self, folder, grant_for, gpus=2, enter_node=(), on_change=lambda: None):
        self.folder = folder
        self.uuids = [gpu_uuid(index) for index in range(gpus)]
        self.card = hardware.A100
        self.version, self.cuda_version = hardware.DRIVER_VERSION, hardware.CUDA_VERSION
        self.compute_modes = dict.fromkeys(self.uuids, hardware.DEFAULT_COMPUTE_MODE)
        self.pending_mig = None  # True or False while a change of MIG mode waits for a reset.
        self.faults = set()
        self.power_follows_load = False
        self.engine_mib = self.mig_profile = None
        # The percentage of the time that a serving engine keeps a GPU busy, if nothing limits it.
        self.engine_demand_pct = 95
        self.processes = []
        self.contexts_created = 0
        self.xids = {uuid: [] for uuid in self.uuids}
        self.mps = MpsControl(self)
        self.lock = threading.RLock()
        self._grant_for, self._enter_node, self._on_change = grant_for, enter_node, on_change
        self._residents, self._callers, self._errors = {}, [], []
        self._resident_arrived = threading.Semaphore(0)

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        build_stubs(self.folder)
        with contextlib.ExitStack() as stack:
            self._listen(stack)
            for name in _RESIDENTS:
                resident = subprocess.Popen([*self._enter_node, self.folder / "bin" / name])
                stack.callback(resident.wait, 10)
                stack.callback(self._hang_up)
                assert self._resident_arrived.acquire(timeout=20), f"{name} did not start"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()
        if self._errors:
            raise self._errors[0]

    @property
    def mps_server_pid(self):
        return self.node_pid(self._residents[MPS_SERVER])

    @property
    def foreign_pid(self):
        return self.node_pid(self._residents[FOREIGN_PROGRAM])

    def node_pid(self, caller):
        return caller.pids[len(self._residents[MPS_SERVER].pids) - 1]

    def shares_node_pids(self, caller):
        return len(caller.pids) == len(self._residents[MPS_SERVER].pids)

    def processes_on(self, gpu):
        return [each for each in self.processes if each.has_context and each.gpu == gpu]

    def _listen(self, stack):
        path = self.folder / "driver.sock"
        path.unlink(missing_ok=True)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        folder = os.open(self.folder, os.O_PATH)
        stack.callback(os.close, folder)
        listener.bind(f"/proc/self/fd/{folder}/{path.name}")  # The real path may be too long.
        path.chmod(0o666)
        listener.listen()
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=listener.accept()[:1], daemon=True
                ).start()

    def _hang_up(self):
        for caller in list(self._callers):
            caller.hang_up()

    def _serve(self, connection):
        with connection, connection.makefile() as lines:
            try:
                caller = Caller(connection)
            except (OSError, IndexError):
                return  # It has ended already.
            self._callers.append(caller)
            with contextlib.suppress(ConnectionError):
                for line in lines:
                    verb, _, argument = line.rstrip("\n").partition(" ")
                    status, numbers, text = self._answer(caller, verb, argument)
                    first, second, *_ = (*numbers, 0, 0)
                    head = struct.pack("qQQq", status, first, second, len(text.encode()))
                    connection.sendall(head + text.encode())
            with self.lock:
                self._callers.remove(caller)
                for each in (each for each in self.processes if each.caller is caller):
                    each.on_exit()
                self.processes = [each for each in self.processes if each.caller is not caller]
                self.mps.forget(caller)
            self._on_change()

    def _answer(self, caller, verb, argument):
        try:
            if verb == "run":
                return self._run(caller, argument)
            if verb == "visible":
                seen = self._grant(caller, "utility").uuids
                return 0, (sum(1 << self.uuids.index(each) for each in seen),), ""
            process = self._process_of(caller)
            with self.lock:
                numbers = getattr(process, f"cu_{verb}")(*map(int, argument.split())) or ()
            self._on_change()
        except RefusedError as error:
            explain = str(error) and verb != "wants_hami"
            return error.code, (), f"[stand-in] {error}\n" if explain else ""
        except Exception as error:  # noqa: BLE001 - raised when the driver stops.
            self._errors.append(error)
            return _UNKNOWN_ERROR, (), f"[stand-in] {error!r}\n"
        return 0, numbers, ""

    def _process_of(self, caller):
        if known := [each for each in self.processes if each.caller is caller]:
            return known[0]
        process = CudaProcess(self, caller, self._grant(caller, "compute"))
        with self.lock:
            # After an exec, the same process calls anew.
            others = [each for each in self.processes if each.caller.pids != caller.pids]
            self.processes = [*others, process]
        return process

    def _grant(self, caller, capability):
        wanted = caller.env.get("NVIDIA_DRIVER_CAPABILITIES", "all").split(",")
        if not {"all", capability} & set(wanted):
            raise RefusedError(f"NVIDIA_DRIVER_CAPABILITIES lacks {capability}")
        return self._grant_for(caller.pod_uid)

    def _run(self, caller, typed):
        if caller.program in _RESIDENTS:
            self._residents[caller.program] = caller
            self._resident_arrived.release()
            return 0, (_STAY,), ""
        try:
            if caller.program == "nvidia-smi":
                return 0, (_EXIT,), self._list_gpus(caller, self._grant(caller, "utility"))
            grant = self._grant(caller, "compute")
            with self.lock:
                text = self.mps.run(caller, grant.uuids, typed)
                is_daemon = any(each.caller is caller for each in self.mps.daemons)
        except RefusedError as error:
            return 127, (_EXIT,), f"{caller.program}: not found [stand-in: {error}]\n"
        except CommandError as error:
            return 1, (_EXIT,), f"{error}\n"
        return 0, (_DAEMONIZE if is_daemon else _EXIT,), text

    def _list_gpus(self, caller, grant):
        if caller.words[1:] != ["-L"]:
            raise CommandError("The stand-in's nvidia-smi knows only -L")
        profile, lines = self.mig_profile, []
        indexes = range(self.card.mig_profiles[profile].per_gpu if profile else 0)
        for ordinal, gpu in enumerate(grant.uuids):
            lines.append(f"GPU {ordinal}: {self.card.product} (UUID: {gpu})\n")
            # A container with every GPU has every instance too.
            own = grant.mig_index if len(grant.uuids) == 1 else None
            lines += [
                f"  MIG {profile:<11} Device {shown:2}: (UUID: {mig_uuid(gpu, profile, index)})\n"
                for shown, index in enumerate(i for i in indexes if own in (None, i))
            ]
        return "".join(lines)
