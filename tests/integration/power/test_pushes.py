"""The task `publish`, from a real Postgres through an Airflow connection to a real S3 server."""

import csv
import gzip
import hashlib
import json
import traceback
from uuid import uuid4

import pytest
from sqlalchemy import func, select

from cotenant.common.errors import CotenantError, InputError
from cotenant.config.site import ModelStore
from cotenant.power.params import StoreAccess
from cotenant.power.publish import Bucket, push
from cotenant.power.store.models import published_models
from cotenant.power.train.model import PowerModel
from cotenant.stack.processes import free_port
from cotenant.stack.state import WAREHOUSE_ROLE
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.tables import power_pushes
from tests.support.power_jobs import power_job
from tests.support.power_recordings import MACHINE, gpu_recording
from tests.support.s3 import ACCESS_KEY, BUCKET, READER_KEY, SECRET_KEY, real_s3
from tests.support.stored_power_models import trained_job
from tests.support.stored_recording import store_recording

RECORDING = gpu_recording(clocks=[1500])


def push_failure(engine, job_id):
    query = select(func.min(power_pushes.c.failure)).filter_by(job_id=job_id)
    with engine.connect() as connection:
        return connection.scalar(query)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with real_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def job_id(state):
    engine = engine_at(state.database_url(WAREHOUSE_ROLE))
    store_recording(engine, job_id := power_job(engine), RECORDING)
    return trained_job(engine, RECORDING, job_id)


@pytest.fixture
def store():
    return ModelStore(conn_id="models", bucket=BUCKET, prefix=f"/{uuid4().hex}/")


@pytest.fixture
def publish(engine, s3, job_id, store, monkeypatch):
    from cotenant.orchestration.services import store_access
    from cotenant.power.publish import publish as publish_models

    monkeypatch.setattr("cotenant.power.publish.Bucket", lambda *given: Bucket(*given, attempts=1))

    def call(bucket=BUCKET, **changes):
        monkeypatch.setenv("AIRFLOW_CONN_MODELS", json.dumps(s3.connection | changes))
        return publish_models(
            engine, store.model_copy(update={"bucket": bucket}), job_id, store_access
        )

    return call


@pytest.fixture
def recorded(rows, store):
    query = "SELECT * FROM results.power_pushes WHERE uri LIKE %s"
    return lambda: rows(query, f"%/{store.prefix}/%")


def test_models_and_samples_arrive_by_machine_id_and_each_is_recorded(
    engine, s3, job_id, store, publish, recorded
):
    publish()
    arrived = s3.files(store.prefix)
    assert {row["uri"]: row["sha256"] for row in recorded() if row["pushed_at"]} == {
        f"s3://{BUCKET}/{key}": hashlib.sha256(content).hexdigest()
        for key, content in arrived.items()
    }
    files = {key.removeprefix(f"{store.prefix}/"): content for key, content in arrived.items()}
    index = json.loads(files[f"node-1/models/{job_id}/index.json"])
    pushed = {each["model_id"]: files[each["key"]] for each in index["models"]}
    assert pushed == {
        str(model.model_id): model.content for model in published_models(engine, job_id)
    }
    key = f"node-1/models/{job_id}/nvml/AbsPower/utilization/linear_Stand-in-GPU-300-W/gpu.json"
    assert PowerModel.from_bytes(files[key]).machine == MACHINE
    assert all(each["assessment"]["held_out"]["mae_w"] > 0 for each in index["models"])

    assert json.loads(files[f"{index['data']}/machine.json"]) == MACHINE.model_dump()
    assert files[f"{index['data']}/steps.csv"].count(b"\n") == 1 + len(RECORDING.steps)
    lines = gzip.decompress(files[f"{index['data']}/samples.csv.gz"]).decode().splitlines()
    joules = [float(row["value"]) for row in csv.DictReader(lines) if row["role"] == "meter"]
    assert joules == list(RECORDING.meters[0].values)

    publish(conn_type="generic", host=s3.url, extra="{}")
    assert s3.files(store.prefix) == arrived
    assert len(recorded()) == len(arrived)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"password": "wrong-secret"}, "connection's secret key"),
        ({"login": "wrong-key"}, "connection's access key"),
        ({"login": READER_KEY}, "key write"),
        ({"bucket": "absent"}, "has no such bucket"),
        ({"host": f"http://127.0.0.1:{free_port()}", "extra": "{}"}, "does not answer"),
        ({"host": "http://me:wrong-secret@127.0.0.1:1", "extra": "{}"}, "not in its address"),
        ({"login": "wrong-key\nx"}, "a character"),
        ({"password": None}, "needs an access key"),
    ],
)
def test_a_failed_push_names_its_cause_without_a_secret_and_can_be_repeated(
    engine, s3, job_id, store, publish, recorded, changes, cause
):
    models = published_models(engine, job_id)
    with pytest.raises(CotenantError, match=cause) as failed:
        publish(**changes)
    assert cause in push_failure(engine, job_id)
    assert {row["pushed_at"] for row in recorded()} == {None}
    shown = "".join(traceback.format_exception(failed.value)) + repr(recorded())
    assert not [each for each in (SECRET_KEY, ACCESS_KEY, "wrong-") if each in shown]
    assert published_models(engine, job_id) == models

    publish()
    assert push_failure(engine, job_id) is None
    assert len(recorded()) == len(s3.files(store.prefix)) == len(models) + 4


def test_a_push_that_is_killed_has_no_index_and_is_not_taken_for_done(
    engine, s3, job_id, store, recorded
):
    class Killed(Bucket):
        def put(self, key, content):
            if "DynPower" in key:
                raise SystemExit
            super().put(key, content)

    with pytest.raises(SystemExit):
        push(
            engine,
            job_id,
            store,
            lambda: Killed(StoreAccess(s3.url, ACCESS_KEY, SECRET_KEY), BUCKET),
        )
    arrived = {f"s3://{BUCKET}/{key}" for key in s3.files(store.prefix)}
    assert arrived == {row["uri"] for row in recorded() if row["pushed_at"]} != set()
    assert not [uri for uri in arrived if uri.endswith("index.json")]
    assert "did not finish" in push_failure(engine, job_id)


def test_the_workers_ambient_credentials_are_used_only_on_request(s3, store, publish, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    with pytest.raises(CotenantError, match="needs an access key"):
        publish(login=None, password=None)
    extra = {"endpoint_url": s3.url, "ambient_credentials": True}
    publish(login=None, password=None, extra=json.dumps(extra))
    assert s3.files(store.prefix)


def test_a_generic_connection_without_an_address_is_not_taken_for_aws(s3, store, monkeypatch):
    from cotenant.orchestration.services import store_access

    given = s3.connection | {"conn_type": "generic", "extra": "{}"}
    monkeypatch.setenv("AIRFLOW_CONN_MODELS", json.dumps(given))
    with pytest.raises(InputError, match="needs a host"):
        store_access(store)
