"""Decides, once for each pod on the node, which GPU it gets."""

import itertools
import threading
from dataclasses import replace
from typing import NamedTuple

from tests.gpu.hardware import Grant, RefusedError
from tests.gpu.stacks import Pod

_ROUNDING = 1e-6


class Placed(NamedTuple):
    grant: Grant
    bookings: dict[str, float]
    is_tenant: bool


class Placement:
    def __init__(self, cluster, stacks, driver):
        self._cluster, self._stacks, self._driver = cluster, stacks, driver
        self._placed, self._refused = {}, {}
        self.lock = threading.RLock()

    def grant_for(self, pod_uid):
        with self.lock:
            if pod_uid not in self._placed and pod_uid not in self._refused:
                self.refresh()
            if pod_uid in self._placed:
                return self._placed[pod_uid].grant
            raise self._refused.get(pod_uid) or RefusedError("The caller is in no running pod")

    def refresh(self):
        """Place the pods that are newly bound to the node, and return those still waiting."""
        with self.lock:
            pods = [Pod(each) for each in self._cluster.pods()]
            bound = {pod.uid: pod for pod in pods if "nodeName" in pod.spec}
            self._placed = {uid: each for uid, each in self._placed.items() if uid in bound}
            self._refused = {uid: each for uid, each in self._refused.items() if uid in bound}
            for uid, pod in bound.items():
                if uid not in self._placed and uid not in self._refused:
                    try:
                        self.place(pod)
                    except RefusedError as error:
                        self._refused[uid] = error
            return [pod for pod in pods if pod.uid not in bound]

    def place(self, pod):
        demand = self._stacks.demand_of(pod)
        # A pod that sees the node's processes is there to watch or to serve the others.
        is_tenant = demand.count == 1 and not pod.spec.get("hostPID")
        uuids = [each for each in self._driver.uuids if self._fits(demand.bookings, each)]
        wanted = [each for each in uuids if demand.pins is None or each in demand.pins]
        if is_tenant and "spread" in self._driver.faults:
            wanted = sorted(uuids, key=lambda gpu: (len(self._tenants_on(gpu)), gpu not in wanted))
        from_plugin = demand.grant.mig_profile and demand.grant.mig_index is None
        if from_plugin:
            # NVIDIA's plugin never looks at an instance's GPU, so tenants meet only by luck.
            wanted.sort(key=lambda gpu: len(self._tenants_on(gpu)))
        if len(wanted) < demand.count:
            raise RefusedError(
                f"No GPU among {demand.pins or 'all'} has room for {demand.bookings}"
            )
        grant = replace(demand.grant, uuids=tuple(wanted[: demand.count]))
        if from_plugin:
            taken = {each.grant.mig_index for each in self._tenants_on(wanted[0])}
            grant = replace(grant, mig_index=next(i for i in itertools.count() if i not in taken))
        self._placed[pod.uid] = Placed(grant, demand.bookings, is_tenant)

    def _on(self, gpu):
        return [each for each in self._placed.values() if gpu in each.grant.uuids]

    def _tenants_on(self, gpu):
        return [each for each in self._on(gpu) if each.is_tenant]

    def _fits(self, bookings, gpu):
        return all(
            share + sum(each.bookings.get(name, 0) for each in self._on(gpu)) <= 1 + _ROUNDING
            for name, share in bookings.items()
        )
