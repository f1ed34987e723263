"""A fault trial's proof, harms and verdict, from what its agents recorded."""

from dataclasses import asdict
from datetime import timedelta

import msgspec

from cotenant.analysis.fault_effects import (
    LOOP_OUTPUT,
    Harm,
    Neighbour,
    Span,
    harm_to,
    judge_trial,
    parse_watch,
    rests_on_speed,
)
from cotenant.analysis.fault_proof import OffenderFacts, prove
from cotenant.analysis.other_work import BUSY_HOST, flag_other_work
from cotenant.cluster.naming import WATCHER
from cotenant.exchange.bundle.contents import Contents, raw_file, table_file
from cotenant.exchange.checks.findings import Findings
from cotenant.exchange.entries import Row
from cotenant.spec.faults import HOGS, FaultCase
from cotenant.spec.plan import RunPlan
from cotenant.warehouse.telemetry import time_of


def check_trials(contents: Contents, attempt: Row, plan: RunPlan, found: Findings) -> None:
    records = contents.rows("artifacts", **attempt, kind="records")
    has_failed = contents.row("attempts", **attempt)["failure"]
    unread = {each["name"].split("/")[1] for each in records if each["name"].startswith("faults/")}
    for trial in contents.rows("fault_trials", **attempt):
        case = FaultCase(trial["victim"], trial["fault"], trial["trial"])
        unread.discard(case.name)
        folder = f"faults/{case.name}/"
        source = raw_file(attempt | {"name": folder})
        files = {
            each["name"].removeprefix(folder).removesuffix(".json"): contents.raw(each)
            for each in records
            if each["name"].startswith(folder)
        }
        if plan.offender.name in files:
            _check_trial(contents, trial, files, plan, found, source)
        elif trial["verdict"] not in ("not_applicable", "inconclusive"):
            if has_failed:
                found.skip(source, "its attempt failed, and lacks raw files")
            else:
                found.problems.append(f"{table_file('fault_trials')}: {source} lacks its records")
    for name in () if has_failed else sorted(unread):
        found.problems.append(f"{table_file('fault_trials')}: it lacks the recorded trial {name}")


def _check_trial(
    contents: Contents,
    trial: Row,
    files: dict[str, bytes],
    plan: RunPlan,
    found: Findings,
    source: str,
) -> None:
    rows = contents.rows("fault_neighbours", trial_id=trial["trial_id"])
    facts = msgspec.json.decode(files.pop(plan.offender.name), type=OffenderFacts)
    injected_ns = facts.injected_ns or trial["injected_ns"]
    at_work_ns = facts.busy_ns if trial["fault"] in HOGS and facts.busy_ns else injected_ns
    until_ns = max(facts.stopped_ns or trial["watched_until_ns"], facts.ended_ns or 0)
    span = Span(injected_ns, at_work_ns, until_ns)
    harms = {
        name: harm_to(exchanges, span, None if part == WATCHER else LOOP_OUTPUT)
        for part, content in files.items()
        for name, exchanges in parse_watch(content, f"{source}{part}.json").exchanges.items()
    }
    for name in sorted(harms.keys() - {row["neighbour"] for row in rows}):
        found.problems.append(f"{table_file('fault_neighbours')}: it lacks {name} of {source}")
    neighbours = []
    for row in rows:
        # A loop's record dies with it.
        harm = harms.get(row["neighbour"]) or Harm(survived=False, error=row["error"])
        shares = row["device"] == trial["device"]
        own = Neighbour(row["neighbour"], "victim" if shares else "canary", row["device"], harm)
        expected = asdict(harm) | {"effect": harm.effect, "role": own.role}
        expected["error"] = harm.error and harm.error.replace("\0", "")
        if not harm.survived and expected.pop("recovery_s") != row["recovery_s"]:
            found.skip("fault_neighbours.recovery_s of the dead", "it was timed as the run went on")
        found.compare("fault_neighbours", row, expected, source)
        neighbours.append(own)
    proof = prove(trial["fault"], facts, None if plan.on_gpu else plan.offender_cap_mib)
    verdict, _ = judge_trial(proof, neighbours)
    if trial["verdict"] == "inconclusive" and rests_on_speed(trial["fault"], verdict):
        end = time_of(until_ns)
        start = time_of(injected_ns) - timedelta(seconds=plan.suite.fault_baseline_s)
        device = {name: trial[name] for name in ("run_id", "attempt")}
        device |= {"device": plan.site.device.name, "tenant": ""}
        samples = contents.large["device_samples"].between(start, end, **device)
        if BUSY_HOST in flag_other_work(
            samples, start, end, plan.params.tenants, plan.usable_cores
        ):
            verdict = "inconclusive"
    times = {"injected_ns": injected_ns, "watched_until_ns": until_ns}
    found.compare(
        "fault_trials", trial, {"verdict": verdict, "fired": proof.fired, **times}, source
    )
