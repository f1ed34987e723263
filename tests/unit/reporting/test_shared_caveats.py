"""The caveats that several kinds of report share."""

import pytest

from cotenant.planning.report.caveats import measurement_caveats
from cotenant.reporting.report import status_caveats


@pytest.mark.parametrize(
    ("status", "failure", "codes"),
    [
        ("succeeded", None, []),
        ("running", None, ["running"]),
        ("stopped", "It was stopped by ann.", ["stopped"]),
        ("failed", "no such image", ["failed"]),
    ],
)
def test_the_caveat_of_a_status_has_it_as_its_code_and_names_the_failure(status, failure, codes):
    caveats = status_caveats("This job", status, failure)
    assert [caveat.code for caveat in caveats] == codes
    assert not failure or failure in caveats[0].text


def test_a_long_failure_is_cut():
    [caveat] = status_caveats("This job", "failed", "x" * 5000)
    assert caveat.text.count("x") == 900


def test_cpu_and_imported_measurements_get_one_caveat_each():
    gpu, cpu = {"device_kind": "gpu"}, {"device_kind": "cpu", "credit": "A. Author"}
    assert measurement_caveats([gpu]) == []
    mixed, imported = measurement_caveats([gpu, cpu, cpu])
    assert (mixed.code, imported.code, "A. Author" in imported.text) == ("cpu", "imported", True)
    assert mixed.text.startswith("Some")
    assert not measurement_caveats([cpu])[0].text.startswith("Some")
