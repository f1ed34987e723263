"""The planners' quick reader gives what the cell-by-cell reader of sheets does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import Numbers, is_blank, read_sheet
from cotenant.common.tables.table import InputFile, Table

NUMBERS = ["1", "007", "-2", "+3", "1.5", "1,5", "1.234", "1,234", "0.125", "1,234.5", "1 000"]
NUMBERS += ["1.234.567", "2e3", "1,5E-2", ".5", "5.", "\u22121", "1e999", "x", "n/a", "'-4", " 6 "]
ODD_LINES = ["", ";;", "# a note", "name;a;b", " name ;a;b", "x;1", "x;1;2;;", ";1;2", "x;1;2;3"]


def table(text, max_rows=100):
    return Table(InputFile("t", text.encode()), {"name": [], "a": [], "b": []}, ["a"], max_rows)


def outcome(read):
    try:
        return read()
    except (InputError, ValueError) as error:
        return str(error).rpartition("': ")[2]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(NUMBERS), min_size=1, max_size=4), st.sampled_from(",;"))
def test_numbers_are_read_as_each_cell_would_be(cells, separator):
    text = f"name{separator}a\n" + "".join(f'v1.5{separator}"{cell}"\n' for cell in cells)
    clean = [line.cells["a"] for line in read_sheet(text, "t", ["name", "a"]).lines]
    numbers = Numbers(clean, separator)
    expected = outcome(lambda: [9 if is_blank(cell) else numbers.read(cell) for cell in clean])
    assert outcome(lambda: list(table(text).numbers("a", least=-9, default=9))) == expected


@given(st.lists(st.sampled_from([*ODD_LINES, "x;1;2", '"two\nlines";3;4']), max_size=6))
def test_rows_are_those_of_the_sheet(lines):
    text = "\r\n".join(["A title", "name;a;b", *lines])

    def of_sheet():
        sheet = read_sheet(text, "t", ["name", "a", "b"])
        return [(line.number, line.cells["name"], line.cells["b"]) for line in sheet.lines]

    def of_table():
        read = table(text)
        return list(zip(read.lines, read.texts("name"), read.texts("b"), strict=True))

    assert outcome(of_table) == outcome(of_sheet)


def test_a_bad_cell_far_down_is_named():
    text = "a,b\n" + "1,2\n" * 5000 + "\n1,2.5\n"
    with pytest.raises(InputError, match=r"t, line 5003, column b: '2\.5': it must be a whole"):
        table(text, 6000).numbers("b", whole=True)
    with pytest.raises(InputError, match="past the limit of 5000 rows"):
        table(text, 5000)
