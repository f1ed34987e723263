"""The studies and runs that a plan finds in the warehouse."""

from uuid import uuid4

from cotenant.planning.store.measurements import latest_measured, read_sources
from cotenant.warehouse.reading import connect
from tests.support.builders import plan
from tests.support.recorded_mix import SERVICES, record_phase
from tests.support.stored_run import StoredAttempt
from tests.support.stored_study import store_study


def store_profile(engine, share):
    made = plan("cpu_quota", services=[SERVICES[0] | {"share": share}], trials=1, duration_s=10)
    attempt = StoredAttempt(engine, uuid4(), "cpu_quota", made=made)
    [level] = made.levels
    attempt.prove("before")
    attempt.store.add_point(level, record_phase(attempt, None, made, level.phase))
    attempt.prove("after")
    attempt.row.close(attempt.number)
    return attempt.run_id


def test_each_profile_is_found_and_pushes_no_study_out(engine, analyst):
    study = store_study(engine, rounds=1)
    replaced, *profiles = (store_profile(engine, pct / 100) for pct in (21, *range(10, 22)))
    with connect(analyst) as connection:
        found = latest_measured(connection, {"SmolLM2-135m"}, None)
        assert found == [*reversed(profiles), study]
        assert replaced not in found
        assert latest_measured(connection, {"smollm2-135m"}, "example-gpu", True) == [study]
        assert latest_measured(connection, {"qwen3-4b"}, "example") == found[:10]
        [source] = read_sources(connection, found[:1], None)
    assert source.judgement.parts[0].service["share"] == 0.21
