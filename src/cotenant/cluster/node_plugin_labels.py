"""Works out which labels stop and start device plugins, from the selectors of their DaemonSets.

Only labels that the site lists under `plugins` are ever changed. A switch is refused unless the
selectors show that it would work, and that setting the labels back would undo it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from cotenant.cluster.naming import HELD_TAINT
from cotenant.cluster.node_facts import SHARING_LABEL, NodeFacts
from cotenant.cluster.node_plugins import (
    DEPLOY_PREFIX,
    GPU_PLUGINS,
    HAMI,
    OTHER_PLUGIN,
    RIVALS,
    Daemon,
    of_plugin,
)
from cotenant.spec.site import NVIDIA_PLUGIN, Site

# The MIG manager stops and restarts the DaemonSets that select one of these.
_PAUSED_FOR_MIG = {f"{DEPLOY_PREFIX}device-plugin", f"{DEPLOY_PREFIX}client"}

LabelChanges = dict[str, str | None]


@dataclass
class PluginSwitch:
    labels: LabelChanges = field(default_factory=dict)
    # These hold only during the switch, and during the switch back: they restart a plugin.
    pause: LabelChanges = field(default_factory=dict)
    pause_back: LabelChanges = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)


def rivals_of(plugin: str | None, node: NodeFacts) -> list[Daemon]:
    """Return the node's pods that compete with this plugin for the resource nvidia.com/gpu."""
    return of_plugin(node.daemons, *(RIVALS - {plugin})) if plugin in RIVALS else []


def plan_plugins(
    wanted: str | None, node: NodeFacts, site: Site, changes_mig: bool
) -> PluginSwitch:
    """Return the switch after which `wanted` runs with no rival. None needs no plugin.

    With `changes_mig`, it also stops the plugins that the MIG manager does not know of. They keep
    the GPUs open, and so would make the change fail.
    """
    return _Planner(wanted, node, site, changes_mig).plan()


class _Planner:
    def __init__(self, wanted: str | None, node: NodeFacts, site: Site, changes_mig: bool) -> None:
        self._wanted, self._node, self._site = wanted, node, site
        self._changes_mig = changes_mig
        pods = of_plugin(node.daemons, *GPU_PLUGINS, OTHER_PLUGIN)
        self._running = [node.placement_of(each) for each in pods]
        self._installed = of_plugin(node.daemon_sets, *GPU_PLUGINS)
        self._switch = PluginSwitch()

    def plan(self) -> PluginSwitch:
        switch, wanted = self._switch, self._wanted
        rivals = [self._node.placement_of(each) for each in rivals_of(wanted, self._node)]
        starts = wanted is not None and not self._runs(wanted)
        in_the_way = [*rivals, *self._blocking_mig()]
        if not (starts or in_the_way):
            return switch
        if self._node.daemon_sets is None:
            switch.gaps.append(
                "a device plugin would have to start or stop, and cotenant may not list "
                f"DaemonSets: apply the output of `cotenant rbac --site {self._site.name}`"
            )
            return switch
        if wanted and starts:
            self._start(wanted)
        if switch.gaps:
            return switch
        for daemon in in_the_way:
            if daemon.plugin == wanted:
                switch.pause |= self._stop(daemon)
            elif daemon.selects(self._after):
                switch.labels |= self._stop(daemon)
        switch.pause_back |= switch.pause
        if {each.plugin for each in self._running} >= RIVALS:
            self._restart_after_rival()
        switch.gaps += [] if switch.gaps else self._obstacles()
        switch.gaps = list(dict.fromkeys(switch.gaps))
        return switch

    @property
    def _after(self) -> LabelChanges:
        return self._node.labels | self._switch.labels

    @property
    def _has_unseen_plugin(self) -> bool:
        """Return whether GPUs are offered by a host's service, or by a pod that is not known."""
        offers = any(name.startswith("nvidia.com/") for name in self._node.resources)
        return offers and not of_plugin(self._running, *RIVALS)

    def _runs(self, plugin: str) -> bool:
        if of_plugin(self._running, plugin):
            return True
        if plugin == NVIDIA_PLUGIN and self._has_unseen_plugin:
            return not self._stops_unknown_plugin(self._site.plugins.get(plugin, {}))
        return False

    def _stops_unknown_plugin(self, labels: LabelChanges | dict[str, str]) -> bool:
        unknown = of_plugin(self._running, OTHER_PLUGIN)
        return any(not each.selects(self._node.labels | labels) for each in unknown)

    def _blocking_mig(self) -> list[Daemon]:
        plugins = of_plugin(self._running, *GPU_PLUGINS) if self._changes_mig else []
        return [each for each in plugins if not each.label_keys & _PAUSED_FOR_MIG]

    def _start(self, plugin: str) -> None:
        switch, given = self._switch, self._site.plugins.get(plugin)
        sets = of_plugin(self._installed, plugin)
        if plugin in GPU_PLUGINS and not sets:
            switch.gaps.append(
                f"it needs the {plugin} device plugin, which has no DaemonSet in the cluster: "
                "install or enable it"
            )
            return
        if given is None:
            switch.gaps.append(
                f"the {plugin} plugin does not run on the node: start it there, or give the "
                f"labels that do as plugins.{plugin} in the site"
            )
            return
        if plugin not in GPU_PLUGINS:
            # The plugin of a user's own mode, whose DaemonSet cannot be told from any other.
            switch.labels |= given
            return
        heeded = {key for each in (*sets, *self._running) for key in each.label_keys}
        switch.labels |= {key: value for key, value in given.items() if key in heeded}
        if not any(each.selects(self._after) for each in sets):
            switch.gaps.append(
                f"the labels under plugins.{plugin} in the site would not start {sets[0]}, which "
                f"selects nodes by {_listed(sets[0].label_keys)}: give the labels that it selects"
            )
        elif all(each.selects(self._node.labels) for each in sets if each.selects(self._after)):
            switch.gaps.append(
                f"{sets[0]} selects the node, but has no pod there: see why with "
                f"kubectl -n {sets[0].namespace} describe daemonset {sets[0].name}"
            )
        elif (
            plugin in RIVALS
            and self._has_unseen_plugin
            and not self._stops_unknown_plugin(switch.labels)
        ):
            switch.gaps.append(
                "the node's GPUs are offered by a plugin that has no pod there, such as a service "
                f"of the host, so no label can stop it for {plugin}: use a node that runs {plugin}"
            )

    def _stop(self, daemon: Daemon) -> LabelChanges:
        """Return a label that takes the daemon off the node, and starts no other plugin there."""
        idle = [each for each in self._installed if not each.selects(self._after)]
        own = self._site.plugins.get(daemon.plugin, {})
        for key in (key for key in own if key in daemon.label_keys):
            others = [labels[key] for labels in self._site.plugins.values() if key in labels]
            # The GPU Operator would put a label of its own back if it were removed.
            for value in (*others, "false" if key.startswith(DEPLOY_PREFIX) else None):
                if not any(each.selects(self._after | {key: value}) for each in (daemon, *idle)):
                    return {key: value}
        self._switch.gaps.append(
            f"{daemon} would have to stop, but it selects nodes by {_listed(daemon.label_keys)}, "
            f"and no label under `plugins` in the site changes that: give the DaemonSet a node "
            f"selector of its own, and list that label as plugins.{daemon.plugin} in the site"
        )
        return {}

    def _restart_after_rival(self) -> None:
        """Order the starts on a node where both rivals run, since the later one gets the socket."""
        node, switch = self._node, self._switch
        is_split = node.resources.get("nvidia.com/gpu", 0) > len(self._site.devices)
        is_hami = is_split and node.labels.get(SHARING_LABEL, "none") == "none"
        for daemon in of_plugin(self._running, *RIVALS):
            if daemon.plugin == self._wanted:
                switch.pause |= self._stop(daemon)
            if daemon.plugin == (HAMI if is_hami else NVIDIA_PLUGIN):
                switch.pause_back |= self._stop(daemon)

    def _obstacles(self) -> Iterator[str]:
        """Yield why the labels would not bring the switch about, or would not undo it."""
        node, switch = self._node, self._switch
        paused = self._after | switch.pause | switch.pause_back
        leaving = [each for each in self._running if not each.selects(paused)]
        arriving = [
            each
            for each in self._installed
            if each.selects(self._after) and not each.selects(node.labels)
        ]
        for daemon in leaving:
            if not (node.daemon_set_of(daemon) and daemon.selects(node.labels)):
                yield f"{daemon} would stop, and no DaemonSet would bring it back to the node"
        for daemon in (*leaving, *arriving):
            if taints := daemon.untolerated(node.taints):
                yield (
                    f"{daemon} would have to start, but does not tolerate the node's taint "
                    f"{taints[0]}: add that toleration to the DaemonSet"
                )
        for new in arriving:
            if self._wanted in RIVALS and new.plugin in RIVALS - {self._wanted}:
                yield f"the labels under plugins.{self._wanted} in the site would also start {new}"
            for old in leaving:
                if self._must_overlap(old, new):
                    yield (
                        f"one label both stops {old} and starts {new}, so nothing could keep them "
                        "apart: give each DaemonSet a node label of its own, and list those "
                        "under `plugins` in the site"
                    )

    def _must_overlap(self, old: Daemon, new: Daemon) -> bool:
        """Return whether one label swaps two plugins that the run's taint cannot hold apart."""
        changed = {
            key for key, to in self._switch.labels.items() if self._node.labels.get(key) != to
        }
        if not old.label_keys & new.label_keys & changed:
            return False
        held = [{"key": HELD_TAINT, "value": self._site.node, "effect": "NoSchedule"}]
        are_held_back = old.untolerated(held) and new.untolerated(held)
        # The taint is lifted before MIG changes.
        return self._changes_mig or ({old.plugin, new.plugin} == RIVALS and not are_held_back)


def _listed(keys: set[str]) -> str:
    return " and ".join(sorted(keys)) or "no label"
