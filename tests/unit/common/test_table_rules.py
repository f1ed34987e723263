"""Imports, planners and power logs read the same rows, and the same bytes, in the same way."""

import math
import subprocess
import sys

import pytest

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile, Table
from cotenant.exchange.importers.sources import read_sources
from cotenant.exchange.tools.aiperf_export import read_exports
from cotenant.power.logs.reading import PowerTable
from tests.support.builders import record_line


def imported(path):
    points = read_sources([path], {}, {})[0].entries
    return [(each.run.arm, each.point["tokens_per_s"]) for each in points]


def planned(path):
    table = Table(InputFile.read(path), {"name": [], "load": [], "rate": []}, [], 99)
    return list(zip(table.texts("name"), table.numbers("rate", default=math.nan), strict=True))


def logged(path):
    table = PowerTable.read(path)
    return list(zip(table.workloads(), table.power_w(["power_w"]), strict=True))


# Each user of the reader, with its own headings for a name, a count and an amount.
HEADERS = {
    imported: "arm,load,tokens_per_s",
    planned: "name,load,rate",
    logged: "workload,sm,power_w",
}


@pytest.fixture(params=HEADERS, ids=lambda each: each.__name__)
def read(request, tmp_path):
    """Return each row's name and amount. HEADER in the text stands for the user's headings."""

    def call(text, encode=str.encode):
        path = tmp_path / "t.csv"
        path.write_bytes(encode(text.replace("HEADER", HEADERS[request.param])))
        rows = request.param(path)
        return [(name, None if not value or math.isnan(value) else value) for name, value in rows]

    return call


@pytest.mark.parametrize(
    "label", ["team A Total", "Average", "TOTAL:", "Grand total", "Subtotal", "mean", "a Average"]
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_summary_row_is_refused_wherever_it_stands(read, label, place):
    rows = ["a,10,1", "b,20,2"]
    rows.insert(place, f"{label},30,3")
    with pytest.raises(InputError, match=f"line {place + 2}: a row of totals"):
        read("\n".join(["HEADER", *rows]))


@pytest.mark.parametrize(
    "text",
    [
        "x,HEADER\nq,a,10,1\nq,Average,15,1.5",
        "x,y,HEADER\n1,q,a,10,1\n2,Sum,b,15,1.5",
        "HEADER,x\na,10,1,q\nb,15,1.5,Total",
    ],
)
def test_a_summary_label_may_be_in_another_column(read, text):
    with pytest.raises(InputError, match="line 3: a row of totals"):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "HEADER,pooling\na,10,1,max\nsummary,20,2,mean",
        "statistic,HEADER\nmean,a,10,1\nmean,summary,20,2",
        "HEADER,scope\na,10,1,total\nsummary,20,2,total",
    ],
)
def test_such_a_word_in_a_row_of_data_is_no_label(read, text):
    assert read(text) == [("a", 1), ("summary", 2)]


@pytest.mark.parametrize("name", ["Moving Average", "running total", "k-means", "sum_rows"])
def test_a_name_may_contain_such_a_word(read, name):
    assert read(f"HEADER\na,10,1\n{name},20,2") == [("a", 1), (name, 2)]


@pytest.mark.parametrize("blank", ["", "[N/A]", " n/a ", "-", "NaN", "NULL", "#N/A", "\\N"])
def test_a_blank_cell_has_no_value(read, blank):
    assert read(f"HEADER\na,10,{blank}\nb,20,2") == [("a", None), ("b", 2)]


def test_titles_comments_separators_and_decimal_commas_make_no_difference(read):
    text = "My results\n\nHEADER\n# a note\na,10,1.5\n,,\nHEADER\nb,20,1.250\n"
    as_saved = read(text, lambda each: each.replace(",", ";").replace(".", ",").encode())
    assert read(text) == as_saved == [("a", 1.5), ("b", 1.25)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_unicode_text_is_read_unchanged(read, encoding):
    name = "модель"
    assert read(f"HEADER\r\n{name},10,1\r\n", lambda text: text.encode(encoding)) == [(name, 1)]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("модель", lambda text: text.encode("cp1251")),
        ("crème", lambda text: text.encode("cp1252")),
        ("модель?", lambda text: text.encode("utf-8-sig").replace(b"?", b"\xff")),
        ("a\ud800", lambda text: text.encode("utf-16", "surrogatepass")),
    ],
    ids=["cp1251", "cp1252", "stray byte", "half a pair"],
)
def test_other_bytes_are_refused_by_file_and_line(read, name, encode):
    with pytest.raises(InputError, match=r"t\.csv, line 3: not UTF-8"):
        read(f"HEADER\na,10,1\n{name},20,2\n", encode)


def test_a_stray_byte_in_streamed_records_is_refused_by_file_and_line(tmp_path):
    damaged = record_line("b?", 1).replace(b"?", b"\xff")
    (tmp_path / "profile_export.jsonl").write_bytes(record_line("a", 0) + damaged)
    with pytest.raises(InputError, match=r"profile_export\.jsonl, line 2: not UTF-8"):
        read_exports([tmp_path])


def test_the_reader_of_rows_does_not_import_arrow():
    modules = "cotenant.common.tables.sheets, cotenant.common.input_files, sys"
    code = f"import {modules}; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
