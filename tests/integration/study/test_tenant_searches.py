"""A search for the most tenants, judged from stored requests."""

import re
from uuid import uuid4

import pytest
from sqlalchemy import update

from cotenant.config.catalogue import Catalogue
from cotenant.study.plan.build import plan_study
from cotenant.study.store.judging import judge
from cotenant.study.store.studies import StoredSearch, close_study, earlier_start_ups, open_study
from cotenant.warehouse.tables import points
from tests.support.builders import T0, failed, load, request
from tests.support.stored_run import StoredAttempt

CONF = {"site": "example", "modes": ["cpu_shared"], "concurrency": 1, "duration_s": 10}
CONF |= {"max_tenants": 7, "slo_ttft_ms": 200, "price_per_hour": 6}


class SearchStudy:
    def __init__(self, engine, rows, **conf):
        self.engine, self.rows, self.id, self.run_ids = engine, rows, uuid4(), {}
        self.plan = plan_study(Catalogue(), CONF | conf)
        open_study(engine, self.id, "manual", self.plan.settings, [], {}, self.plan.searches)
        self.search = StoredSearch.load(engine, self.id, "cpu_shared", 1)

    def run(self, count, worst_ttft_ms=100, failures=0, proof="holds"):
        """Store a run with this many tenants, of which all but the last are fast."""
        self.search.choose(count)
        run_plan = self.plan.plans[self.search.plan.arms[count]]
        run_id = self.run_ids.setdefault(count, uuid4())
        attempt = StoredAttempt(
            self.engine, run_id, "cpu_shared", self.search.dag_run_id(count), made=run_plan
        )
        loads = [
            load(
                [request(second, ttft_ms, gap_ms=10, tokens=16) for second in range(10)]
                + [failed(5) for _ in range(failures)],
                f"tenant-{index + 1}",
            )
            for index, ttft_ms in enumerate([100] * (count - 1) + [worst_ttft_ms])
        ]
        attempt.finish({run_plan.levels[0]: loads}, proof)

    def run_search(self, capacity):
        while count := self.search.plan.next_count(self.search.verdicts()):
            self.run(count, 100 if count <= capacity else 300)

    def capacity(self, *columns):
        query = "SELECT * FROM results.tenant_capacities WHERE study_id = %s AND round = 1"
        [row] = self.rows(query, self.id)
        return tuple(row[column] for column in columns)


@pytest.mark.parametrize(
    ("capacity", "conf", "expected", "reason"),
    [
        (5, {}, (5, 6, "slo", 3), "worst tenant had 0.0%"),
        (0, {}, (0, 1, "slo", 3), "its worst tenant had 0.0%"),
        (9, {}, (7, None, "max_tenants", 3), "None"),
        (9, {"share": 0.3}, (3, 4, "fit", 2), "adds up to 1.2"),
        (1, {"share": 0.3}, (1, 2, "slo", 2), "its worst tenant"),
        (0, {"exclude": {"tenants": 1}}, (None, 2, "slo", 2), "its worst tenant"),
    ],
)
def test_the_worst_tenant_decides_the_capacity(engine, rows, capacity, conf, expected, reason):
    study = SearchStudy(engine, rows, **conf)
    assert study.capacity("settled", "most_tenants", "limited_by") == (False, None, None)
    study.run_search(capacity)
    assert study.capacity("most_tenants", "fewest_missed", "limited_by", "runs") == expected
    assert reason in str(*study.capacity("miss_reason"))
    assert close_study(engine, study.id) is None


def test_goodput_and_cost_are_those_of_the_run_with_the_most_tenants(engine, rows):
    study = SearchStudy(engine, rows)
    study.run_search(3)
    assert study.capacity("run_id", "arm") == (study.run_ids[3], "cpu_shared-tenants_3")
    figures = ("goodput_tokens_per_s", "cost_per_million_good_tokens", "cost_per_tenant_hour")
    assert study.capacity(*figures) == pytest.approx((48, 6e6 / 3600 / 48, 2))


@pytest.mark.parametrize(
    ("trouble", "verdict"),
    [
        ({"failures": 5}, "unknown"),
        ({"worst_ttft_ms": 300, "proof": "violated"}, "unknown"),
        ({"worst_ttft_ms": 300, "failures": 5}, "missed"),
    ],
)
def test_a_failed_run_is_a_miss_only_if_its_usable_requests_show_one(
    engine, rows, trouble, verdict
):
    study = SearchStudy(engine, rows, max_tenants=1)
    study.run(1, **trouble)
    assert study.search.verdicts() == {1: verdict}
    assert (close_study(engine, study.id) is None) == (verdict == "missed")


def test_a_failure_leaves_a_lower_bound_until_its_run_is_resumed(engine, rows):
    study = SearchStudy(engine, rows, max_tenants=3)
    study.run(2, failures=5)
    study.run(1)
    assert study.capacity("settled", "most_tenants", "limited_by") == (False, 1, None)
    assert "no verdict on 2 tenants" in close_study(engine, study.id)
    study.run_search(2)
    assert study.capacity("settled", "most_tenants", "fewest_missed", "runs") == (True, 2, 3, 3)
    assert close_study(engine, study.id) is None


def test_a_study_that_ended_before_a_rounds_search_has_failed(engine, rows):
    study = SearchStudy(engine, rows, max_tenants=1, rounds=2)
    study.run_search(1)
    assert re.findall(r"(\w+) in round (\d)", close_study(engine, study.id)) == [
        ("cpu_shared", "2")
    ]


def test_only_a_run_that_succeeded_in_its_first_attempt_gives_a_start_up_time(engine, rows):
    study = SearchStudy(engine, rows, max_tenants=2)
    plans = study.plan.plans.values()
    before = earlier_start_ups(engine, plans)
    study.run(1, failures=5)
    study.run(1)
    study.run(2)
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "UPDATE store.runs SET started_at = to_timestamp(%s) WHERE study_id = %s",
            (T0 / 1e9 - 45, study.id),
        )
    added = set(earlier_start_ups(engine, plans)) - set(before)
    assert added == {("example", "cpu_shared", "smollm2-135m", 2, 45)}


@pytest.mark.parametrize("worst_ttft_ms", [100, 300])
def test_a_count_whose_latencies_are_excluded_neither_meets_nor_misses(engine, rows, worst_ttft_ms):
    study = SearchStudy(engine, rows)
    study.run(4, worst_ttft_ms)
    assert study.search.verdicts() != {4: "unknown"}
    with engine.begin() as connection:
        cached = update(points).filter_by(run_id=study.run_ids[4])
        connection.execute(cached.values(stated_cache_hit_pct=90))
    judge(engine, study.id)
    assert study.search.verdicts() == {4: "unknown"}
    assert study.capacity("most_tenants", "fewest_missed", "cost_per_tenant_hour") == (None,) * 3
