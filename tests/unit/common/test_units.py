"""A cell or a heading with a unit is converted to its column's unit, or refused with the cause."""

import pytest

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import Numbers, read_sheet
from cotenant.common.tables.table import InputFile, Table
from cotenant.exchange.importers.tables import KNOWN, names_in, read_cells
from cotenant.planning.placement.sweep import read_nodes, read_pods
from cotenant.planning.sizing.demand import read_demands


def file(text):
    return InputFile("t", text.encode())


@pytest.mark.parametrize(
    ("cell", "unit", "value"),
    [
        ("20000 ms", "s", 20),
        ("20\u00a0000\u00a0ms", "s", 20),
        ("1.1 s", "ms", 1100),
        ("1,5 Sec", "ms", 1500),
        ("250\u00b5s", "ms", 0.25),
        ("1e3ms", "s", 1),
        ("2h", "minutes", 120),
        ("30m", "h", 0.5),
        ("1h 30min", "h", 1.5),
        ("1-01:30:00", "h", 25.5),
        ("2 days 00:00:00", "h", 48),
        ("40 GiB", "MiB", 40960),
        ("512Mi", "MiB", 512),
        ("300 W", "W", 300),
        ("0.3 kW", "W", 300),
        ("250000 mW", "W", 250),
        ("2 Wh", "J", 7200),
        ("1.41 GHz", "MHz", 1410),
        ("95%", "%", 95),
        ("95 %", "fraction", 0.95),
        ("120 requests per minute", "req/s", 2),
        ("3/s", "req/s", 3),
        ("60 tok/min", "tokens/s", 1),
        ("500m", "cores", 0.5),
    ],
)
def test_a_cell_is_converted(cell, unit, value):
    assert Numbers([cell], ";").read(cell, unit) == value


@pytest.mark.parametrize(
    ("cell", "unit", "cause"),
    [
        ("300 W", "ms", "W measures power.* ms"),
        ("5 tok/s", "req/s", "measures a token rate"),
        ("4 ms", "", "plain number"),
        ("95%", "", "plain number"),
        ("40 GB", "MiB", "1024s; write KiB"),
        ("40G", "MiB", "1000s or in 1024s"),
        ("8k", "tokens", "1024s.* whole number"),
        ("5 m", "ms", "ambiguous"),
        ("3 MW", "W", "ambiguous"),
        ("1:30", "h", "H:MM:SS"),
        ("1,500 ms", "ms", "decimal"),
        ("3 furlongs", "ms", "not a number"),
        ("1e308 h", "ms", "too large"),
    ],
)
def test_a_unit_of_another_kind_or_of_unclear_size_is_refused(cell, unit, cause):
    with pytest.raises(ValueError, match=cause):
        Numbers([cell], ";").read(cell, unit)


def test_a_cell_with_a_unit_shows_the_tables_decimal_mark():
    table = Table(file('a_ms,b\n"1,5 s",1.250\n'), {"a_ms": [], "b": []}, [], 9)
    assert [*table.numbers("a_ms"), *table.numbers("b")] == [1500, 1250]


@pytest.mark.parametrize(
    "text",
    [
        "rate,slo_ttft_ms,slo_itl_ms,slo_percentile\n120/min,20 s,50 ms,95%\n",
        "rate,slo_ttft_s,slo_itl_ms,slo_percentile\n2 req/s,20000 ms,0.05 s,95\n",
        "rate,TTFT,slo_itl,slo_percentile\n2,20000 ms,50ms,95\n",
        "requests per min,TTFT (min),ITL (s),slo_percentile\n120,20 s,0.05,95\n",
    ],
)
def test_demand_may_have_units_in_its_cells_or_headings(text):
    [demand], ignored = read_demands(file(text), {})
    limits = (demand.slo_ttft_ms, demand.slo_itl_ms, demand.slo_percentile)
    assert (demand.rate, limits, ignored) == (2, (20000, 50, 95), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate,ttft\n2,1 s\n3,500\n", "line 3, column ttft: '500': .* unit"),
        ("rate,ttft\n2,500\n", "column 'ttft' .* size"),
        ("rate,ttft_min\n2,500\n", "column 'ttft_min' .* size"),
        ("rate,slo_ttft_ms\n2,40 GiB\n", "line 2, column slo_ttft_ms: '40 GiB': GiB measures"),
    ],
)
def test_a_limit_without_a_fitting_unit_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read_demands(file(text), {})


@pytest.mark.parametrize(
    "text",
    [
        "cpu_milli,memory_mib,gpu\n64 cores,256 GiB,8\n",
        "cpu,memory,gpu\n64000m,268435999Ki,8 GPUs\n",
        "CPU (cores),Memory (GiB),gpu\n64,256,8\n",
        "cpu_milli,memory_mib,gpu,memory\n64000,262144,8,80 GB\n",
    ],
)
def test_nodes_may_have_units(text):
    nodes = read_nodes(file(text))
    assert [*nodes.cpu_milli, *nodes.memory_mib, *nodes.gpus] == [64000, 262144, 8]


def test_pods_may_have_units():
    pods = read_pods(file("cpu_milli,memory_mib,num_gpu,gpu_milli\n500m,1.5 GiB,1,25%\n")).pods
    assert [*pods.cpu_milli, *pods.memory_mib, *pods.gpu_milli] == [500, 1536, 250]


def test_imported_points_may_have_units():
    text = (
        "arm,ttft_p50_ms,TTFT p99,ITL p99 (s),power_mean_w,overlap_fraction,tokens_per_s,energy\n"
        "mps,1.5 s,20000 ms,0.04,0.3 kW,95%,900 tok/s,17\n"
    )
    sheet = read_sheet(text, "t", KNOWN)
    [row] = read_cells(sheet, names_in(sheet), {})
    assert row.values == {
        "arm": "mps",
        "ttft_p50_ms": 1500,
        "ttft_p99_ms": 20000,
        "itl_p99_ms": 40,
        "power_mean_w": 300,
        "overlap_fraction": 0.95,
        "tokens_per_s": 900,
    }
