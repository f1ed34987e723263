"""The streaming parser, on the sample logs and on damaged ones."""

import itertools
import json
import random
import re
import tracemalloc

import pytest

from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe
from cotenant.probes.parser import LINES_LOST, MAX_OUTPUT_BYTES, LogParser
from tests.support.probe_runs import made_up_probe, parse_log, sample_log

BUNDLED = Catalogue([bundled_dir() / "include" / "templates"])
NAMES = BUNDLED.names(Probe)
TIME = "2027-01-15T12:00:00Z"
each_probe = pytest.mark.parametrize("name", NAMES)


def parse(name, *chunks):
    return parse_log(BUNDLED.get(Probe, name), chunks)


def values(sections, name, **labels):
    found = (
        reading for section in sections for reading in section.readings if reading.name == name
    )
    return [each.value for each in found if labels.items() <= each.labels.items()]


def log_of(step, output):
    lines = [f"COTENANT SETTINGS {TIME} {{}}", f'COTENANT SECTION {TIME} {{"step": "{step}"}}']
    lines += [f"| {line}" for line in output.split("\n")]
    lines += [f"COTENANT EXIT {TIME} 0 exited", f"COTENANT END {TIME} 0 finished", ""]
    return "\n".join(lines).encode()


@each_probe
def test_a_sample_is_whole_and_has_what_its_plots_need(name):
    sections, summary = parse(name, sample_log(name))
    assert (summary.status, summary.settings["probe"]) == ("succeeded", name)
    times = [time for section in sections for time in (section.started_at, section.ended_at)]
    assert sorted(times := [summary.started_at, *times, summary.ended_at]) == times
    plots = BUNDLED.get(Probe, name).plots
    plotted = {value for plot in plots for value in plot.values} - {"gpus"}
    assert plots
    assert all(values(sections, value) for value in plotted or ["load_1m"])


@each_probe
def test_chunk_boundaries_do_not_change_the_result(name):
    log, rng = sample_log(name), random.Random(1)
    for count in (3, 40, len(log) // 3):
        cuts = [0, *sorted(rng.sample(range(len(log)), count)), len(log)]
        assert parse(name, *(log[a:b] for a, b in itertools.pairwise(cuts))) == parse(name, log)


@each_probe
def test_a_cut_log_keeps_exactly_its_finished_sections(name):
    log = sample_log(name)
    whole, _ = parse(name, log)
    ends = [found.end() for found in re.finditer(rb"(?m)^COTENANT EXIT .*\n", log)]
    anywhere = random.Random(2).sample(range(len(log) - 1), 15)
    for length in (0, len(log) - 2, *ends, *(end - 1 for end in ends), *anywhere):
        sections, summary = parse(name, log[:length])
        assert sections == whole[: sum(end <= length for end in ends)]
        assert (summary.status, "cut" in summary.flags) == ("cut", True)


def test_a_lost_start_or_middle_is_flagged_and_joins_no_two_sections():
    log = sample_log("vmstat")
    whole, _ = parse("vmstat", log)
    lines = log.splitlines(keepends=True)
    # The lines are lost from the first section's since-boot line to the second's.
    sections, summary = parse("vmstat", *lines[:5], LINES_LOST, *lines[10:])
    assert [section.readings for section in sections] == [each.readings for each in whole[2:]]
    assert summary.status == "cut"
    sections, summary = parse("vmstat", *lines[3:])
    assert (len(sections), summary.status, summary.settings) == (len(whole) - 1, "cut", None)


def test_a_marker_counts_only_at_the_start_of_a_line():
    log = sample_log("vmstat").replace(b"COTENANT END", b"note: COTENANT END")
    assert parse("vmstat", log)[1].ended_at is None


@each_probe
def test_a_damaged_log_never_raises_and_gives_only_storable_values(name):
    rng, log = random.Random(3), sample_log(name)
    junk = [b"\0", b"\xff", b"\n", b"NaN", b"1e999", b"9" * 5000, b"[" * 3000, b'"\\ud800"', b"*a"]
    junk += [b"\nCOTENANT ", b"\\u0000", b"\n| ", b"-", b"null", b"\r", b"<", b"{", b"\n! "]
    for _ in range(40):
        damaged = bytearray(log)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.choice([0, 1, 5, 200])] = rng.choice(junk)
        sections, summary = parse(name, bytes(damaged))
        stored = [summary.failure, summary.flags]
        stored += [[reading[:4] for reading in section.readings] for section in sections]
        text = json.dumps(stored, allow_nan=False, ensure_ascii=False)
        assert b"\\u0000" not in text.encode().replace(b"\\\\", b"")


@pytest.mark.parametrize("chunk", [b"x" * 2**18, (b"| " + b"x" * 1021 + b"\n") * 2**8])
def test_an_endless_line_or_section_takes_bounded_memory(chunk):
    parser = LogParser(BUNDLED.get(Probe, "custom"))
    parser.feed(f'COTENANT SECTION {TIME} {{"step": "command"}}\n| '.encode())
    tracemalloc.start()
    for _ in range(8 * MAX_OUTPUT_BYTES // len(chunk)):
        parser.feed(chunk)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * MAX_OUTPUT_BYTES


def test_truncated_output_gives_no_partial_result():
    log = log_of("command", "a 1").replace(
        b"COTENANT EXIT", f"COTENANT TRUNCATED {TIME} stdout\nCOTENANT EXIT".encode()
    )
    [section], summary = parse("custom", log)
    assert (section.readings, "limit of 4 MiB" in summary.failure) == ([], True)


def test_vmstat_drops_the_line_since_boot_and_flags_stolen_time():
    header = " r  b swpd free buff cache si so bi bo in cs us sy id wa st"
    output = (
        f"{header}\n 9 0 0 1 0 0 0 7 0 0 0 0 90 1 9 0 0\n 1 0 0 2048 0 0 0 0 0 0 0 0 3 1 76 0 20"
    )
    sections, summary = parse("vmstat", log_of("sample", output))
    assert (values(sections, "user_pct"), values(sections, "free_mib")) == ([3], [2])
    assert list(summary.flags) == ["stolen_time"]


def test_a_busy_host_is_flagged_unless_it_is_busy_with_the_tenants():
    log = log_of("sample", "r b id\n0 0 99\n0 0 10")
    assert list(parse("vmstat", log)[1].flags) == ["busy_host"]
    assert parse("vmstat", log.replace(b"{}", b'{"shape": "beside"}'))[1].flags == {}


def test_a_flag_names_the_worst_reading_and_counts_the_rest():
    _, summary = parse("vmstat", log_of("sample", "r b st\n0 0 99\n0 0 6\n0 0 40\n0 0 5\n0 0 9"))
    assert "was 40 at 12:00:00 UTC, the worst of 3 such" in summary.flags["stolen_time"]


def test_iostat_gives_no_latency_without_a_request():
    output = "Device r/s rkB/s r_await w/s wkB/s w_await %util\nsda 0.00 0.00 0.00 4.00 512 2.5 1"
    sections, _ = parse("iostat", log_of("sample", f"{output}\nloop0 1 1 1 1 1 1 1"))
    assert (values(sections, "read_latency_ms"), values(sections, "write_latency_ms")) == (
        [],
        [2.5],
    )
    assert values(sections, "write_mib_per_s") == [0.5]


def test_fio_throughput_is_its_request_rate_times_the_block_size():
    sections, _ = parse("fio", sample_log("fio"))
    for kib in (128, 1024, 4096):
        [mib_per_s], [rate], [p50] = (
            values(sections, name, block_kib=str(kib), direction="read")
            for name in ("throughput_mib_per_s", "requests_per_s", "latency_p50_ms")
        )
        assert mib_per_s == pytest.approx(rate * kib / 1024, rel=1e-3)
        # Little's law, with four in flight.
        assert 1 < rate * p50 / 1000 < 5


def test_pidstat_adds_up_a_tenant_and_keeps_it_apart_from_the_rest():
    rows = ["a 50 1024 0 llama", "a 25 1024 2 worker 2", "b 5 512 0 llama", "- 7 0 0 llama"]
    output = "\n".join(["Tenant %CPU RSS majflt/s Command", *rows])
    sections, _ = parse("pidstat", log_of("sample", output))
    assert values(sections, "tenant_cpu_pct") == [75, 5]
    assert values(sections, "cpu_pct", program="llama") == [7]


def test_hwloc_finds_the_numa_node_of_each_gpu():
    """The topology is made up, since the sample's machine has one NUMA node and no GPU."""

    def package(node, mask, *devices):
        inside = "".join(
            f'<object type="Bridge"><object type="PCIDev" pci_busid="{bus}" '
            f'pci_type="{kind} [0000:0000] a1"/></object>'
            for bus, kind in devices
        )
        core = f'<object type="Core" nodeset="{mask}"><object type="PU" nodeset="{mask}"/></object>'
        return (
            f'<object type="Package" nodeset="{mask}"><object type="NUMANode" os_index="{node}"/>'
            f"{core * 3}{inside}</object>"
        )

    first = package(0, "0x00000001", ("03:00.0", "0300 [1a03:2000]"), ("07", "0302 [10de:20b0]"))
    far = package(33, "0x00000002,0x0", ("87", "0302 [10de:20b0]"), ("88", "0680 [10de:1af1]"))
    sections, summary = parse("hwloc", log_of("topology", f"<topology>{first}{far}</topology>"))
    gpus = [reading.labels for reading in sections[0].readings if reading.name == "gpus"]
    assert gpus == [
        {"numa_node": "0", "pci_address": "07"},
        {"numa_node": "33", "pci_address": "87"},
    ]
    assert values(sections, "cores", numa_node="33") == [3]
    assert (values(sections, "memory_gib"), list(summary.flags)) == ([], ["several_numa_nodes"])


def test_custom_reads_only_lines_that_are_a_name_and_a_number():
    output = "a 1.5 MiB/s\nb=2\nc: -3e2\nversion 1.2.3\nd 1,5\ne 1 234\nit took 4 s\nf nan"
    [section], _ = parse("custom", log_of("command", output))
    assert [reading[:3] for reading in section.readings] == [
        ("a", 1.5, "MiB/s"),
        ("b", 2, ""),
        ("c", -300, ""),
    ]
    assert list(parse("custom", log_of("command", "hello"))[1].flags) == ["no_values"]


@pytest.mark.parametrize(
    ("reader", "output", "cause"),
    [
        ({"kind": "json"}, '{"n": 1', "not JSON"),
        ({"kind": "json"}, '{"n": null}\n{"n": true}\n{"n": NaN}', "no n was found"),
        ({"kind": "json", "rows": "*"}, json.dumps([{"n": 1}] * 10_001), "limit of 10000"),
        (
            {"kind": "xml", "rows": "."},
            '<!DOCTYPE a [<!ENTITY e "1">]><a><n>&e;</n></a>',
            "entities",
        ),
        ({"kind": "yaml"}, "n: [1", "YAML"),
    ],
    ids=range(5),
)
def test_unreadable_output_is_a_failure_with_its_cause(reader, output, cause):
    steps = [{"name": "work", "command": ["x"], "read": [reader | {"values": {"n": "n"}}]}]
    [section], summary = parse_log(made_up_probe(steps=steps), [log_of("work", output)])
    assert (section.readings, summary.status, cause in summary.failure) == ([], "failed", True)
