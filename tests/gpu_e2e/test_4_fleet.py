"""Runs `size_fleet` under MIG, on a cluster that cannot run another of the modes asked for."""

import pytest

from tests.support.real_stack import eventually

pytestmark = pytest.mark.long

# A stated share needs only one profile, and the two copies are one mix.
SERVICE = {"model": "tiny", "count": 2, "share": 0.5, "output_tokens": 4, "rate": 0.5}
SERVICE |= {"slo_ttft_ms": 4000, "slo_percentile": 80}


def test_a_fleet_is_profiled_and_verified_under_mig(stack):
    # The site has no config of the device plugin for MPS, so `mps_plugin` cannot start.
    stack.copy_site("no-mps", plugin_configs={})
    given = {"site": "no-mps", "modes": ["mps_plugin", "mig"], "concurrency": 2, "duration_s": 20}
    fleet = stack.trigger("size_fleet", **given, services=[SERVICE])
    eventually(lambda: fleet.get()["state"] in ("success", "failed"), 1500)
    query = "SELECT * FROM results.simulations WHERE dag_run_id = %s"
    [plan] = stack.rows(query, fleet.run_id)
    assert (fleet.ending(), plan["device_kind"]) == ("success", "gpu"), plan["failure"]
    assert any("plugin_configs.mps-2" in note for note in plan["notes"])

    query = "SELECT figures FROM results.simulation_cases WHERE simulation_id = %s"
    cases = (row["figures"] for row in stack.rows(query, plan["simulation_id"]))
    [best] = (each for each in cases if each["recommended"])
    [mix] = best["mixes"]
    assert (best["label"], best["gpus"], mix["card"]["mode"]) == ("verified", 1, "mig")
    assert [each["share"] for each in mix["instances"]] == [0.5, 0.5]
    query = "SELECT mode, tenants, verified FROM results.runs WHERE run_id = ANY (%s)"
    runs = {tuple(row.values()) for row in stack.rows(query, plan["run_ids"])}
    assert runs == {("mig", 1, True), ("mig", 2, True)}
