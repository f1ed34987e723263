"""Exports of Slurm's sacct, laid out as its print_fields.c does."""

from datetime import datetime

import pytest

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.queueing.job_files import read_jobs

FIELDS = "JobID JobName Partition State Submit Start End Elapsed NNodes AllocTRES"
WIDTHS = {"JobID": 12, "Submit": 19, "Start": 19, "End": 19, "NNodes": 8, "AllocTRES": 70}


def at(hours):
    return f"2026-03-{2 + hours // 24:02}T{hours % 24:02}:00:00"


def job(job_id, gpus="gres/gpu=1", start=0, hours=1, **more):
    tres = ",".join(filter(None, ("billing=4,cpu=4", gpus, "mem=60G,node=1")))
    days = f"{hours // 24}-" * (hours >= 24)
    return {
        "JobID": job_id,
        "JobName": "train",
        "Partition": "gpu",
        "State": "COMPLETED",
        "Submit": at(start),
        "Start": at(start),
        "End": at(start + hours),
        "NNodes": "1",
        "Elapsed": f"{days}{hours % 24:02}:00:00",
        "ElapsedRaw": str(3600 * hours),
        "AllocTRES": tres,
        "ReqTRES": tres,
        **more,
    }


def never_started(job_id, state, start, end):
    return job(job_id, hours=0, State=state, Start=start, End=end, AllocTRES="")


JOBS = [
    job("101", hours=2, JobName="größe a|b,c"),
    job("101.batch", hours=2, Partition=""),
    job("101.0", hours=2, Partition=""),
    job("102", "gres/gpu:a100=8,gres/gpu=8", 1, 241, State="FAILED"),
    job("103_1", "gres/gpu=2,gres/gpumem=40G,gres/gpuutil=90", 2, State="CANCELLED by 1000"),
    never_started("103_[2-9,11]", "PENDING", "Unknown", "Unknown"),
    never_started("104", "CANCELLED by 0", "None", at(3)),
    job("105+0", "gres/gpu:a100=2,gres/gpu:v100=1", 3),
    job("105+1", "", 3),
    job("105+1.extern", "", 3, Partition=""),
    job("106", "gres/gpu=4", 4, State="REQUEUED"),
    job("106", "gres/gpu=4", 6, 3),
    job("107", "", 7, Partition="cpu"),
    job("108", "gres/gpu=1", 240, 2, State="RUNNING", End="Unknown"),
]
# The arrival, runtime and GPUs of the jobs that ran in a partition with GPUs.
EXPECTED = [(0, 2, 1), (1, 241, 8), (2, 1, 2), (3, 1, 3), (3, 1, 0), (4, 1, 4), (6, 3, 4)]
EXPECTED += [(240, 2, 1)]


def delimited(jobs, fields=FIELDS, delimiter="|", ending=""):
    rows = [fields.split(), *([each[name] for name in fields.split()] for each in jobs)]
    return "".join(delimiter.join(row) + ending + "\n" for row in rows)


def in_columns(jobs, fields=FIELDS, **widths):
    """Return sacct's fixed-width layout, which cuts all but durations to their width in bytes."""
    sizes = {name: (WIDTHS | widths).get(name, 10) for name in fields.split()}

    def cell(name, text):
        content, width = text.encode(), sizes[name]
        if len(content) > width and name != "Elapsed":
            content = content[: width - 1] + b"+"
        return (content.ljust(width) if name == "JobID" else content.rjust(width)).decode() + " "

    rows = [{name: name for name in sizes}, {name: "-" * sizes[name] for name in sizes}, *jobs]
    return "".join("".join(cell(name, row[name]) for name in sizes) + "\n" for row in rows)


def read(text, **options):
    return read_jobs(InputFile("in", text.encode()), **options)


def table(text, **options):
    jobs = read(text, **options).jobs
    return list(zip(jobs.arrival, jobs.runtime, jobs.gpus, strict=True))


def since_1970(each):
    times = {name: each[name] for name in ("Submit", "Start", "End") if each[name][0] == "2"}
    seconds = {name: datetime.fromisoformat(f"{t}Z").timestamp() for name, t in times.items()}
    return each | {name: str(int(value)) for name, value in seconds.items()}


EXPORTS = {
    "-P": delimited(JOBS),
    "-p": delimited(JOBS, ending="|"),
    **{f"delimiter {each!r}": delimited(JOBS, delimiter=each) for each in (",", ";", "\t", "^|^")},
    "-p with commas": delimited(JOBS, f"{FIELDS} ReqTRES", ",", ","),
    "columns": in_columns(JOBS),
    "ElapsedRaw": delimited(JOBS, "JobID Partition Submit ElapsedRaw AllocTRES"),
    "Start and End": delimited(JOBS, "JobID Partition Submit Start End AllocTRES"),
    "ReqTRES": delimited(JOBS, "JobID Partition Submit Elapsed ReqTRES"),
    "respelled": delimited(JOBS).replace("JobID", "job_id").replace("AllocTRES", "alloc_tres"),
    "epoch": delimited(map(since_1970, JOBS)),
    "two that overlap": delimited(JOBS[:8]) + delimited(JOBS[3:]),
    "a terminal": "$ sacct -P -o JobID,Submit,AllocTRES\n" + delimited(JOBS).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_layout_gives_each_run_once(name):
    assert table(EXPORTS[name]) == EXPECTED


def test_a_list_that_is_cut_after_its_gpus_is_read():
    text = in_columns(JOBS[3:4], AllocTRES=50)
    assert (text.endswith("+ \n"), table(text)) == (True, [(0, 241, 8)])


def test_notes_count_what_is_left_out():
    left_out, running = read(delimited(JOBS)).notes
    for count in ("8 of its 11 jobs", "2 that never ran", "1 that ran in a partition"):
        assert count in left_out
    assert "1 of the jobs had not ended" in running


def test_only_completed_jobs_are_taken_if_asked():
    assert [row[0] for row in table(delimited(JOBS), completed_only=True)] == [0, 3, 3, 6]


def test_a_jobs_nodes_and_cpus_are_its_totals():
    jobs = read(delimited([job("1", AllocTRES="cpu=106,gres/gpu=16,node=2")])).jobs
    assert [*jobs.cpus, *jobs.nodes, *jobs.cost] == [106, 2, 18]


@pytest.mark.parametrize(
    ("field", "cell", "gpus"),
    [
        ("AllocGRES", "gpu:4", 4),
        ("AllocGRES", "gpu:v100:2,gpu:t4:1", 3),
        ("AllocGRES", "7696487:2", 2),
        ("AllocTRES", "gres/gpu:a100=1,gres/gpu=3", 3),
        ("AllocTRES", "gres/gpu:nvidia_a100_3g.20gb=1,gres/gpu=1", 0.428),
        ("AllocTRES", "gres/gpu:1g.6gb=2,gres/gpu=2", 0.5),
    ],
)
def test_each_gpu_counts_once(field, cell, gpus):
    text = delimited([job("1", **{field: cell}, Elapsed="30:00")], f"JobID Submit Elapsed {field}")
    assert table(text) == [(0, 0.5, gpus)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (in_columns(JOBS, AllocTRES=10), r"line 3, column AllocTRES: 'billing=4\+': sacct cut it"),
        (in_columns([job("123456789_10.batch")]), "line 3, column JobID: .* sacct cut it"),
        (in_columns(JOBS, "JobID JobName Partition State"), "no column Submit, Elapsed, AllocTRES"),
        (delimited(JOBS, "Submit Elapsed AllocTRES"), "no column JobID. Make one with: sacct"),
        (delimited(JOBS).partition("\n")[2], "sacct has no header"),
        (delimited([job("1", "")]), "no job has a GPU. .* AccountingStorageTRES"),
        (delimited([job("1", "gres/shard=2")]), "gres/shard"),
        (
            delimited([job("1", Submit="Ystday 09:00")]),
            "line 2, column Submit: .* SLURM_TIME_FORMAT",
        ),
        (delimited([job("1", Elapsed="INVALID")]), "line 2, column Elapsed: 'INVALID'"),
        (delimited(JOBS)[:-28], "cut short within its last line"),
        (delimited(JOBS)[:-70], "line 15: 6 cells, but the header has 10"),
        (delimited(JOBS[5:7]), "left out: 2 that never ran"),
    ],
)
def test_an_unreadable_export_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
