"""`cotenant selftest`: the file that it writes, and how it reads a result."""

import csv
import io
import json
import random
import zipfile

import pytest

from cotenant.common.errors import InputError
from cotenant.kube.agents import pod_programs
from cotenant.selftest.assumptions import plan_pair
from cotenant.selftest.judging import judge_file
from cotenant.selftest.result import MAX_RESULT_BYTES


def test_the_file_is_small_and_holds_the_real_programs_and_their_licences(cotenant, tmp_path):
    code, out, err = cotenant("selftest", "--out", tmp_path / "check.pyz")
    assert (code, out, "python3 check.pyz" in err) == (0, "", True)
    assert (tmp_path / "check.pyz").stat().st_size < 2_000_000
    with zipfile.ZipFile(tmp_path / "check.pyz") as archive:
        for name, text in pod_programs(with_nvml=True).items():
            assert archive.read(f"programs/{name}").decode() == text
        licences = archive.read("LICENSES.txt").decode()
    for words in ("NVIDIA Corporation", "POSSIBILITY OF SUCH DAMAGE", "Apache License"):
        assert words in licences


def test_it_replaces_an_earlier_self_check_and_no_other_file(cotenant, tmp_path):
    assert [cotenant("selftest", "--out", tmp_path / "check.pyz")[0] for _ in range(2)] == [0, 0]
    (tmp_path / "result.json").write_text("{}")
    code, _, err = cotenant("selftest", "--out", tmp_path / "result.json")
    assert (code, "would be overwritten" in err) == (2, True)
    assert (tmp_path / "result.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either"),
        (["result.json", "--out", "check.pyz"], "give either"),
        (["--out", "."], "Is a directory"),
        (["--out", "absent/check.pyz"], "No such file"),
        (["absent.json"], "No such file"),
        (["."], "Is a directory"),
    ],
)
def test_bad_arguments(cotenant, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, out, err = cotenant("selftest", *arguments)
    assert (code, out, message in err) == (2, "", True)


def test_each_format_lists_the_same_assumptions(cotenant, recorded):
    code, out, err = cotenant("selftest", recorded, "--format", "json")
    rows = {row["assumption"]: row for row in json.loads(out)}
    assert (code, " 0 broken" in err) == (0, True)
    assert rows["mps.sms_seen"] == {
        "assumption": "mps.sms_seen",
        "status": "held",
        "expected": "54 SMs",
        "seen": "54 SMs",
    }
    of_the_run = [row for name, row in rows.items() if name.startswith(("mps.", "copies."))]
    assert {row["status"] for row in of_the_run} == {"held"}
    assert rows["stress.tensor"]["status"] == "not tried"
    assert "not asked for" in rows["stress.tensor"]["seen"]
    as_csv = csv.DictReader(io.StringIO(cotenant("selftest", recorded, "--format", "csv")[1]))
    assert list(as_csv) == list(rows.values())
    table = cotenant("selftest", recorded)[1].splitlines()
    assert [line.split()[0] for line in table[2:]] == list(rows)


def test_a_broken_assumption_is_exit_1(cotenant, machine):
    machine.driver.faults = {"wrong_results"}
    machine.run("native_pair")
    code, out, err = cotenant("selftest", machine.result)
    assert (code, "its first result was wrong" in out, " 1 broken" in err) == (1, True, True)


def test_the_tenants_get_the_limits_that_a_run_would_give_them(recorded):
    snapshot = json.loads(recorded.read_text())["stages"]["mps"]["trials"]["oom"]["scene"]
    seen = json.loads(snapshot["inside"]["tenant-1"].partition(" ")[2])
    plan = plan_pair("mps")
    tenant = plan.tenants[0]
    limits = {each["name"]: each["value"] for each in tenant.container["env"]}
    limits = {name: value for name, value in limits.items() if name.startswith("CUDA_")}
    assert len(limits) == 2
    assert limits.items() <= seen["env"].items()
    assert seen["start"]["tried_mib"] == tenant.grant.allocation_to_try_mib(plan.site.device)


def changed(**values):
    return lambda content: json.dumps(json.loads(content) | values).encode()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[: len(content) // 2], "is cut off or damaged"),
        (lambda content: content[:-3], "is cut off or damaged"),
        (lambda _: b"", "is not a result of the self-check"),
        (lambda _: b'{"kind": "List"}', "is not a result of the self-check"),
        (lambda _: b"[" * 100_000, "is not a result of the self-check"),
        (lambda _: bytes(range(256)), "bad.json, line 1"),
        (lambda content: content + b" " * MAX_RESULT_BYTES, "larger than the limit of 32 MiB"),
        (changed(format_version=2), "has format 2"),
        (changed(stages=[]), "$.stages"),
        (changed(samples="{}"), "its samples, line 1"),
    ],
)
def test_a_bad_result_is_refused_with_its_cause(cotenant, recorded, tmp_path, corrupt, message):
    (tmp_path / "bad.json").write_bytes(corrupt(recorded.read_bytes()))
    code, out, err = cotenant("selftest", tmp_path / "bad.json")
    assert (code, out, message in err) == (2, "", True), err


def test_the_self_check_is_not_taken_for_its_result(cotenant, tmp_path):
    cotenant("selftest", "--out", tmp_path / "check.pyz")
    code, _, err = cotenant("selftest", tmp_path / "check.pyz")
    assert (code, "run it on the GPU machine" in err) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_that_was_saved_on_windows_is_judged_alike(recorded, tmp_path, encoding):
    text = json.dumps(json.loads(recorded.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "saved.json").write_bytes(text.encode(encoding))
    assert judge_file(tmp_path / "saved.json")[1] == judge_file(recorded)[1]


def test_a_result_cannot_send_escape_codes_to_the_terminal(cotenant, recorded, tmp_path):
    stages = {"mps": {"status": "failed", "error": "\x1b[2J[bold]gone"}}
    (tmp_path / "escapes.json").write_bytes(changed(stages=stages)(recorded.read_bytes()))
    assert r"\x1b[2J[bold]gone" in cotenant("selftest", tmp_path / "escapes.json")[1]


def places(node):
    """Yield every container in a JSON value with each of its keys, but only two of a list's."""
    for key in list(node) if isinstance(node, dict) else range(min(2, len(node))):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def test_any_wrong_value_ends_in_a_judgement_or_a_message(recorded, tmp_path, request):
    draws, path = random.Random(request.config.getoption("--fuzz-seed")), tmp_path / "odd.json"
    names = [each.assumption for each in judge_file(recorded)[1]]
    for _ in range(10 * request.config.getoption("--fuzz-effort")):
        content = json.loads(recorded.read_text())
        for node, key in draws.sample(list(places(content)), 2):
            node[key] = draws.choice([None, 0, -1, -99, 10**400, 1e308, "", "x", [], {}, True])
        path.write_text(json.dumps(content))
        try:
            assert [each.assumption for each in judge_file(path)[1]] == names
        except InputError as error:
            assert str(path) in str(error)  # noqa: PT017 - either outcome is right.
