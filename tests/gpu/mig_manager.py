"""Plays NVIDIA's MIG manager, step by step as in pkg/mig/reconfigure of NVIDIA/mig-parted."""

from tests.gpu.daemon_sets import DEPLOY, DEPLOY_DISCOVERY

MIG_CONFIG = "nvidia.com/mig.config"
MIG_STATE = "nvidia.com/mig.config.state"
MIG_OFF = "all-disabled"

# The manager stops only the Operator's own pods, but these plugins hold the GPUs open as well.
_OTHER_GPU_CLIENTS = {"hami", "volcano", "gpushare", "dra"}
_STEP_S = 0.7


class MigManager:
    def __init__(self, driver, profile, set_labels, clock):
        self._driver, self._profile = driver, profile
        self._set_labels, self._clock = set_labels, clock
        self._last_read, self._work = None, None
        self._labels, self._pods = {}, set()
        self.reboots = 0
        # Once it has made one change, it restarts the GPUs' clients only after a successful one.
        self._clients_on_exit = "true"

    @property
    def is_idle(self):
        return self._work is None

    def step(self, labels, pods):
        """Go on with the change under way, or begin one. `pods` are the roles that have a pod."""
        self._labels, self._pods = labels, pods
        # It ignores a label that has been removed.
        if self.is_idle and (config := labels.get(MIG_CONFIG)) and config != self._last_read:
            self._last_read, self._work = config, self._reconfigure(config)
        if self._work and next(self._work, "ended") == "ended":
            self._work = None

    def _reconfigure(self, config):
        # The manager writes back the labels that it reads now, even if they change in the meantime.
        stopped = {key: self._labels.get(key) == "false" for key in (DEPLOY, DEPLOY_DISCOVERY)}

        def set_state(state, clients):
            deploy = {key: "false" if is_off else clients for key, is_off in stopped.items()}
            self._set_labels((deploy if clients else {}) | {MIG_STATE: state})

        # During its checks, the state is still that of the layout before.
        yield from self._pause()
        layouts = {MIG_OFF: None} | {f"all-{name}": name for name in self._driver.card.mig_profiles}
        if config not in layouts:
            return set_state("failed", self._clients_on_exit)
        wanted = layouts[config]
        # Only the current mode is compared, so a request that is pending stays so.
        if wanted == self._driver.mig_profile:
            return set_state("success", self._clients_on_exit)
        set_state("pending", "paused-for-mig-change")
        own = {"discovery", "nvidia"} if self._profile.plugin == "operator" else {"discovery"}
        yield from self._pause()
        while own & self._pods:
            yield
        if "mig_stuck" in self._driver.faults and wanted:
            while self._labels.get(MIG_CONFIG) == config:
                yield
            return set_state("failed", self._clients_on_exit)
        is_in_use = bool(self._pods & (_OTHER_GPU_CLIENTS | {"nvidia"}))
        if bool(wanted) != bool(self._driver.mig_profile):
            self._driver.pending_mig = bool(wanted)
            if is_in_use or not self._profile.can_reset_gpus:
                if not self._profile.mig_manager_reboots:
                    return set_state("failed", self._clients_on_exit)
                self._set_labels({MIG_STATE: "rebooting"})
                self.reboots += 1
                yield from self._pause()
            self._driver.pending_mig = None
        self._driver.mig_profile = wanted
        self._clients_on_exit = None
        return set_state("success", "true")

    def _pause(self):
        until = self._clock() + _STEP_S
        while self._clock() < until:
            yield
