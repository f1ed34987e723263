from cotenant.config.templates import Mode
from cotenant.orchestration.form import bench_form
from tests.support.probe_sites import catalogue_with


def test_a_benchmarks_form_offers_only_watchers_and_gives_way_to_a_modes_option(tmp_path):
    option = {"probes": {"description": "Liveness probes.", "default": True}}
    catalogue = catalogue_with(tmp_path, mode_options=option)
    usual, own = (
        bench_form(catalogue, catalogue.get(Mode, name)).get_param("probes")
        for name in ("cpu_shared", "ours")
    )
    assert usual.schema["examples"] == ["custom", "iostat", "pidstat", "vmstat"]
    assert (own.schema["examples"], "section" in own.schema) == (["true", "false"], False)
