"""Builds NVML's view of the driver's state. Only an engine under a core limit ever idles."""

from tests.gpu import hardware
from tests.gpu.nvml_stub import Gpu, MigInstance, Process

_BUSY_PCT = 95
_LIMIT_REACHED = 0.94
_MPS_SERVER_MIB = 30
_FOREIGN_MIB = 2048


def nvml_gpus(driver, locked_mhz):
    gpus = [_gpu(driver, uuid) for uuid in driver.uuids]
    for gpu in gpus:
        gpu.sm_clock_mhz = locked_mhz.get(gpu.uuid, gpu.sm_clock_mhz)
        if driver.power_follows_load:
            _follow_load(gpu, driver.processes_on(gpu.uuid))
    return gpus


def made_up_power_w(utilization_pct, memory_utilization_pct, sm_clock_mhz):
    core_w = (15 + 1.8 * utilization_pct) * (sm_clock_mhz / 1410) ** 2
    return 50 + core_w + 0.9 * memory_utilization_pct


def _follow_load(gpu, processes):
    gpu.memory_utilization_pct = gpu.utilization_pct // 2
    for busy_pct, memory_pct in (each.stress_pct() for each in processes):
        gpu.utilization_pct = min(100, gpu.utilization_pct + busy_pct)
        gpu.memory_utilization_pct = min(100, gpu.memory_utilization_pct + memory_pct)
    gpu.power_w = made_up_power_w(gpu.utilization_pct, gpu.memory_utilization_pct, gpu.sm_clock_mhz)


def _gpu(driver, uuid):
    on_gpu = driver.processes_on(uuid)
    engines = sum(each.is_engine for each in on_gpu)
    by_instance = {}
    for each in on_gpu:
        use_pct = _sm_use_pct(each, engines, driver) if each.is_engine else 0
        process = Process(driver.node_pid(each.caller), each.held_mib, use_pct, bool(each.mps))
        by_instance.setdefault(each.grant.mig_index, []).append(process)
    instances = []
    if name := driver.mig_profile:
        count, sms, memory_mib = driver.card.mig_profiles[name]
        instances = [
            MigInstance(hardware.mig_uuid(uuid, name, i), sms, memory_mib, by_instance.get(i, []))
            for i in range(count)
        ]
    processes = instances[0].processes if instances else by_instance.setdefault(None, [])
    servers = [server for daemon in driver.mps.daemons for server in daemon.servers.values()]
    if any(each.mps for each in on_gpu) or any(s.is_running and uuid in s.devices for s in servers):
        processes.append(Process(driver.mps_server_pid, _MPS_SERVER_MIB))
    if "foreign_process" in driver.faults:
        processes.append(Process(driver.foreign_pid, _FOREIGN_MIB, sm_pct=30))
    return Gpu.of_card(
        uuid,
        driver.card,
        driver_version=driver.version,
        cuda_version=driver.cuda_version,
        compute_mode=driver.compute_modes[uuid],
        mig_pending=driver.pending_mig,
        power_w=hardware.POWER_W,
        utilization_pct=min(100, sum(each.sm_pct for each in processes)),
        processes=by_instance.get(None, []),
        mig_instances=instances,
        xids=list(driver.xids[uuid]),
    )


def _sm_use_pct(process, engines, driver):
    limit_pct = 100 * process.mps_sms / driver.card.sms if process.mps else 100
    # By default, HAMi throttles a tenant only while another competes with it.
    policy = process.caller.env.get("GPU_CORE_UTILIZATION_POLICY", "default").lower()
    is_switched_on = policy == "force" or (policy == "default" and engines > 1)
    has_core_limit = is_switched_on and 0 < process.grant.core_limit_pct < 100
    if (has_core_limit or limit_pct < 100) and "core_limit_not_enforced" in driver.faults:
        return _BUSY_PCT
    if has_core_limit:
        return process.limited_use_pct()
    return int(min(_LIMIT_REACHED * limit_pct, _BUSY_PCT / engines))
