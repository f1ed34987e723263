"""The leases of a probe job that needs several nodes."""

from uuid import uuid4

from cotenant.kube.lease import NodeLease
from cotenant.probes.plan import plan_probes
from cotenant.probes.steps import ProbeJob
from tests.support.fake_cluster import FakeCluster
from tests.support.probe_sites import catalogue_with


def test_a_job_takes_all_of_its_nodes_or_none(tmp_path):
    cluster = FakeCluster()
    cluster.pods_on = lambda _: []
    catalogue = catalogue_with(tmp_path, {"nodes": ["b", "c"]})
    plan = plan_probes(catalogue, {"site": "lab", "probes": "iperf3"})
    job = ProbeJob(uuid4(), "node_probe", "manual", plan, lambda: cluster, None)
    (theirs := NodeLease(cluster, "b", "theirs", "bench_mig x")).try_acquire()
    busy = job.try_acquire_leases()
    assert ("node b" in busy, "bench_mig x" in busy) == (True, True)
    assert [node for _, node in cluster.leases] == ["b"]
    theirs.release()
    assert job.try_acquire_leases() is None
    assert [node for _, node in cluster.leases] == ["a", "b"]
