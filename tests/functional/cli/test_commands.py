import csv
import io
import json
import subprocess
import sys
from decimal import Decimal

import pytest
import yaml

from cotenant.cli.main import COMMANDS, load_command
from cotenant.reporting.formats import Format, print_rows
from cotenant.stack.progress import say

PLANNING_LIBRARIES = {"jinja2", "markupsafe", "msgspec", "tenacity", "tornado"}


def test_modes_lists_every_mode(cotenant):
    code, out, _ = cotenant("modes", "--format", "json")
    assert code == 0
    assert {"cpu_exclusive", "cpu_shared", "cpu_quota", "cpu_partition"} <= {
        mode["name"] for mode in json.loads(out)
    }


def test_render_takes_a_file_and_lets_set_override_it(cotenant, tmp_path):
    (tmp_path / "conf.yaml").write_text("Share: 0.5\ntenants: 2\n")
    _, out, _ = cotenant(
        "render", "cpu_quota", "--conf", tmp_path / "conf.yaml", "--set", "share=[0.5, 0.25]"
    )
    limits = [
        pod["spec"]["containers"][0]["resources"]["limits"] for pod in yaml.safe_load_all(out)
    ]
    assert limits == [{"cpu": "4000m", "memory": "8192Mi"}, {"cpu": "2000m", "memory": "4096Mi"}]


def test_analyze_prints_the_documented_keys(cotenant, aiperf_samples):
    code, out, err = cotenant(
        "analyze", aiperf_samples / "pair-a", aiperf_samples / "pair-b", "--format", "json"
    )
    result = json.loads(out)
    assert (code, result["requests"], result["failed_requests"]) == (0, 31, 1)
    rates = [result[f"tokens_per_s{kind}"] for kind in ("", "_summed", "_span")]
    assert [*rates, result["window_s"]] == pytest.approx([15.465, 17.463, 16.361, 18.881], abs=1e-3)
    assert result["ttft_p50_ms"] < result["ttft_p99_ms"]
    assert [tenant["tenant"] for tenant in result["tenants"]] == ["pair-a", "pair-b"]
    assert "1 of 18 requests failed" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["render", "cpu_quota", "--set", "share=0.7"], "adds up to 1.4"),
        (["render", "cpu_quota", "--set", "share"], "--set needs KEY=VALUE"),
        (["render", "cpu_quota", "--set", "share=[0.5"], "--set share, line 1"),
        (["render", "cpu_quota", "--conf", "absent.yaml"], "absent.yaml: No such file"),
        (["analyze", "absent"], "there is no such folder"),
        (["run", "compare_mode"], "the nearest is 'compare_modes'"),
        (["run", "compare_modes", "--set", "round=2"], "the nearest is 'rounds'"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(cotenant, arguments, message):
    code, out, err = cotenant(*arguments)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    "arguments", [["sql", "select 1"], ["run", "compare_modes"], ["status", "--analyst-url"]]
)
def test_a_stopped_stack_says_how_to_start_it(cotenant, arguments):
    code, _, err = cotenant(*arguments)
    assert code == 1
    assert "cotenant up" in err


def test_status_doctor_and_down_work_on_an_empty_home(cotenant):
    assert {row["state"] for row in json.loads(cotenant("status", "--format", "json")[1])} == {
        "stopped"
    }
    assert "mode cpu_quota" in {
        row["check"] for row in json.loads(cotenant("doctor", "--format", "json")[1])
    }
    assert cotenant("down")[0] == 0


@pytest.mark.parametrize(
    ("command", "allowed"),
    [
        ("--help", {"markdown_it", "mdurl", "linkify_it", "uc_micro", "pygments", "attr"}),
        ("modes", PLANNING_LIBRARIES),
        ("render hami", PLANNING_LIBRARIES),
    ],
)
def test_a_quick_command_imports_only_the_libraries_that_it_needs(command, allowed):
    program = """if True:
        import sys
        before = set(sys.modules)
        from cotenant.cli.main import main
        try:
            main()
        except SystemExit as end:
            assert not end.code
        new = [sys.modules[name] for name in set(sys.modules) - before]
        installed = [each for each in new if "site-packages" in getattr(each, "__file__", "")]
        print(*{each.__name__.split(".")[0] for each in installed}, file=sys.stderr)
    """
    words = [sys.executable, "-c", program, *command.split()]
    imported = set(subprocess.run(words, capture_output=True, text=True, check=True).stderr.split())
    shared = {"typer", "shellingham", "annotated_doc", "cotenant", "pydantic", "pydantic_core"}
    shared |= {"annotated_types", "typing_extensions", "typing_inspection"}
    shared |= {"rich", "yaml", "platformdirs"}
    assert "typer" in imported
    assert imported <= shared | allowed


@pytest.mark.parametrize("command", list(COMMANDS))
def test_the_list_of_commands_agrees_with_each_commands_own_help(command):
    assert COMMANDS[command][1] == load_command(command).__doc__.splitlines()[0]


def test_text_stays_text_in_every_format(capsys):
    columns, rows = ["a", "a", "n"], [["=1+1", "[red]x\x1b[2J", Decimal("-1.5")]]
    print_rows(columns, rows, Format.CSV)
    assert list(csv.reader(io.StringIO(capsys.readouterr().out)))[1] == [
        "'=1+1",
        rows[0][1],
        "-1.5",
    ]
    print_rows(columns, rows, Format.JSON)
    assert json.loads(capsys.readouterr().out) == [{"a": "=1+1", "a_2": rows[0][1], "n": -1.5}]
    print_rows(columns, rows, Format.TABLE)
    assert r"[red]x\x1b[2J" in capsys.readouterr().out


def test_text_cannot_steer_the_terminal_from_a_heading_a_message_or_csv(capsys, monkeypatch):
    text = "[red]:smile:\x1b]0;x\x07\u202e\udcff"
    print_rows([text], [[text]], Format.TABLE)
    say(text)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_rows(["a"], [[text]], Format.CSV)
    assert "".join(capsys.readouterr()).count(r"[red]:smile:\x1b]0;x\x07\u202e\udcff") == 4


def test_analyze_finds_the_same_requests_within_an_slo_as_aiperf(cotenant, aiperf_samples):
    folder = aiperf_samples / "poisson"
    summary = json.loads((folder / "profile_export_aiperf.json").read_text())
    limits = summary["input_config"]["slos"]
    _, out, _ = cotenant(
        *("analyze", folder, "--format", "json"),
        *("--slo-ttft-ms", limits["time_to_first_token"]),
        *("--slo-itl-ms", limits["inter_token_latency"]),
    )
    result = json.loads(out)
    assert result["slo_attainment_pct"] == pytest.approx(
        100 * summary["good_request_fraction"]["avg"]
    )
    assert 0 < result["goodput_tokens_per_s"] < result["tokens_per_s"]
    assert result["slo_met"] is False
    assert cotenant("analyze", folder, "--slo-itl-ms", "-1")[0] == 2
