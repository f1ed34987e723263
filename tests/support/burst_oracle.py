"""The queue's rules in plain Python, with lists and no shortcuts, to check the kernel against."""

import math
from collections import deque
from fractions import Fraction
from types import SimpleNamespace

import numpy as np

ORDERS = {
    "fifo": lambda job: job.entry,
    "sjf": lambda job: job.runtime,
    "svjf": lambda job: job.cost,
    "edf": lambda job: job.timeout + job.runtime,
    "evdf": lambda job: (job.timeout + job.runtime) * job.gpus,
    "swf": lambda job: job.timeout,
    "svwf": lambda job: job.timeout * job.gpus,
    "lifo": lambda job: job.entry if job.has_returned else -job.entry,
    "ljf": lambda job: -job.runtime,
    "lvjf": lambda job: -job.cost,
    "ldf": lambda job: -(job.timeout + job.runtime),
    "lwf": lambda job: -job.timeout,
}


def allowed_wait(policy, factor, job):
    return {
        "zero": 0,
        "infinite": 1e12,
        "constant": factor,
        "linear_runtime": factor * job.runtime,
        "linear_cost": factor * job.cost,
        "linear_capacity": factor * job.gpus,
        "quad_capacity": factor * job.gpus**2,
        "log_capacity": factor * (1 + math.log2(job.gpus)) if job.gpus else 0,
        "linear_runtime_cap": min(48, max(1 / 12, (factor - 1) * job.runtime)),
        "linear_runtime_filter_cpu": (factor - 1) * job.runtime,
        "linear_cost_filter_cpu": factor * job.cost,
        "linear_capacity_filter_cpu": factor * job.gpus,
    }[policy]


class Oracle:
    def __init__(self, jobs, point, behaviour=None):
        self.point, self.now = point, 0.0
        self.slowdowns = list(behaviour.slowdown_by_tenants()) if behaviour else [1.0] * 1001
        self.jobs = [self._job(jobs, number, behaviour) for number in range(len(jobs))]
        self.pending, self.away = deque(self.jobs), []
        self.queue, self.running, self.reserved = [], [], []
        nodes = range(point.cluster_size)
        self.tenants = [[[] for _ in range(point.gpus_per_node)] for _ in nodes]
        self.cpus = [Fraction(point.cpus_per_node) for _ in nodes]
        # The queue after each time's last step.
        self.queues = {}

    def _job(self, jobs, number, behaviour):
        asked, nodes = float(jobs.gpus[number]), int(jobs.nodes[number])
        gpus, runtime = math.ceil(asked), float(jobs.runtime[number])
        share, alone = round(asked * 1000) if 0 < asked < 1 else 0, runtime
        if behaviour:
            granted = behaviour.grant(np.array([share]))
            share, alone = granted[0] % 1000, runtime * behaviour.slowdown_by_share(granted)[0]
        full, rest = divmod(gpus, self.point.gpus_per_node)
        pieces = [self.point.gpus_per_node] * full + [rest] * (rest > 0 or not full)
        return SimpleNamespace(
            number=number,
            arrival=float(jobs.arrival[number]),
            runtime=runtime,
            cost=float(jobs.cost[number]),
            gpus=gpus,
            share=share,
            alone=alone,
            longest=alone * max(self.slowdowns) if share else alone,
            cpus=Fraction(float(jobs.cpus[number])) / nodes,
            pieces=[gpus // nodes] * nodes if nodes > 1 else pieces,
            has_returned=False,
            is_local=False,
        )

    def run(self):
        while times := [
            *([self.pending[0].arrival] if self.pending else []),
            *(job.entry for job in self.away),
            *(job.timeout for job in self.queue),
            *(job.finish for job in self.running),
            *(job.start for job in self.reserved),
        ]:
            self.now = min(times)
            self._release()
            self._time_out()
            self._admit()
            self.queue.sort(key=ORDERS[self.point.sched_alg])
            self._start(skipping=self.point.loop)
            if self.point.backfill and self.queue:
                self._reserve(self.queue[0])
                self._start(skipping=True)
            while 0 <= self.point.max_queue_length < len(self.queue):
                self.queue.pop().start = self.now
            self.queues[self.now] = [job.number for job in self.queue]
        return self.jobs

    def _due(self, jobs, time):
        due = [job for job in jobs if getattr(job, time) <= self.now]
        jobs[:] = [job for job in jobs if getattr(job, time) > self.now]
        return sorted(due, key=lambda job: job.number)

    def _release(self):
        for job in self._due(self.running, "finish"):
            for node, gpus in job.place.items():
                self.cpus[node] += job.cpus
                for gpu in gpus:
                    tenants = self.tenants[node][gpu]
                    tenants[:] = [other for other in tenants if other is not job]
                    self._change_speed(tenants, len(tenants) + 1, len(tenants))
        for job in self._due(self.reserved, "start"):
            self._occupy(job)

    def _change_speed(self, tenants, before, after):
        factor = self.slowdowns[after] / self.slowdowns[before]
        for job in tenants if factor != 1 else ():
            job.finish = min(self.now + (job.finish - self.now) * factor, job.start + job.longest)

    def _time_out(self):
        point = self.point
        for job in self._due(self.queue, "timeout"):
            job.start = job.arrival if point.predict_wait == 1 else self.now
            is_long = job.runtime > point.long_job_thres
            if point.preempt_cloud_ratio > 0 and is_long and not job.has_returned:
                job.has_returned, job.entry = True, job.arrival + point.long_job_thres
                self.away.append(job)

    def _admit(self):
        point, arrivals = self.point, []
        while self.pending and self.pending[0].arrival <= self.now:
            arrivals.append(self.pending.popleft())
        for job in arrivals + self._due(self.away, "entry"):
            is_filtered = point.waiting_policy.endswith("filter_cpu") and not job.gpus
            wait = allowed_wait(point.waiting_policy, point.waiting_factor, job)
            if point.preempt_cloud_ratio > 0:
                again = point.preempt_cloud_ratio * max(0, wait - point.long_job_thres)
                wait = again if job.has_returned and not is_filtered else 0
            elif is_filtered or job.runtime < point.long_job_thres:
                job.start = self.now
                continue
            job.entry, job.timeout = self.now, self.now + min(max(0, wait), point.clip_time)
            self.queue.append(job)

    def _start(self, skipping):
        left = []
        for job in self.queue:
            if (skipping or not left) and (place := self._find(job)):
                job.place = place
                self._occupy(job)
            else:
                left.append(job)
        self.queue = left

    def _occupy(self, job):
        job.is_local, job.start, job.finish = True, self.now, self.now + job.alone
        for node, gpus in job.place.items():
            self.cpus[node] -= job.cpus
            for gpu in gpus:
                tenants = self.tenants[node][gpu]
                self._change_speed(tenants, len(tenants), len(tenants) + 1)
                tenants.append(job)
                job.finish = self.now + job.alone * self.slowdowns[len(tenants)]
        self.running.append(job)

    def _unreserved(self, until):
        """Return each node's GPUs and free CPUs, less what is reserved from before that time."""
        gpus = [list(range(self.point.gpus_per_node)) for _ in self.cpus]
        cpus = list(self.cpus)
        for job in self.reserved:
            for node, taken in job.place.items() if job.start < until else ():
                gpus[node] = [gpu for gpu in gpus[node] if gpu not in taken]
                cpus[node] -= job.cpus
        return gpus, cpus

    def _find(self, job):
        usable, cpus = self._unreserved(self.now + job.longest)
        idle = [[gpu for gpu in gpus if not self.tenants[n][gpu]] for n, gpus in enumerate(usable)]
        sign = {"first-fit": 0, "best-fit": 1, "worst-fit": -1}[self.point.binpack_alg]
        nodes = [node for node in range(len(cpus)) if cpus[node] >= job.cpus]
        if job.share:
            return self._find_share(job, nodes, usable, idle, sign)
        nodes.sort(key=lambda node: sign * len(idle[node]))
        return self._assign(job, nodes, idle, lambda found, size: found >= size)

    def _find_share(self, job, nodes, usable, idle, sign):
        choices = []
        for node in nodes:
            for gpu in usable[node]:
                tenants = self.tenants[node][gpu]
                room = 1000 - sum(other.share or 1000 for other in tenants)
                if room >= job.share and len(tenants) < len(self.slowdowns) - 1:
                    key = (sign * room, sign * len(idle[node])) if sign else (node, room)
                    choices.append((key, node, gpu))
        return {min(choices)[1]: [min(choices)[2]]} if choices else None

    @staticmethod
    def _assign(job, nodes, gpus, suits):
        place = {}
        for size in job.pieces:
            node = next((n for n in nodes if n not in place and suits(len(gpus[n]), size)), None)
            if node is None:
                return None
            place[node] = gpus[node][:size]
        return place

    def _reserve(self, head):
        usable, cpus = self._unreserved(math.inf)
        gone = set()
        for job in sorted(self.running, key=lambda job: (job.start + job.longest, job.number)):
            if job.start + job.longest > head.timeout or not head.pieces[0]:
                return
            gone.add(job.number)
            for node in job.place:
                cpus[node] += job.cpus
            listed = [
                [
                    gpu
                    for gpu in gpus
                    if {tenant.number for tenant in self.tenants[node][gpu]} <= gone
                ]
                for node, gpus in enumerate(usable)
            ]
            nodes = [node for node in range(len(cpus)) if cpus[node] >= head.cpus]
            if place := self._assign(head, nodes, listed, lambda found, size: found == size):
                head.place, head.start = place, job.start + job.longest
                self.reserved.append(self.queue.pop(0))
                return
