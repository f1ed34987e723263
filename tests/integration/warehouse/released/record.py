"""Saves this version's dump, backup and bundles of made-up data, for later versions to open.

Run it once for each release, with an empty home. The backup records the home's path.

    COTENANT_HOME=/tmp/made-up-home python -m tests.integration.warehouse.released.record
"""

import lzma
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

from benchmarks.made_up_exports import write_export
from cotenant.benchmark.faults.store import FaultRows, TrialResult
from cotenant.benchmark.faults.verdicts import Harm, Neighbour, Proof, Span, judge_trial
from cotenant.common.paths import bundled_dir, home_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.faults import FaultCase
from cotenant.config.site import ModelStore
from cotenant.exchange.export import export_bundle
from cotenant.jobs.node_job import JobRow
from cotenant.planning.store.simulations import save_simulation
from cotenant.power.publish import push
from cotenant.stack.lifecycle import running_warehouse
from cotenant.stack.postgres import postgres_programs, stop_postgres
from cotenant.stack.state import WAREHOUSE_ROLE
from cotenant.study.store.judging import judge
from cotenant.study.store.studies import close_study
from cotenant.warehouse.connection import engine_at
from tests.integration.power.test_tenant_energy import benchmark, train
from tests.integration.study.test_tenant_searches import SearchStudy
from tests.support.builders import at, plan
from tests.support.made_up_simulations import BURST, PLACE, simulated
from tests.support.recorded_study import record_study
from tests.support.stored_probes import close_probe_job, open_probe_job, store_probe
from tests.support.stored_run import HIGH, LOW, StoredAttempt, pair, rows_at
from tests.support.stored_study import store_study

HERE = Path(__file__).parent
MADE_UP = "Made up for cotenant's tests: nothing here was measured."
RECORDED = {
    "site": "example-gpu",
    "arms": [{"mode": "exclusive"}, {"mode": "hami"}],
    "rounds": 2,
    "trials": 1,
    "concurrency": [2],
    "output_tokens": 4,
    "slo_ttft_ms": 500,
}
ON_CPU = RECORDED | {"site": "example", "arms": [{"mode": "cpu_shared"}, {"mode": "cpu_quota"}]}


def cotenant(*arguments):
    command = Path(sys.executable).with_name("cotenant")
    subprocess.run([command, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def store_runs(engine, rows):
    study_id = store_study(engine, rounds=2)
    search = SearchStudy(engine, rows)
    search.run_search(3)
    close_study(engine, search.id)
    judge(engine, search.id)
    run_plan = plan(faults="oom", victims="server", fault_trials=1)
    attempt = StoredAttempt(engine, uuid4(), dag_run_id="made-up-faults", made=run_plan)
    proof, neighbours = Proof(True, "made up"), [Neighbour("tenant-1", "victim", "cpu", Harm(True))]
    span = Span(at(0), at(0), at(8))
    result = TrialResult(*judge_trial(proof, neighbours), proof, "cpu", span, None, neighbours)
    FaultRows(engine, attempt.run_id, 1).add(FaultCase("server", "oom", 1), result)
    attempt.finish({LOW: pair(), HIGH: pair()})
    judge(engine, attempt.run_id)
    return study_id


def store_node_jobs(engine):
    job_id = train(engine, "Made-up GPU")
    benchmark(engine, "Made-up GPU")
    nowhere = SimpleNamespace(put=lambda key, content: None)
    push(engine, job_id, ModelStore(conn_id="made-up", bucket="made-up"), lambda: nowhere)
    JobRow(engine, job_id).save_file(1, "log", "made-up.log", MADE_UP.encode())
    JobRow(engine, job_id).close(1)
    owner = open_probe_job(engine)
    log = (bundled_dir() / "include/examples/probe-logs/custom.log").read_text()
    store_probe(engine, owner, "custom", {"main-1": log})
    close_probe_job(engine, owner)


def store_plans(engine, study_id):
    place = PLACE | {"cluster": "examples/cluster.json", "repeats": 1}
    save_simulation(engine, simulated("placement_sweep", place))
    save_simulation(engine, simulated("burst_sweep", BURST))
    demand = ("--models", 6, "--concurrency", 1, "--slo-ttft-ms", 200)
    cotenant("plan", "size", "--study", study_id, *demand, "--save")


def import_table(folder):
    table = folder / "made-up-table.csv"
    table.write_text("arm,concurrency,tokens_per_s\nexclusive,4,100\nmps,4,120\n")
    cotenant("import", table, "--credit", MADE_UP)


def import_exports(folder):
    tenants = [folder / f"tenant-{number}" for number in (1, 2)]
    for seed, tenant in enumerate(tenants):
        write_export(tenant, 20, seed)
    cotenant("import", *tenants, "--study", "made-up-exports", "--mode", "mps", "--credit", MADE_UP)


def dump(url):
    options = ["--no-owner", "--no-privileges", "--inserts", "--rows-per-insert=1000"]
    text = subprocess.check_output([postgres_programs() / "bin/pg_dump", *options, url], text=True)
    text = re.sub(r"^\\(un)?restrict .*\n", "", text, flags=re.MULTILINE)
    return f"-- {MADE_UP}\n{text}".replace(str(home_dir()), "/made-up/home")


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(folder):
    url = running_warehouse().database_url(WAREHOUSE_ROLE)
    engine, rows = engine_at(url), rows_at(url)
    store_plans(engine, store_runs(engine, rows))
    store_node_jobs(engine)
    import_table(folder)
    import_exports(folder)
    saved = folder / "kept"
    cotenant("export", "made-up-table", "--out", saved / "table")
    cotenant("export", "made-up-exports", "--out", saved / "aiperf")
    for name, conf in (("cpu", ON_CPU), ("bundle", RECORDED)):
        study_id = record_study(engine, Catalogue(), conf, MADE_UP)
        assert export_bundle(engine, study_id, saved / name).problems == []
    cotenant("backup", "--out", saved / "backup")
    [[version]] = (row.values() for row in rows("SELECT * FROM store.alembic_version"))
    (HERE / f"{version}.sql.xz").write_bytes(lzma.compress(dump(url).encode()))
    with tarfile.open(HERE / f"{version}-made-up-bundle.tar.xz", "w:xz") as archive:
        for each in sorted(saved.iterdir()):
            archive.add(each, each.name, filter=anonymous)


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
    finally:
        stop_postgres()
