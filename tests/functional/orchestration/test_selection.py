import pytest

from cotenant.common.errors import InputError
from cotenant.config.templates import Mode


@pytest.fixture
def dag_ids(monkeypatch):
    # Imported late, so that Airflow sets up its home in the tests' own folder.
    from cotenant.orchestration.dags.benchmark import build_bench_dags

    def with_setting(modes):
        monkeypatch.setenv("AIRFLOW__COTENANT__MODES", modes)
        return [dag.dag_id for dag in build_bench_dags()]

    return with_setting


@pytest.mark.parametrize("setting", ["", " , "])
def test_an_empty_setting_means_every_mode(dag_ids, catalogue, setting):
    assert dag_ids(setting) == [f"bench_{name}" for name in catalogue.names(Mode)]


def test_only_the_named_modes_get_a_dag_and_each_gets_one(dag_ids):
    assert dag_ids("cpu_shared, CPU-Quota,cpu_shared,") == ["bench_cpu_shared", "bench_cpu_quota"]


def test_an_unknown_name_is_an_error_that_names_the_setting_and_the_nearest(dag_ids):
    with pytest.raises(InputError, match=r"\[cotenant\] modes: .*'cpu_shard'.* is 'cpu_shared'"):
        dag_ids("cpu_quota,cpu_shard")


def test_a_broken_mode_is_an_error_only_when_it_is_asked_for(dag_ids, own_templates):
    own_templates("modes/broken.yaml", "description: [")
    assert "bench_broken" not in dag_ids("")
    with pytest.raises(InputError, match=r"broken\.yaml"):
        dag_ids("broken")
