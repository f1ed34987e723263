"""Checks docker-compose.yaml as `docker-compose config` resolves it. No container is started."""

import inspect
import json
import os
import re
from importlib.metadata import version

import pytest

from cotenant.common.paths import bundled_dir

WORKERS = ("worker-1", "worker-2")
AIRFLOW = ("api-server", "scheduler", "dag-processor", "triggerer", *WORKERS)
ONE_SHOTS = ("create-databases", "airflow-migrate", "warehouse-migrate")
SECRET = re.compile("PASSWORD|SECRET|KEY")


@pytest.fixture
def services(configured):
    return configured.services()


def mounts(service):
    return {mount["target"]: mount for mount in service.get("volumes", [])}


def test_the_file_resolves_to_the_expected_services_without_a_warning(configured, services):
    assert configured.config().stderr == ""
    assert set(services) == {"postgres", "broker", *ONE_SHOTS, *AIRFLOW}


def test_no_secret_has_a_default(configured):
    settings = configured.settings()
    secrets = list(filter(SECRET.search, settings))
    assert len(secrets) == 9
    for name in secrets:
        configured.env_file.write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        configured.add_setting(f"{name}=")
        assert f"{name} is missing a value: run deploy/configure.sh" in configured.config(1).stderr


def test_all_airflow_services_have_the_same_settings(configured, services):
    settings, *others = (
        {key: value for key, value in services[name]["environment"].items() if "AIRFLOW" in key}
        for name in (*AIRFLOW, "airflow-migrate")
    )
    assert all(other == settings for other in others)
    generated = configured.settings()
    assert settings["AIRFLOW__API_AUTH__JWT_SECRET"] == generated["COTENANT_JWT_SECRET"]
    assert settings["AIRFLOW__CORE__FERNET_KEY"] == generated["COTENANT_FERNET_KEY"]
    execution_api = settings["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"]
    assert execution_api == "http://api-server:8080/execution/"
    assert settings["AIRFLOW__CORE__EXECUTOR"] == "CeleryExecutor"


def test_airflow_knows_every_setting(services):
    from airflow.configuration import conf
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from airflow.providers.celery.get_provider_info import get_provider_info

    scheduler = inspect.getsource(SchedulerJobRunner.__init__)
    sections = conf.configuration_description | get_provider_info()["config"]
    for key in services["scheduler"]["environment"]:
        if key.startswith("AIRFLOW__") and not key.startswith("AIRFLOW__COTENANT__"):
            _, section, option = key.lower().split("__")
            # The scheduler reads one option that is missing from Airflow's list of options.
            assert option in sections[section]["options"] or f'key="{option}"' in scheduler


def test_the_brokers_visibility_timeout_exceeds_the_longest_task(services):
    from cotenant.orchestration.builders import (
        build_bench_dags,
        build_power_dag,
        build_probe_dag,
    )

    # The task `lease` waits deferred, so it holds no message of the broker meanwhile.
    dags = [*build_bench_dags(), build_probe_dag(), build_power_dag()]
    tasks = [task for dag in dags for task in dag.tasks if task.task_id != "lease"]
    longest = max(task.execution_timeout for task in tasks)
    setting = "AIRFLOW__CELERY_BROKER_TRANSPORT_OPTIONS__VISIBILITY_TIMEOUT"
    assert int(services["worker-1"]["environment"][setting]) > longest.total_seconds()


def test_two_ports_are_published_on_loopback_and_can_be_moved(configured):
    configured.add_setting("COTENANT_AIRFLOW_PORT=9090")
    services = configured.services()
    assert {
        (name, port["host_ip"], port["published"])
        for name, service in services.items()
        for port in service.get("ports", [])
    } == {("api-server", "127.0.0.1", "9090"), ("postgres", "127.0.0.1", "15432")}
    assert services["api-server"]["environment"]["AIRFLOW__API__BASE_URL"].endswith(":9090")


def test_only_the_workers_get_the_kubeconfig_and_they_run_as_its_owner(services, kubeconfig):
    cluster = json.loads(services["worker-1"]["environment"]["AIRFLOW_CONN_COTENANT_CLUSTER"])
    path = cluster["extra"]["kube_config_path"]
    assert {name for name in services if path in mounts(services[name])} == set(WORKERS)
    for name in WORKERS:
        mount = mounts(services[name])[path]
        assert (mount["source"], mount["read_only"]) == (str(kubeconfig), True)
        assert services[name]["user"] == f"{os.getuid()}:0"


@pytest.mark.parametrize("name", AIRFLOW)
def test_templates_logs_and_raw_files_are_shared(configured, services, name):
    environment, mounted = services[name]["environment"], mounts(services[name])
    assert [
        mounted[environment[setting]]["source"]
        for setting in (
            "COTENANT_TEMPLATES",
            "AIRFLOW__LOGGING__BASE_LOG_FOLDER",
            "AIRFLOW__COTENANT__ARTIFACTS",
        )
    ] == [str(configured.folder / "templates"), "logs", "artifacts"]


def test_airflow_services_wait_for_both_migrations_and_are_restarted(services):
    for name in AIRFLOW:
        conditions = {need: how["condition"] for need, how in services[name]["depends_on"].items()}
        assert conditions == {
            "airflow-migrate": "service_completed_successfully",
            "warehouse-migrate": "service_completed_successfully",
            "broker": "service_healthy",
        }
        assert services[name]["restart"] == "unless-stopped"
    assert {services[name].get("restart", "no") for name in ONE_SHOTS} == {"no"}


def test_the_image_has_the_tested_airflow_and_a_folder_under_each_volume(services):
    [builder] = [service for service in services.values() if "build" in service]
    for name in (*AIRFLOW, "airflow-migrate"):
        assert (services[name]["image"], services[name]["pull_policy"]) == (
            builder["image"],
            "never",
        )
    dockerfile = (bundled_dir() / builder["build"]["dockerfile"]).read_text()
    assert f"FROM apache/airflow:slim-{version('apache-airflow')}-" in dockerfile
    for target, mount in mounts(services["worker-1"]).items():
        assert mount["type"] == "bind" or target in dockerfile


def test_no_service_gets_the_postgres_images_anonymous_volume(services):
    for service in services.values():
        if service["image"] == services["postgres"]["image"]:
            assert "/var/lib/postgresql" in [*mounts(service), *service.get("tmpfs", [])]
