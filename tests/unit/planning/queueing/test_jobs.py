"""The queue simulator's jobs, from tables, from the Philly and Helios traces, and generated."""

import json

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.queueing.job_files import read_jobs
from cotenant.planning.queueing.options import BurstOptions
from cotenant.planning.queueing.workloads import Workloads
from tests.support.bursts import sweep_of

HELIOS = """\
job_id,user,vc,gpu_num,cpu_num,node_num,state,submit_time,start_time,end_time,duration,queue
1,uA,vcA,4,16,1,FAILED,2020-06-09 17:00:00,,,,0
2,uA,vcA,16,106,2,TIMEOUT,2020-06-09 19:30:00,2020-06-09 19:30:00,2020-06-09 21:30:00,7200,0
3,uB,vcB,0,4,1,COMPLETED,2020-06-09 18:00:00,2020-06-09 18:00:00,2020-06-09 18:30:00,1800,0
"""


def attempt(start, end, *gpus):
    detail = [{"ip": "m1", "gpus": [f"gpu{n}" for n in range(count)]} for count in gpus]
    return {"start_time": start, "end_time": end, "detail": detail}


def philly_job(status, submitted, *attempts):
    return {"status": status, "jobid": "j", "submitted_time": submitted, "attempts": attempts}


def at(hour):
    return f"2017-10-07 {hour:02}:00:00"


PHILLY = json.dumps(
    [
        philly_job("Killed", at(0), attempt(at(0), at(1), 1)),
        philly_job("Pass", at(3), attempt(at(4), at(5), 1), attempt(at(6), at(9), 8, 4)),
        philly_job("Pass", at(1), attempt(at(2), at(3), 2)),
        philly_job("Pass", at(0)),
        philly_job("Pass", at(0), attempt(at(1), "None", 1)),
        philly_job("Pass", at(0), attempt(None, at(1), 1)),
        philly_job("Pass", at(0), attempt(at(2), at(1), 1)),
    ]
)


def file(text, encoding="utf-8"):
    return InputFile("in", text.encode(encoding))


def columns(jobs):
    names = ("arrival", "runtime", "gpus", "cpus", "nodes", "cost")
    return np.array([getattr(jobs, name) for name in names]).T


@pytest.mark.parametrize(
    "text",
    [
        "arrival_h,runtime_h,gpus,cpus,nodes,cost\n0,2,1,0,1,2\n1.5,0.5,4,0,1,\n",
        "runtime_h,gpus,arrival_h\n0.5,4,1.5\n2,1,0\n",
        "Our jobs\n\nName;Arrival (h);Run time (min);Num GPUs;GPU\na;0;120;1;H100\nb;1,5;30;4;L4\n",
        "arrival_s\telapsed_s\tgpu\n0\t7200\t1\n5400\t1800\t4\n",
        "submit_time,runtime_h,gpus\n2024-01-01T23:00:00Z,2,1\n2024-01-02 01:30+01:00,0.5,4\n",
        "arrival,duration,gpus\n0 s,2h,1\n1h30m,1800000 ms,4\n",
        "arrival_s,runtime_h,gpus\n0,120 min,1\n1.5 h,00:30:00,4\n",
        "arrival_us,runtime_h,gpus\n0,2,1\n5400000000,0.5,4\n",
        "Arrival (ms),Duration (ms),gpus\n0,7200000,1\n5400000,1800000,4\n",
        "arrival_h,start,end,gpus\n0,2024-01-01 00:00,2024-01-01 02:00,1\n"
        "1.5,2024-01-01 03:00,2024-01-01 03:30,4\n",
        "JobID,arrival_h,Elapsed,gpus\n7,0,02:00:00,1\n7.batch,0,02:00:00,1\n8,1.5,00:30:00,4\n",
    ],
)
def test_a_job_table_may_use_other_headings_and_units(text):
    read = read_jobs(file(text))
    assert read.form == "jobs"
    assert columns(read.jobs).tolist() == [[0, 2, 1, 0, 1, 2], [1.5, 0.5, 4, 0, 1, 2]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,-2,1,0,1", "line 3, column runtime_h: '-2': it must be at least 0"),
        ("1,,1,0,1", "line 3, column runtime_h: '': a number is needed"),
        ("inf,2,1,0,1", "line 3, column arrival_h: 'inf': it is not a number"),
        ("1,2,1.5,0,1", "line 3, column GPUs: only one GPU can be divided"),
        ("1,2,0.0001,0,1", "line 3, column GPUs: the least fraction"),
        ("1,2,0.5,0,2", "line 3, column nodes: a fraction of one GPU cannot span"),
        ("1,2,1,0,0", "line 3, column nodes: '0': it must be at least 1"),
        ("1,2,24,0,1", "line 3, column GPUs: the job needs 3 nodes of 2,.* infinite"),
        ("1,2,3,0,3", "line 3, column nodes: the job needs 3 nodes of 2"),
        ("1,2,20,0,2", "line 3, column GPUs: the job needs 10 GPUs on a node of 8"),
        ("1,2,1,49,1", "line 3, column cpus: the job needs 49 CPUs on a node of 48"),
    ],
)
def test_an_impossible_job_is_refused_with_its_line_and_column(row, message):
    text = f"arrival_h,runtime_h,GPUs,cpus,nodes\n5,1,1,0,1\n{row}\n"
    with pytest.raises(InputError, match=f"^in, {message}"):
        sweep_of(file(text), waiting_policy="infinite", cluster_size=[4, 2], warmup_jobs=0)


def test_a_job_that_never_fits_goes_to_the_cloud_if_it_may():
    text = "arrival_h,runtime_h,gpus\n0,1,1\n1,2,24\n"
    sweep = sweep_of(file(text), cluster_size=2, warmup_jobs=0, loop=1)
    assert "1 of 2 jobs" in sweep.notes[0]
    assert sweep.run(0).figures["total_cloud_cost"] == 48


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arrival_h,duration,gpus\n0,3600,1\n", "rename duration to duration_s;"),
        ("arrival_h,runtime,gpus\n0,3600,1\n", "rename runtime to runtime_s;"),
        ("arrival_h,runtime,gpus\n0,3\u00a0600,1\n", "rename runtime to runtime_s;"),
        ("arrival,runtime_h,gpus\n30,1,1\n", "rename arrival to arrival_s;"),
        (
            "submit_time,duration,num_gpu\n0,600,1\n",
            "rename submit_time to submit_time_s and duration to duration_s;",
        ),
        (
            "state,submit_time,duration,gpu_num\nCOMPLETED,2024-01-01 00:00,60,1\n",
            "the numbers in duration have no unit",
        ),
        ("arrival_h,duration,gpus\n0,2h,1\n0,30,1\n", "line 3, column duration: '30': neither"),
        ("arrival_h,elapsed,gpus\n0,1:30,1\n", "hours and minutes, or minutes and seconds"),
    ],
)
def test_a_time_without_a_unit_is_not_guessed(text, message):
    with pytest.raises(InputError, match=message):
        read_jobs(file(text))


def table_with_every_end_state(columns="", cells="", per_hour=3600):
    rows = [
        f"{cells}{state},{at(n)},{at(n)},{at(n + 2)},{2 * per_hour},{2**n},0,1"
        for n, state in enumerate(("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"))
    ]
    header = f"{columns}state,submit_time,start_time,end_time,duration,gpu_num,cpu_num,node_num"
    return file("\n".join([header, *rows]))


@pytest.mark.parametrize("per_hour", [1, 60, 3600, 3_600_000])
@pytest.mark.parametrize(("columns", "cells", "form"), [("", "", "jobs"), ("vc,", "a,", "helios")])
def test_every_job_that_ran_counts_and_its_start_and_end_show_the_unit(
    columns, cells, form, per_hour
):
    read = read_jobs(table_with_every_end_state(columns, cells, per_hour))
    assert (read.form, read.jobs.cost.tolist()) == (form, [2, 4, 8, 16, 32])


def test_job_states_completed_keeps_only_completed_and_timed_out_jobs():
    options = BurstOptions.parse({"job_states": "completed"}, "the options")
    assert Workloads(options, table_with_every_end_state("vc,", "a,")).sizes.gpus.tolist() == [1, 8]


def test_a_table_that_is_said_to_be_helios_has_durations_in_seconds():
    text = f"state,submit_time,duration,gpu_num\nFAILED,{at(0)},1800,1\n"
    options = BurstOptions.parse({"dataset": "helios"}, "the options")
    assert Workloads(options, file(text)).sizes.runtime.tolist() == [0.5]


def test_a_running_job_counts_until_the_tables_last_time():
    text = (
        "state,submit_time,start_time,end_time,runtime_h,gpus\n"
        f"RUNNING,{at(0)},{at(1)},,,8\nPENDING,{at(1)},,,,8\nFAILED,{at(2)},{at(2)},{at(5)},,1\n"
    )
    read = read_jobs(file(text))
    assert read.jobs.cost.tolist() == [32, 3]
    assert "1 of the jobs had not ended" in read.notes[1]


def test_a_job_that_waited_with_a_runtime_of_0_never_ran():
    rows = "PENDING,0,0,8\nCANCELLED by 7,1,0,8\nCANCELLED,2,1,2\nCOMPLETED,3,0,1\n"
    read = read_jobs(file(f"state,arrival_h,runtime_h,gpus\n{rows}"))
    assert read.jobs.gpus.tolist() == [2, 1]
    assert "2 that never ran" in read.notes[0]


def test_a_column_that_may_be_misspelt_is_named():
    [note] = read_jobs(file("arrival_h,runtime_h,gpus,cores,cost\n0,1,1,4,1\n")).notes
    assert "no column cpus, nodes" in note
    assert "Ignored: cores" in note


def test_helios_leaves_out_only_a_job_that_never_ran():
    read = read_jobs(file(HELIOS))
    assert read.form == "helios"
    assert columns(read.jobs) == approx(
        np.array([[0, 0.5, 0, 4, 1, 2 / 53], [1.5, 2, 16, 106, 2, 36]])
    )
    assert list(read.jobs.line) == [4, 3]
    [note] = read.notes
    assert "2 of its 3 jobs" in note
    assert "1 that never ran" in note
    with pytest.raises(InputError, match="line 4, column submit_time: '6/9/2020 18:00:00'"):
        read_jobs(file(HELIOS.replace("2020-06-09 18", "6/9/2020 18", 1)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_philly_keeps_only_the_jobs_that_passed_if_asked_to(encoding):
    read = read_jobs(file(PHILLY, encoding), completed_only=True)
    assert read.form == "philly"
    assert columns(read.jobs).tolist() == [[0, 1, 2, 0, 1, 2], [2, 5, 12, 0, 1, 60]]
    assert "2 of its 7 jobs" in read.notes[0]
    assert "1 that did not complete" in read.notes[0]


def test_philly_keeps_killed_and_failed_jobs_and_the_attempts_that_have_times():
    text = json.dumps(
        [
            philly_job("Killed", at(0), attempt(at(0), at(1), 1)),
            philly_job("Failed", at(1), attempt(at(1), at(3), 8), attempt(None, "None")),
        ]
    )
    assert read_jobs(file(text)).jobs.cost.tolist() == [1, 16]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PHILLY[:-40], "not a Philly cluster_job_log: .*truncated"),
        (PHILLY.replace(at(9), "soon"), "entry 2, key end_time: 'soon'"),
        (PHILLY.replace('"attempts"', '"tries"'), r"field `attempts` - at `\$\[0\]`"),
        (PHILLY.replace("Killed", "Pas"), "entry 1, key status: 'Pas' is none of"),
        ("[]", "it has no jobs"),
        ('{"meta": {}, "jobs": []}', "sacct's JSON is not read"),
    ],
)
def test_a_broken_philly_trace_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read_jobs(file(text))


def generated(text=None, rate=10, cv=1, fractional_pct=0, **options):
    parsed = BurstOptions.parse({"total_jobs": 50_000, **options}, "the options")
    return Workloads(parsed, text and file(text)).make(rate, cv, fractional_pct)


@pytest.mark.parametrize("cv", [0.5, 1, 3])
def test_synthetic_jobs_follow_their_distributions(cv):
    jobs = generated(cv=cv, job_runtime=2)
    gaps = np.diff(jobs.arrival)
    assert jobs.arrival[0] == 0
    assert [gaps.mean(), gaps.std() / gaps.mean()] == approx([0.1, cv], rel=0.04)
    assert [jobs.runtime.mean(), jobs.runtime.std()] == approx([2, 2], rel=0.02)
    shares = [(jobs.gpus == size).mean() for size in (1, 2, 4, 8)]
    assert shares == approx([0.7, 0.15, 0.1, 0.05], abs=0.01)
    assert (jobs.cost == jobs.gpus * jobs.runtime).all()


def test_fractions_replace_only_one_gpu_jobs():
    whole, jobs = generated(), generated(fractional_pct=40, fractions=[0.1, 0.5])
    assert (jobs.whole_gpus == whole.gpus).all()
    assert (jobs.cost == whole.cost).all()
    assert [(jobs.gpus == part).mean() for part in (0.1, 0.5)] == approx([0.14, 0.14], abs=0.01)


@pytest.mark.parametrize(("dataset", "text"), [("philly_gen", PHILLY), ("helios_gen", HELIOS)])
def test_a_trace_is_drawn_from_at_a_new_rate(dataset, text):
    jobs = generated(text, dataset=dataset, job_states="completed")
    trace = read_jobs(file(text), completed_only=True).jobs
    assert jobs.arrival[-1] == approx(5000, rel=0.02)
    kinds, counts = np.unique(columns(jobs)[:, 1:], axis=0, return_counts=True)
    assert kinds.tolist() == columns(trace)[:, 1:].tolist()
    assert counts == approx([25_000, 25_000], rel=0.02)


def test_gen_gpu_takes_only_the_sizes_from_philly():
    jobs = generated(PHILLY, dataset="gen_gpu", job_runtime=7)
    assert set(jobs.gpus) == {1, 2, 12}
    assert [jobs.runtime.mean(), jobs.runtime.std()] == approx([7, 7], rel=0.02)
    assert (jobs.cost == jobs.gpus * jobs.runtime).all()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, {"dataset": "philly"}, "cluster_job_log.*none is given"),
        (HELIOS, {"dataset": "gen_gpu"}, "but in is Helios's"),
        (PHILLY, {"dataset": "synthetic"}, "takes no file"),
        (HELIOS, {"arrival_rate": 3}, "arrival_rate is for the datasets synthetic, "),
        (PHILLY, {"dataset": "gen_gpu", "cv_factor": 3}, "cv_factor is for the datasets"),
    ],
)
def test_a_dataset_takes_only_its_own_file_and_options(text, options, message):
    with pytest.raises(InputError, match=message):
        sweep_of(text and file(text), **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arrival_h,runtime_h,gpus,Cost ($)\n0,1,1,4\n", "is money"),
        ("arrival_h,runtime_h,runtime_min,gpus\n0,1,30,1\n", "both give the runtime"),
        ("team,arrival_h,runtime_h,gpus\na Total,0,1,1\nb,1,1,1\n", "line 2: a row of totals"),
        ("id,team,arrival_h,runtime_h,gpus\n1,a,0,1,1\n,Sum,1,1,1\n", "line 3: a row of totals"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read_jobs(file(text))


def test_costs_far_from_the_gpu_hours_get_a_note():
    read = read_jobs(file("arrival_h,runtime_h,gpus,cost,pooling\n0,1,1,4,max\n1,1,1,4,mean\n"))
    assert any("add up to 8, but its jobs to 2 GPU-hours" in note for note in read.notes)
