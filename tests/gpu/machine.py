"""A machine that has NVIDIA's driver and nothing else, played by the stand-in driver.

No container toolkit or device plugin is played. As with the real driver, a process can use a GPU
only if it has the device nodes, and NVML answers in the caller's PID namespace.
"""

import contextlib
import json
import os
import stat
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from cotenant.common.paths import cache_dir
from tests.gpu.driver import Driver
from tests.gpu.hardware import Grant, RefusedError
from tests.gpu.nvml_stub import STATE_VARIABLE, NvmlStub
from tests.gpu.nvml_view import nvml_gpus
from tests.gpu.stubs import MPS_SERVER

# Linux reserves this major number for local use, so no driver answers to it.
MAJOR = 60
_HERE = Path(__file__).parent


class MachineDriver(Driver):
    def __init__(self, folder, gpus, on_change):
        super().__init__(folder, None, gpus, on_change=on_change)
        # A GPU's minor number need not be its index.
        self.minors = {uuid: gpus - 1 - index for index, uuid in enumerate(self.uuids)}
        self.servers = []

    def node_pid(self, caller):
        return caller.pids[min(1, len(caller.pids) - 1)]

    def shares_node_pids(self, caller):
        return len(caller.pids) == 2

    def host_pids(self):
        """Return each process's PID on the host, by its PID on the node."""
        callers = [*self._residents.values(), *(each.caller for each in self.processes)]
        return {self.node_pid(caller): caller.pids[0] for caller in callers}

    def _grant(self, caller, capability):
        if not caller.pod_uid:
            return Grant(tuple(self.uuids))
        for name in ("nvidiactl", "nvidia-uvm")[: 1 + (capability == "compute")]:
            if not caller.path(f"/dev/{name}").is_char_device():
                raise RefusedError(f"The container has no /dev/{name}")
        nodes = {uuid: caller.path(f"/dev/nvidia{minor}") for uuid, minor in self.minors.items()}
        return Grant(tuple(uuid for uuid, node in nodes.items() if node.is_char_device()))

    def _run(self, caller, typed):
        if "-d" in caller.words:  # An MPS daemon, whose server runs in the same PID namespace.
            self._residents[MPS_SERVER].hang_up()
            user = ["--user", "--preserve-credentials"] if os.geteuid() else []
            enter = ["nsenter", f"--target={caller.pids[0]}", *user, "--pid"]
            self.servers.append(subprocess.Popen([*enter, self.folder / "bin" / MPS_SERVER]))
            assert self._resident_arrived.acquire(timeout=20), "The MPS server did not start"
        return super()._run(caller, typed)


class GpuMachine:
    """A stand-in GPU machine. A command run with `env` finds its driver, and no real one."""

    def __init__(self, gpus=2, cache=None):
        self._count, self._cache = gpus, cache or cache_dir()
        self._is_closed = False
        # Changes to NVML's `Gpu`, and the processes of the host's users, both by the GPU's index.
        self._changes, self._host_processes = {}, {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # The folder lies in the cache, which every pod mounts, so that the stubs can reach
            # their driver.
            self._cache.mkdir(parents=True, exist_ok=True)
            temporary = tempfile.TemporaryDirectory(prefix="stand-in-", dir=self._cache)
            self.folder = Path(stack.enter_context(temporary))
            self.folder.chmod(0o755)
            self._on_host, self._on_node = (NvmlStub(self.folder / n) for n in ("host", "node"))
            self.driver = MachineDriver(self.folder / "driver", self._count, self._update_nvml)
            stack.callback(lambda: [server.wait(10) for server in self.driver.servers])
            stack.enter_context(self.driver)
            self.uuids = self.driver.uuids
            self._build_libraries()
            self._make_device_nodes()
            self._update_nvml()
            self.env = {
                "COTENANT_GPUS": "all",
                "NVIDIA_DEV_ROOT": str(self.folder),
                "LD_LIBRARY_PATH": os.pathsep.join(
                    filter(None, [str(self.folder / "lib"), os.environ.get("LD_LIBRARY_PATH")])
                ),
                "PATH": f"{self.driver.folder / 'bin'}:{os.environ['PATH']}",
            }
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self.driver.lock:
            self._is_closed = True  # Callers that hang up later must not write to the folder.
        self._stack.close()

    def set(self, index, processes=(), **changes):
        """Give a GPU these processes of the host, and these values of `nvml_stub.Gpu`."""
        self._changes[index], self._host_processes[index] = changes, list(processes)
        self._update_nvml()

    def reset(self):
        self._changes, self._host_processes = {}, {}
        self._update_nvml()

    def locked_mhz(self):
        return self._on_host.locked_mhz() | self._on_node.locked_mhz()

    def _update_nvml(self):
        with self.driver.lock:
            if self._is_closed:
                return
            host_pids, on_host, on_node = self.driver.host_pids(), [], []
            for index, plain in enumerate(nvml_gpus(self.driver, {})):
                changes = {"minor": self.driver.minors[plain.uuid]} | self._changes.get(index, {})
                gpu, others = replace(plain, **changes), self._host_processes.get(index, [])
                ours = [replace(each, pid=host_pids[each.pid]) for each in gpu.processes]
                on_host.append(replace(gpu, processes=[*ours, *others]))
                on_node.append(_in_namespace(gpu, others))
            self._on_host.write(on_host)
            self._on_node.write(on_node)

    def _build_libraries(self):
        def build(name, *inputs, **defines):
            """Build a library as the driver installs it: a versioned file, and a link to that."""
            target = self.folder / "lib" / f"{name}.so.{self.driver.version}"
            options = [f"-D{key}={json.dumps(value)}" for key, value in defines.items()]
            options += ["-shared", "-fPIC", f"-Wl,-soname,{name}.so.1,--no-as-needed"]
            sources = [_HERE / "machine_stub.c", *inputs]
            subprocess.run(
                ["gcc", "-Wall", "-Werror", *options, "-o", target, *sources], check=True
            )
            target.with_name(f"{name}.so.1").symlink_to(target.name)

        (self.folder / "lib").mkdir()
        build("libcuda", _HERE / "cuda_stub.c", "-ldl", DRIVER_FOLDER=str(self.driver.folder))
        nvml = self._on_host.folder / "lib" / "libnvidia-ml.so.1"
        build(
            "libnvidia-ml",
            # NVML lists only the GPUs whose device nodes its caller has.
            *(_HERE / "nvml_gate.c", nvml, "-ldl"),
            DRIVER_FOLDER=str(self.driver.folder),
            NVML_STUB=str(nvml),
            HOST_STATE=self._on_host.env[STATE_VARIABLE],
            NODE_STATE=self._on_node.env[STATE_VARIABLE],
            HOST_NAMESPACE=Path("/proc/self/ns/pid").stat().st_ino,
        )

    def _make_device_nodes(self):
        minors = {f"nvidia{minor}": minor for minor in self.driver.minors.values()}
        (self.folder / "dev").mkdir()
        for name, minor in (minors | {"nvidiactl": 255, "nvidia-uvm": 254}).items():
            node = self.folder / "dev" / name
            try:
                os.mknod(node, stat.S_IFCHR, os.makedev(MAJOR, minor))
                node.chmod(0o666)
            except PermissionError:
                node.symlink_to(os.devnull)


def _in_namespace(gpu, others):
    """Return the GPU as the driver shows it inside a PID namespace that lacks `others`.

    This follows NVIDIA's open kernel modules. `gpuGetProcWithObject` leaves out a process outside
    the caller's namespace. Before release 565, `gpuFindClientInfoWithPidIterator` then finds none
    of the listed ones. Before 570, utilisation samples carry the host's PIDs, and so match none.
    """
    release = int(gpu.driver_version.partition(".")[0])
    listed = [replace(each, sm_pct=each.sm_pct * (release >= 570)) for each in gpu.processes]
    hidden = [*others, *(listed if release < 565 else [])]
    return replace(
        gpu,
        processes=listed if release >= 565 else [],
        unlisted_mib=sum(each.memory_mib or 0 for each in hidden),
    )
