"""Gives the real local node stand-in GPUs, and the sharing stacks that hand them out.

Pods, schedulers and the kubelet are real. The driver, NVML, MPS and the device plugins are
played by the modules beside this one, so no timing taken here says anything about a GPU.
"""

import contextlib
import threading
from pathlib import Path

import httpx

from cotenant.stack.node.layout import SYSTEM_PATH
from tests.gpu.cluster import ApiError, Cluster
from tests.gpu.dra_plugin import DraPlugin
from tests.gpu.driver import Driver
from tests.gpu.gpu_operator import PLUGINS, GpuOperator
from tests.gpu.installed import install
from tests.gpu.nvml_gate import build_nvml_gate
from tests.gpu.nvml_stub import NvmlStub
from tests.gpu.nvml_view import nvml_gpus
from tests.gpu.placement import Placement
from tests.gpu.profiles import EVERY_STACK
from tests.gpu.runtime import Runtime
from tests.gpu.schedulers import schedule
from tests.gpu.stacks import Stacks
from tests.gpu.stubs import write_engine_wrapper

FAULTS = {
    "spread",  # Tenants land on different GPUs, whatever their pins.
    "cap_not_enforced",  # A memory cap is shown, and allocations pass it.
    "core_limit_not_enforced",  # A limited engine uses 95%, and an MPS client sees every SM.
    "outside_mps",  # Clients silently run without MPS.
    "mps_server_fails",  # Clients get error 805.
    "foreign_process",  # A stranger's process runs on every GPU.
    "mig_stuck",  # A MIG change stays pending, until the label changes again.
    "no_hami_library",  # HAMi's library is not loaded, so none of its limits apply.
    "faults_do_nothing",  # A kernel that should fault runs to its end.
    "faults_reach_the_node",  # A kernel's fault hits every process on every GPU.
    "wrong_results",
}

_POLL_S = 0.3
_RACES = (404, 409)


class GpuNode:
    """The stand-in GPUs of a node.

    Every pod needs `env`, and `host_paths` mounted read-only at the same paths.
    """

    def __init__(self, node, folder, gpus=2, profile=EVERY_STACK):
        self._folder = Path(folder).resolve()
        self._cluster = Cluster(node)
        self._driver = Driver(
            self._folder / "driver",
            lambda pod_uid: self._placement.grant_for(pod_uid),
            gpus,
            self._cluster.enter_node(),
            on_change=self._update_nvml,
        )
        self.uuids = self._driver.uuids
        dra = DraPlugin(self._cluster, self.uuids)
        self._operator = GpuOperator(self._cluster, self._driver, dra, profile)
        # Where a node without NVIDIA's runtime keeps the files that its pods must mount.
        self.driver_folder = self._folder / "host-driver"
        runtime = Runtime(profile, self.driver_folder)
        self._stacks = Stacks(self._cluster, self._operator, self._driver, runtime, profile)
        self._placement = Placement(self._cluster, self._stacks, self._driver)
        self._nvml, self._in_nvml = NvmlStub(self._folder / "nvml"), None
        self._stopping, self._error = threading.Event(), None

        self.profile, self.operator, self.driver = profile, self._operator, self._driver
        self.plugins, self.history = PLUGINS, self._operator.history
        self.host_paths = [str(self._driver.folder), str(self._nvml.folder)]
        self.env = self._nvml.env | {
            "LD_LIBRARY_PATH": f"{self._driver.folder}/lib:{self._nvml.env['LD_LIBRARY_PATH']}",
            "PATH": f"{self._driver.folder}/bin:{SYSTEM_PATH}",
        }

    @property
    def faults(self):
        return self._driver.faults

    @faults.setter
    def faults(self, names):
        self._driver.faults = set(names)

    @property
    def power_follows_load(self):
        """Whether power depends on the load. If not, every GPU draws `hardware.POWER_W`."""
        return self._driver.power_follows_load

    @power_follows_load.setter
    def power_follows_load(self, is_on):
        self._driver.power_follows_load = is_on

    @property
    def locked_mhz(self):
        return self._nvml.locked_mhz()

    @property
    def mps_daemons(self):
        return self._driver.mps.daemons

    @property
    def kai_hami_core(self):
        return self._stacks.kai_hami_core

    @kai_hami_core.setter
    def kai_hami_core(self, is_on):
        self._stacks.kai_hami_core = is_on

    @property
    def engine_mib(self):
        """The memory that each engine takes.

        None means 80% of its share, or 4096 MiB without one.
        """
        return self._driver.engine_mib

    @engine_mib.setter
    def engine_mib(self, size_mib):
        self._driver.engine_mib = size_mib

    def engine_wrapper(self, real_program):
        return write_engine_wrapper(self._driver.folder, real_program)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self._cluster.close)
            stack.enter_context(self._driver)
            self._update_nvml()
            build_nvml_gate(self._driver.folder, self._nvml.folder)
            self.driver_folder.mkdir(exist_ok=True)
            for path in install(self._cluster, self.profile):
                stack.callback(self._cluster.delete, path)
            self._set_own_taints(self.profile.taints)
            stack.callback(self._set_own_taints, {})
            self._operator.install()
            stack.callback(self._operator.uninstall)
            controller = threading.Thread(target=self._control, daemon=True)
            controller.start()
            stack.callback(controller.join)
            stack.callback(self._stopping.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        # A node that a test has stopped needs no clearing.
        with contextlib.suppress(httpx.TransportError):
            self._stack.close()
        if self._error:
            raise self._error

    def _set_own_taints(self, wanted):
        if not self.profile.taints:
            return
        found = self._cluster.get(self._cluster.node_path)["spec"].get("taints", [])
        taints = [each for each in found if each["key"] not in self.profile.taints]
        taints += [{"key": k, "value": v, "effect": "NoSchedule"} for k, v in wanted.items()]
        self._cluster.patch(self._cluster.node_path, {"spec": {"taints": taints}})

    def _control(self):
        while not self._stopping.wait(_POLL_S):
            try:
                self._step()
            except httpx.TransportError:
                continue
            except Exception as error:  # noqa: BLE001 - raised when the stand-in stops.
                if not (isinstance(error, ApiError) and error.status in _RACES):
                    self._error = self._error or error

    def _step(self):
        self._update_nvml()
        node = self._cluster.get(self._cluster.node_path)
        self._operator.step(node)
        schedule(self._cluster, self._placement, node)
        if unknown := set(self.faults) - FAULTS:
            raise ValueError(f"Unknown faults: {unknown}")

    def _update_nvml(self):
        with self._driver.lock:
            gpus = nvml_gpus(self._driver, self.locked_mhz)
            for gpu in gpus:
                gpu.virtualization_mode = int(not self.profile.can_reset_gpus)
            if gpus != self._in_nvml:
                self._nvml.write(gpus)
                self._in_nvml = gpus
