"""The DCGM source, against a local server that plays dcgm-exporter."""

from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from dcgm_source import DcgmSource
from sources import GPU_CEILINGS, Missing

from tests.support.stub_server import serving

NOT_REFRESHED, BLANK = Missing("not refreshed"), Missing("DCGM: blank value")
PODS = [f'namespace="n",pod="tenant-{number}"' for number in range(4)]
INSTANCES = [f'GPU_I_PROFILE="1g.5gb",GPU_I_ID="{number}"' for number in range(4)]


def series(labels='pod=""', uuid="GPU-0", **fields):
    card = f'gpu="0",UUID="{uuid}",modelName="NVIDIA A100",DCGM_FI_DRIVER_VERSION="580.65.06"'
    return "".join(
        f"# TYPE DCGM_FI_DEV_{name} gauge\nDCGM_FI_DEV_{name}{{{card},{labels}}} {value}\n"
        for name, value in fields.items()
    )


class Exporter(BaseHTTPRequestHandler):
    page, status = "", 200

    def do_GET(self):
        self.send_response(self.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(self.page.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def source():
    with serving(HTTPServer(("127.0.0.1", 0), Exporter)) as server:
        yield DcgmSource(f"http://127.0.0.1:{server.server_port}/metrics", {"GPU-0": "gpu0"})


@pytest.fixture
def scrape(source, monkeypatch):
    def values(page, status=200):
        monkeypatch.setattr(Exporter, "page", page)
        monkeypatch.setattr(Exporter, "status", status)
        [reading] = source.sample()
        assert (reading.device, reading.tenant) == ("gpu0", None)
        return reading.values

    return values


def test_a_cards_readings_are_in_the_columns_units(source, scrape):
    scrape(series(TOTAL_ENERGY_CONSUMPTION=1))
    page = series(
        r'note="a \"UUID=\"GPU-1\"} 7"',
        GPU_UTIL=80,
        MEM_COPY_UTIL=30,
        FB_USED=1000,
        POWER_USAGE="251.500000",
        TOTAL_ENERGY_CONSUMPTION=9_000_000_500,
        SM_CLOCK=1410,
        MEM_CLOCK=1215,
        GPU_TEMP=40,
        CLOCK_THROTTLE_REASONS=36,
    )
    assert scrape(page + series(uuid="GPU-1", POWER_USAGE=399)) == {
        "utilization_pct": 80,
        "memory_utilization_pct": 30,
        "gpu_memory_used_mib": 1000,
        "power_w": 251.5,
        "energy_j": 9_000_000.5,
        "sm_clock_mhz": 1410,
        "memory_clock_mhz": 1215,
        "temperature_c": 40,
        "clock_event_mask": 36,
    }
    assert source.describe() == {"gpu_product": "NVIDIA A100", "gpu_driver": "580.65.06"}


@pytest.mark.parametrize(("sharers", "memory_mib"), [(PODS, 100), (INSTANCES, 400)])
def test_four_tenants_on_a_300_w_card_use_3000_j_in_10_s(scrape, sharers, memory_mib):
    _, start, end = (
        scrape(
            "".join(
                series(each, POWER_USAGE=300, TOTAL_ENERGY_CONSUMPTION=300_000 * at_s, FB_USED=100)
                for each in sharers
            )
        )
        for at_s in (0, 10, 20)
    )
    assert (end["power_w"], end["energy_j"] - start["energy_j"]) == (300, 3000)
    assert end["gpu_memory_used_mib"] == memory_mib


def test_energy_is_given_only_when_the_counter_is_seen_to_change(scrape):
    def energy_j(counter_mj, status=200):
        return scrape(series(TOTAL_ENERGY_CONSUMPTION=counter_mj), status)["energy_j"]

    assert [energy_j(each) for each in (1000, 1000, 2000, 2000)] == [
        NOT_REFRESHED,
        NOT_REFRESHED,
        2,
        NOT_REFRESHED,
    ]
    energy_j(3000, status=500)
    assert [energy_j(3000), energy_j(4000)] == [NOT_REFRESHED, 4]


def test_an_old_power_reading_is_not_repeated_as_if_it_were_new(scrape):
    pages = [series(POWER_USAGE=60, TOTAL_ENERGY_CONSUMPTION=mj) for mj in (1, 2, 2)]
    assert [scrape(page)["power_w"] for page in pages] == [NOT_REFRESHED, 60, NOT_REFRESHED]
    pages = [series(POWER_USAGE=watts) for watts in (60, 61, 61)]
    assert [scrape(page)["power_w"] for page in pages] == [NOT_REFRESHED, 61, NOT_REFRESHED]


def test_under_mig_a_zero_utilization_or_a_part_of_the_memory_is_missing(scrape):
    values = scrape(series(INSTANCES[0], GPU_UTIL=0, FB_USED=9) + series(INSTANCES[1], GPU_UTIL=0))
    assert values["utilization_pct"] == Missing("DCGM: not supported under MIG")
    assert "some MIG instances" in values["gpu_memory_used_mib"].reason


@pytest.mark.parametrize(
    ("fields", "column", "expected"),
    [
        ({"GPU_UTIL": 0x7FFFFFF2}, "utilization_pct", BLANK),
        ({"FB_USED": 0x7FFFFFFFFFFFFFF0}, "gpu_memory_used_mib", BLANK),
        ({"TOTAL_ENERGY_CONSUMPTION": 0x7FFFFFFFFFFFFFF2}, "energy_j", BLANK),
        ({"POWER_USAGE": "140737488355328.000000"}, "power_w", BLANK),
        ({"CLOCKS_EVENT_REASONS": "NaN"}, "clock_event_mask", BLANK),
        ({"GPU_TEMP": "N/A"}, "temperature_c", BLANK),
        ({"GPU_TEMP": 511}, "temperature_c", Missing("impossible reading: 511.0")),
        ({"GPU_UTIL": -1}, "utilization_pct", Missing("impossible reading: -1.0")),
        (
            {"POWER_USAGE": 900, "POWER_MGMT_LIMIT": 400},
            "power_w",
            Missing("impossible reading: 900.0"),
        ),
        ({}, "power_w", Missing("dcgm-exporter does not export DCGM_FI_DEV_POWER_USAGE")),
    ],
)
def test_a_bad_reading_is_missing_and_the_others_are_kept(scrape, fields, column, expected):
    values = scrape(series(SM_CLOCK=1410, **fields))
    assert (values[column], values["sm_clock_mhz"]) == (expected, 1410)


@pytest.mark.parametrize(
    ("page", "status", "reason"),
    [
        ("", 503, "dcgm-exporter: HTTP 503"),
        ("", 302, "dcgm-exporter: HTTP 302"),
        ("<html>", 200, "dcgm-exporter does not list this GPU"),
    ],
)
def test_a_failed_scrape_gives_a_row_of_reasons(scrape, page, status, reason):
    assert scrape(page, status) == dict.fromkeys(GPU_CEILINGS, Missing(reason))


def test_an_exporter_that_is_down_gives_a_row_of_reasons():
    with HTTPServer(("127.0.0.1", 0), Exporter, bind_and_activate=False) as not_listening:
        not_listening.server_bind()
        source = DcgmSource(f"http://127.0.0.1:{not_listening.server_port}", {"GPU-0": "gpu0"})
        [reading] = source.sample()
        assert source.describe() == {}
    [missing] = set(reading.values.values())
    assert "Connection refused" in missing.reason


def test_the_pods_proxy_is_not_used(monkeypatch):
    class Proxy(Exporter):
        status = 502

    class Healthy(Exporter):
        page = series(GPU_TEMP=70)

    address = ("127.0.0.1", 0)
    with (
        serving(HTTPServer(address, Proxy)) as proxy,
        serving(HTTPServer(address, Healthy)) as real,
    ):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "")
        [reading] = DcgmSource(f"http://127.0.0.1:{real.server_port}", {"GPU-0": "gpu0"}).sample()
    assert reading.values["temperature_c"] == 70
