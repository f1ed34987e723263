"""The command `plan burst`: its grid of options, its output and its refusals."""

import csv
import io
import json

import pytest

from cotenant.cli.plan import burst as command
from cotenant.planning.queueing.options import NAMED_FILTERS, BurstOptions
from cotenant.planning.queueing.sweep import make_grid
from cotenant.planning.queueing.workloads import Workloads
from tests.support.bursts import BEHAVIOURS, jobs_file

SMALL = "--total-jobs 300 --warmup-jobs 10 --arrival-rate 3"


@pytest.fixture
def burst(cotenant):
    return lambda words, *more: cotenant("plan", "burst", *words.split(), *more)


@pytest.fixture
def results(burst):
    def call(words, *names):
        code, out, err = burst(f"{SMALL} {words} --format json")
        assert code == 0, err
        return [tuple(row[name] for name in names) for row in json.loads(out)]

    return call


@pytest.fixture
def three_jobs(tmp_path):
    path = tmp_path / "jobs.csv"
    path.write_bytes(jobs_file([(0, 4, 8), (1, 2, 4), (2, 1, 2)]).content)
    return f"--jobs {path} --cluster-size 1 --warmup-jobs 0 --waiting-policy constant-2.5"


@pytest.mark.parametrize("words", ["-1 5", "-1,5", "=-1 5", "-1 --max-queue-length 5", "-1, 5"])
def test_a_list_option_accepts_each_syntax(results, words):
    option = f"--max-queue-length {words}".replace(" =", "=")
    assert results(option, "max_queue_length") == [(-1,), (5,)]


def test_factors_and_budgets_go_to_the_policies_that_name_none(results):
    words = "--waiting-policy zero constant-2 Linear-Runtime --waiting-factor 1 --waiting-budget .5"
    assert results(words, "waiting_policy", "waiting_factor", "waiting_budget") == [
        ("zero", 0, None),
        ("constant", 2, None),
        ("linear_runtime", 1, None),
        ("linear_runtime", 0.5, 0.5),
    ]
    assert results("", "dataset", "waiting_factor", "origin") == [("synthetic", 1.25, "simulated")]


def test_invalid_combinations_are_left_out_with_a_note(burst, results):
    words = "--loop 0 1 --backfill 0 1"
    assert results(words, "loop", "backfill") == [(0, 0), (0, 1), (1, 0)]
    assert "1 of 4 points: backfill" in burst(f"{SMALL} {words}")[2]


def test_rules_include_and_exclude(results):
    words = "--cluster-size 1 2 3 --binpack-alg first-fit best_fit --exclude cluster-size=2 "
    words += "--include binpack_alg=best-fit,cluster_size<3 cluster_size>=3"
    assert results(words, "cluster_size", "binpack_alg") == [
        (1, "best-fit"),
        (3, "first-fit"),
        (3, "best-fit"),
    ]


def test_the_starburst_papers_command_gives_its_five_points(results):
    words = "--waiting-policy zero-1 constant-1 linear_cost-0.076 linear_capacity-0.77 --loop 0 1 "
    words += "--max-queue-length 30 1000000 --long-job-thres -1 0.25 --preempt-cloud-ratio -1 3 "
    names = ("waiting_policy", "loop", "long_job_thres", "preempt_cloud_ratio")
    assert results(f"{words} --filter-name philly_end2end", *names) == [
        ("zero", 0, -1, -1),
        ("constant", 0, -1, -1),
        ("constant", 0, 0.25, -1),
        ("linear_cost", 1, -1, -1),
        ("linear_capacity", 1, 0.25, 3),
    ]


@pytest.mark.parametrize("name", NAMED_FILTERS)
def test_each_named_filter_keeps_a_part_of_the_grid(name):
    lists = {"waiting_policy": "zero constant linear_cost", "waiting_factor": [1, 0.076]}
    lists |= {"loop": [0, 1], "long_job_thres": [-1, 0.25], "max_queue_length": [-1, 30]}
    options = BurstOptions(total_jobs=2, filter_name=name, **lists)
    assert 0 < len(make_grid(options, Workloads(options, None), None)[0]) < 40


def numbers(count):
    return " ".join(map(str, range(1, count + 1)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--total-jobs 3000", "at most 1499, such as --warmup-jobs 150"),
        ("--total-jobs 21 --warmup-jobs 10", "Give at most 9"),
        ("--warmup-jobs -1", "warmup_jobs: input"),
        ("--waiting-policy linear_cots-1", "the nearest is 'linear_cost'"),
        ("--waiting-policy constant--1", "must be from 0"),
        ("--waiting-policy constant-nan", "must be from 0"),
        ("--waiting-policy constant-1 --waiting-factor 2", "has its own"),
        ("--waiting-policy log_capacity --waiting-budget 1", "write log_capacity-FACTOR"),
        ("--loop 1 --backfill 1", "nothing to simulate: backfill"),
        ("--preempt-cloud-ratio 3", "needs a long_job_thres"),
        ("--data-gravity 0,25", "one number or several"),
        ("--data-gravity -0.5", "only -1 may be"),
        ("--cluster-size --loop 1", "--cluster-size needs a value"),
        ("--cluster-size 0", "cluster_size"),
        ("--arrival-rate nan", "finite"),
        ("--include loop=1", "none of the 1 combinations"),
        ("--exclude sched_alg=fifi", "the nearest is 'fifo'"),
        ("--exclude lop=1", "the nearest is 'loop'"),
        ("--exclude loop", "is no rule"),
        (f"--cluster-size {numbers(200)} --clip-time {numbers(51)}", "10200 points, past"),
        (f"--cluster-size {numbers(999)} --clip-time {numbers(999)}", "998001 combinations"),
        ("--snapshot", "name a folder with --log"),
        ("--verbose --loop 0 1", "follow one run"),
        ("--jobs absent.csv", "absent.csv: No such file"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_options_are_refused(burst, words, message):
    code, out, err = burst(words)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--waiting-factor 1,25", "write 1.25"),
        ("--fractions 0.1", "fractions has no effect"),
        ("--waiting-policy zero --waiting-factor 2", "waiting_factor has no effect"),
        ("--cluster-size 1,25 --waiting-factor 1 25 --fractions 0.1 --fractional-pct 5", None),
    ],
)
def test_ambiguous_or_unused_options_get_a_note(burst, words, message):
    code, _, err = burst(f"{SMALL} {words}")
    assert code == 0
    assert message in err if message else "two values" not in err and "no effect" not in err


def test_the_table_shows_only_what_varies(burst):
    _, out, _ = burst(f"{SMALL} --cluster-size 2 3")
    header = out.splitlines()[0]
    assert header.split()[:6] == ["cluster", "size", "waiting", "policy", "waiting", "factor"]
    assert "loop" not in header
    assert "slowdown" not in header
    assert "Simulated" in out


def test_a_mode_measured_on_cpus_is_labelled(burst, results, monkeypatch):
    on_cpus = {"pairs": BEHAVIOURS["pairs"].model_copy(update={"device_kind": "cpu"})}
    monkeypatch.setattr(command, "measured_behaviours", lambda modes, study: on_cpus)
    words = "--mode ideal pairs --fractional-pct 100"
    ideal, pairs = results(words, "measured_on", "avg_slowdown")
    assert ideal == (None, pytest.approx(1))
    assert pairs[0] == "cpu"
    assert 1.05 < pairs[1] < 1.5
    assert "pairs was measured on CPUs" in burst(f"{SMALL} {words}")[1]


def test_the_log_holds_results_jobs_events_and_queues(burst, three_jobs, tmp_path):
    folder = tmp_path / "log"
    assert burst(f"{three_jobs} --log {folder} --events --snapshot")[0] == 0

    def read(name, *columns):
        rows = csv.DictReader((folder / name).read_text().splitlines())
        return [" ".join(row[column] for column in columns) for row in rows]

    assert read("results.csv", "case", "total_cloud_cost", "origin") == ["0 8.0 simulated"]
    assert read("0-jobs.csv", "line", "start_h", "deadline_h", "state", "placement") == [
        "2 0 6.5 local 0:0+1+2+3+4+5+6+7",
        "3 3.5 5.5 cloud ",
        "4 4 5.5 local 0:0+1",
    ]
    assert read("0-events.csv", "time_h", "job", "event", "cloud_cost", "queued")[3:6] == [
        "2 2 queued 0 2",
        "3.5 1 timed_out 8 1",
        "4 0 finished 8 1",
    ]
    assert read("0-queue.csv", "time_h", "jobs")[1:5] == ["1.0 1", "2.0 1 2", "3.5 2", "4.0 "]
    code, _, err = burst(f"{three_jobs} --log {folder}")
    assert code == 2
    assert "is there already" in err


@pytest.mark.parametrize(("typed", "pauses"), [("\n\nc\n", 3), ("", 1), ("\n" * 9, 6)])
def test_debug_pauses_at_each_time(burst, three_jobs, monkeypatch, typed, pauses):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    code, out, err = burst(f"{three_jobs} --debug --format json")
    assert (code, len(json.loads(out))) == (0, 1)
    assert err.count("Enter: next") == pauses
    assert "3.500000 h  job 1 timed_out  cloud_cost 8.000  pending 0  queued 1" in err
