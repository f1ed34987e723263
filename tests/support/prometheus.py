"""A real Prometheus on loopback, and a stand-in meter whose watts follow this machine's CPU use."""

import json
import os
import re
import signal
import struct
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pyarrow

from cotenant.stack.cache import conda_environment
from cotenant.stack.processes import Daemon, free_port

IDLE_W, W_PER_CORE = 40, 25
CONN_ID = "stand_in_prometheus"
# A site's `power.prometheus` for the stand-in meter.
QUERIES = {
    "conn_id": CONN_ID,
    "meters": {"platform": {"query": "stand_in_joules_total", "unit": "joules"}},
    "features": {"busy_seconds": {"query": "stand_in_busy_seconds_total", "kind": "counter"}},
}
LOGIN, PASSWORD = "reader", "not-a-real-password"
_PASSWORD_HASH = "$2b$04$3Tntt4kdhjz0pj39h9cOQOsiyEL87ytR1/a/ba8hIGZ.DNi2ap06K"


class StandInMeter:
    """A fake meter's metrics page, which reports `IDLE_W` plus `W_PER_CORE` per busy core."""

    def __init__(self):
        self._first = self._last = self._now()

    @staticmethod
    def _now():
        times = psutil.cpu_times()
        return time.monotonic(), sum(times[:8]) - times.idle - times.iowait

    def __call__(self):
        (then_s, then_busy_s), (now_s, busy_s) = self._last, self._now()
        self._last = now_s, busy_s
        joules = IDLE_W * (now_s - self._first[0]) + W_PER_CORE * (busy_s - self._first[1])
        return (
            f"stand_in_joules_total {joules}\n"
            f"stand_in_watts {IDLE_W + W_PER_CORE * (busy_s - then_busy_s) / (now_s - then_s)}\n"
            f"stand_in_busy_seconds_total {busy_s}\n"
        )


@contextmanager
def exporter(page):
    """Serve the text that `page()` returns over HTTP, and yield the server's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = page().encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class RealPrometheus:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        # Airflow's REST API and an AIRFLOW_CONN_ variable both accept these fields.
        self.connection = {
            "conn_type": "http",
            "host": "127.0.0.1",
            "port": port,
            "login": LOGIN,
            "password": PASSWORD,
        }

    def _post(self, path, **content):
        return httpx.post(f"{self.url}{path}", auth=(LOGIN, PASSWORD), trust_env=False, **content)

    def answers(self, query):
        try:
            answer = self._post("/api/v1/query", data={"query": query})
        except httpx.HTTPError:
            return False
        return answer.is_success and bool(answer.json()["data"]["result"])

    def has_scraped(self, times):
        return self.answers(f"count_over_time(up[1h]) >= {times}")

    def write(self, history):
        """Load past samples by remote write, since conda-forge's package has no promtool."""
        request = b"".join(_field(1, _time_series(*each)) for each in history.items())
        packed = pyarrow.compress(request, "snappy", asbytes=True)
        self._post("/api/v1/write", content=packed, timeout=60).raise_for_status()


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _time_series(selector, values):
    labels = [("__name__", selector.partition("{")[0]), *re.findall(r'(\w+)="(.+?)"', selector)]
    return b"".join(
        [
            *(_field(1, _field(1, k.encode()) + _field(2, v.encode())) for k, v in sorted(labels)),
            *(
                _field(2, struct.pack("<BdB", 9, float(value), 16) + _varint(round(time_s * 1000)))
                for time_s, value in values.items()
            ),
        ]
    )


@contextmanager
def real_prometheus(folder, interval_ms=500, history=None, page=None):
    """Yield a password-protected Prometheus that has already scraped the meter a few times.

    `history` holds past samples as {selector: {time_s: value}}, beginning with the oldest.
    """
    program = conda_environment("prometheus", ["prometheus=2.34"]) / "bin" / "prometheus"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yml").write_text("{}")
    (folder / "web.yml").write_text(json.dumps({"basic_auth_users": {LOGIN: _PASSWORD_HASH}}))
    server, daemon = RealPrometheus(free_port()), Daemon("prometheus", folder)
    with exporter(page or StandInMeter()) as target:
        daemon.start(
            [
                program,
                f"--config.file={folder / 'config.yml'}",
                f"--web.config.file={folder / 'web.yml'}",
                f"--storage.tsdb.path={folder / 'data'}",
                f"--web.listen-address=127.0.0.1:{server.port}",
                f"--web.external-url={server.url}",
                "--web.enable-remote-write-receiver",
            ],
            env={},
        )
        try:
            daemon.wait_until(lambda: server.answers("vector(1)"), 90)
            # Write the history first: after a scrape, Prometheus refuses old samples.
            if history:
                server.write(history)
            job = {"job_name": "stand-in", "static_configs": [{"targets": [target]}]}
            config = {"global": {"scrape_interval": f"{interval_ms}ms"}, "scrape_configs": [job]}
            (folder / "config.yml").write_text(json.dumps(config))
            os.kill(daemon.pid(), signal.SIGHUP)
            daemon.wait_until(lambda: server.has_scraped(4), 90)
            yield server
        finally:
            daemon.stop()
