"""Prometheus's HTTP API, which Thanos, Mimir and VictoriaMetrics also serve.

A site's queries as the meters and features of a recording, by the node's clock.

Makes one series of what Prometheus gives for a query. Nothing is carried over a gap.
"""

import math
import ssl
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any, NamedTuple

import httpx
import numpy as np
from numpy.typing import NDArray

from cotenant.common.errors import CotenantError, InputError
from cotenant.common.retry import with_retry
from cotenant.config.site import FeatureQuery, MeterQuery, PrometheusMeters
from cotenant.kube.agents import measure_offset
from cotenant.power.train.recording import Feature, Meter

Floats = NDArray[np.float64]
# In usual intervals: more than this, and a scrape is missing.
_GAP = 1.5


class Scrapes(NamedTuple):
    labels: dict[str, str]
    times_s: Floats
    values: Floats

    def where(self, kept: NDArray[np.bool_]) -> "Scrapes":
        return Scrapes(self.labels, self.times_s[kept], self.values[kept])

    @property
    def interval_s(self) -> float | None:
        return float(np.median(np.diff(self.times_s))) if len(self.times_s) > 1 else None


NOTHING = Scrapes({}, np.empty(0), np.empty(0))


def stitched(series: Sequence[Scrapes], times_only: bool = False) -> Scrapes:
    """dcgm-exporter starts a series whenever a GPU's pod changes, and repeats it for each pod."""
    for one, other in combinations(series, 2):
        start_s, end_s = (
            max(one.times_s[0], other.times_s[0]),
            min(one.times_s[-1], other.times_s[-1]),
        )
        one, other = (s.where((start_s <= s.times_s) & (s.times_s <= end_s)) for s in (one, other))
        if not len(one.times_s) or not len(other.times_s):
            continue
        _, here, there = np.intersect1d(one.times_s, other.times_s, return_indices=True)
        if not len(here) or not (
            times_only or np.array_equal(one.values[here], other.values[there])
        ):
            advice = (
                "name one of them in dated_by"
                if times_only
                else "narrow it to one, or set combine: sum if they are parts of a whole"
            )
            raise InputError(
                f"it gives {len(series)} series that differ in {_differing(series)}; {advice}"
            )
    if not series:
        return NOTHING
    times_s, firsts = np.unique(np.concatenate([s.times_s for s in series]), return_index=True)
    return Scrapes({}, times_s, np.concatenate([s.values for s in series])[firsts])


def summed(series: Sequence[Scrapes], is_counter: bool) -> Scrapes:
    """At the first one's times, and only where every part is known."""
    if not series:
        return NOTHING
    times_s = series[0].times_s
    parts = np.array([_at(each, times_s, is_counter) for each in series])
    known = np.isfinite(parts).all(axis=0)
    if not known.any():
        raise InputError(
            f"its {len(series)} series, which differ in {_differing(series)}, "
            "were never all there at once, so their sum is not known"
        )
    times_s, parts = times_s[known], parts[:, known]
    total = parts.sum(axis=0)
    if is_counter:
        # The others' rise could hide one part's reset, so the sum starts again with it.
        for reset in np.flatnonzero((np.diff(parts) < 0).any(axis=0)) + 1:
            total[reset:] -= total[reset]
    return Scrapes({}, times_s, total)


def dated(evaluated: Scrapes, scraped_s: Floats, step_s: float) -> Scrapes:
    """An expression's first value after each scrape. Later ones are the look-back's repeats."""
    index = np.searchsorted(evaluated.times_s, scraped_s)
    after_s = np.append(evaluated.times_s, np.inf)[index]
    fresh = (after_s - scraped_s <= step_s) & (after_s < np.append(scraped_s[1:], np.inf))
    return Scrapes(evaluated.labels, scraped_s[fresh], evaluated.values[index[fresh]])


def refreshed(energy: Scrapes) -> Scrapes:
    """Energy always rises, so a repeat only says that the exporter had not read its meter again."""
    return energy.where(np.diff(energy.values, prepend=np.nan) != 0)


def _at(series: Scrapes, times_s: Floats, is_counter: bool) -> Floats:
    own_s, last = series.times_s, len(series.times_s) - 1
    before = np.clip(np.searchsorted(own_s, times_s, side="right") - 1, 0, last)
    after = np.clip(np.searchsorted(own_s, times_s), 0, last)
    known = (own_s[before] <= times_s) & (times_s <= own_s[after])
    known &= own_s[after] - own_s[before] <= _GAP * (series.interval_s or 0)
    if is_counter:
        known &= series.values[after] >= series.values[before]
    return np.where(known, np.interp(times_s, own_s, series.values), np.nan)


def _differing(series: Sequence[Scrapes]) -> str:
    names = sorted({name for each in series for name in each.labels})
    return ", ".join(n for n in names if len({each.labels.get(n) for each in series}) > 1)


# Prometheus refuses a range of more than 11,000 steps.
_MOST_STEPS = 10_000
_MOST_RAW_S = 3600
MOST_SERIES = 64
_TIMEOUT_S = 60


class PrometheusAwayError(CotenantError):
    """It may answer later."""


class Prometheus:
    def __init__(
        self,
        url: str,
        login: str | None = None,
        password: str | None = None,
        headers: Mapping[str, str] | None = None,
        verify: bool | str = True,
        retry_timeout_s: float = 0,
    ) -> None:
        """A password with no login is a bearer token. `verify` may name a file of certificates."""
        try:
            address = httpx.URL(url)
            trusted = (
                ssl.create_default_context(cafile=verify) if isinstance(verify, str) else verify
            )
        except httpx.InvalidURL:
            raise InputError("Prometheus's address is not a URL") from None
        except OSError as error:
            raise InputError(f"the certificates in {verify} cannot be read: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError("Prometheus's address needs a host, and http or https")
        login, password = login or address.username, (password or address.password).strip()
        self.url = str(address.copy_with(userinfo=b"", query=None)).rstrip("/")
        bearer = {"Authorization": f"Bearer {password}"} if password and not login else {}
        sent = {**bearer, **(headers or {})}
        # httpx's own complaint would quote the secret.
        if not all(text.isascii() and text.isprintable() for pair in sent.items() for text in pair):
            raise InputError("Prometheus's token or a header holds a character that HTTP forbids")
        self._client = httpx.Client(
            auth=(login, password) if login else None,
            headers={name: value.strip() for name, value in sent.items()},
            verify=trusted,
            timeout=_TIMEOUT_S,
            trust_env=False,
        )
        self._ask = with_retry(self._ask_once, PrometheusAwayError, retry_timeout_s)

    def close(self) -> None:
        self._client.close()

    def now_s(self) -> float:
        return float(self._ask("query", {"query": "time()"})[1])

    def scraped(self, selector: str, start_s: float, end_s: float) -> list[Scrapes]:
        """The stored samples at their own times, so with no look-back."""
        results = []
        for from_s in np.arange(start_s, end_s, _MOST_RAW_S):
            to_s = min(from_s + _MOST_RAW_S, end_s)
            query = f"{selector}[{math.ceil((to_s - from_s) * 1000) + 1}ms]"
            results += self._ask("query", {"query": query, "time": f"{to_s:.3f}"})
        return _series(results)

    def evaluated(self, query: str, start_s: float, end_s: float, step_s: float) -> list[Scrapes]:
        results = []
        for from_s in np.arange(start_s, end_s, _MOST_STEPS * step_s):
            times = {
                "start": from_s,
                "end": min(from_s + _MOST_STEPS * step_s, end_s),
                "step": step_s,
            }
            asked = {name: f"{seconds:.3f}" for name, seconds in times.items()}
            results += self._ask("query_range", {"query": query, **asked})
        return _series(results)

    def _ask_once(self, endpoint: str, form: dict[str, str]) -> Any:
        where = f"Prometheus at {self.url}"
        try:
            response = self._client.post(f"{self.url}/api/v1/{endpoint}", data=form)
        except httpx.HTTPError as error:
            raise PrometheusAwayError(f"{where} does not answer: {error}") from None
        status = response.status_code
        if status in (401, 403):
            raise InputError(f"{where} refuses the connection's credentials (HTTP {status})")
        if status >= 500 or status == 429:
            raise PrometheusAwayError(f"{where} is not able to answer (HTTP {status})")
        try:
            answer = response.json()
            if answer["status"] != "success":
                raise InputError(f"Prometheus refuses it: {str(answer['error'])[:300]}")
            return answer["data"]["result"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.url} is not Prometheus's API (HTTP {status})") from None


def _series(results: Iterable[Mapping[str, Any]]) -> list[Scrapes]:
    """Joins the pieces of each series, without NaN and infinities."""
    pieces: dict[tuple[tuple[str, str], ...], dict[float, float]] = defaultdict(dict)
    for result in results:
        for time_s, text in result.get("values", []):
            if math.isfinite(value := float(text)):
                pieces[tuple(sorted(result["metric"].items()))][time_s] = value
    if len(pieces) > MOST_SERIES:
        raise InputError(f"it gives {len(pieces)} series, and the limit is {MOST_SERIES}")
    ordered = {labels: np.array(sorted(pieces[labels].items())) for labels in sorted(pieces)}
    return [Scrapes(dict(labels), each[:, 0], each[:, 1]) for labels, each in ordered.items()]


_CHECKED_S = 600
_READINGS_PER_STEP = 3
# More than any server draws, so the unit is wrong.
_MOST_W = 30_000
_LEAST_W = 0.5
# The label with which Kepler, before 0.10, marks what its own model has guessed.
_KEPLERS_ESTIMATE = ("source", "trained_power_model")
_LATE_S = 5
_TELLING_CHANGES = 8

SiteQuery = MeterQuery | FeatureQuery


class PrometheusReading(NamedTuple):
    meters: list[Meter]
    features: list[Feature]
    # Prometheus's clock less the node's. The series' times are already corrected by it.
    clock_offset_s: float
    # What is absent or cut short, in words.
    notes: list[str]


class PrometheusReader:
    def __init__(
        self, server: Prometheus, queries: PrometheusMeters, node: str, gpu_uuid: str | None
    ) -> None:
        self._server, self._node, self._gpu_uuid = server, node, gpu_uuid
        self._queries: dict[str, SiteQuery] = {**queries.meters, **queries.features}

    def check(self, shortest_step_s: float) -> list[str]:
        """Refuses a query that could not follow steps so short. Says what each one reads."""
        now_s, found = self._server.now_s(), []
        for name, query in self._queries.items():
            with _naming(name):
                if isinstance(query, MeterQuery) and query.combine == "sum" and not query.parts:
                    raise InputError(
                        "give `parts`, the number of series in its sum; without it, a series "
                        "that is absent would lower the watts unnoticed"
                    )
                series = self._series(query, now_s - _CHECKED_S, now_s)
                interval_s = _checked_interval_s(series, query, now_s, shortest_step_s)
                power = (
                    f"{_checked_w(series, query):.1f} W, " if isinstance(query, MeterQuery) else ""
                )
            found.append(f"{name}: {power}read every {interval_s:.3g} s")
        return found

    def read(
        self, start_s: float, end_s: float, node_clock_ns: Callable[[], int]
    ) -> PrometheusReading:
        """Waits for the first scrape after `end_s`. One query's failure does not lose the rest."""
        offset = measure_offset(lambda: round(self._server.now_s() * 1e9), node_clock_ns)
        reading = PrometheusReading([], [], offset.offset_ms / 1000, [])
        start_s, end_s = start_s + reading.clock_offset_s, end_s + reading.clock_offset_s
        for name, query in self._queries.items():
            try:
                with _naming(name):
                    series = self._whole(query, start_s, end_s)
            except InputError as error:
                reading.notes.append(str(error))
                continue
            if (short_s := end_s - series.times_s[-1]) > 0:
                reading.notes.append(f"the query {name}: it ends {short_s:.0f} s before the run")
            parts = (name, query.is_counter, series.times_s - reading.clock_offset_s, series.values)
            if isinstance(query, MeterQuery):
                reading.meters.append(Meter(*parts, source="prometheus"))
            else:
                reading.features.append(Feature(*parts, third_party=True))
        return reading

    def _whole(self, query: SiteQuery, start_s: float, end_s: float) -> Scrapes:
        """With a reading to spare at each end, between which a counter's rate is known."""
        margin_s = 0.0
        while True:
            now_s = self._server.now_s()
            tail = self._series(query, max(start_s, end_s - _CHECKED_S), min(now_s, end_s + 120))
            margin_s = 2 * (tail.interval_s or margin_s / 2)
            if (tail.times_s >= end_s).any() or now_s > end_s + margin_s + _LATE_S:
                break
            time.sleep(0.5)
        series = self._series(query, start_s - margin_s, min(now_s, end_s + margin_s + _LATE_S))
        if ((start_s <= series.times_s) & (series.times_s <= end_s)).sum() < 2:
            raise InputError("it has no readings from the time of the run")
        return series

    def _series(self, query: SiteQuery, start_s: float, end_s: float) -> Scrapes:
        found = self._server.scraped(self._filled(query.scraped), start_s, end_s)
        is_meter = isinstance(query, MeterQuery)
        if is_meter and any(_KEPLERS_ESTIMATE in each.labels.items() for each in found):
            raise InputError(
                "Kepler has no meter on this node, and exports its own model's estimate"
            )
        if not query.is_selector:
            found = self._evaluated(query, stitched(found, times_only=True))
        if found and query.parts not in (None, len(found)):
            raise InputError(f"it gives {len(found)} series, and its parts are {query.parts}")
        if is_meter:
            # Exporters write 0 or -1 for a reading that they do not have.
            found = [each.where(each.values > 0) for each in found]
        found = [each for each in found if len(each.times_s)]
        series = summed(found, query.is_counter) if query.combine == "sum" else stitched(found)
        if not isinstance(query, MeterQuery):
            return series
        series = series._replace(values=series.values * query.scale)
        return refreshed(series) if query.is_counter else series

    def _evaluated(self, query: SiteQuery, scrapes: Scrapes) -> list[Scrapes]:
        if scrapes.interval_s is None:
            return []
        step_s = max(0.05, round(scrapes.interval_s / 2, 2))
        start_s, end_s = scrapes.times_s[0], scrapes.times_s[-1] + step_s
        found = self._server.evaluated(self._filled(query.query), start_s, end_s, step_s)
        return [dated(each, scrapes.times_s, step_s) for each in found]

    def _filled(self, query: str) -> str:
        if "$gpu_uuid" in query and not self._gpu_uuid:
            raise InputError("it names $gpu_uuid, and the device is no GPU")
        return query.replace("$node", self._node).replace("$gpu_uuid", self._gpu_uuid or "")


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"the query {name}: {error}") from None


def _checked_interval_s(
    series: Scrapes, query: SiteQuery, now_s: float, shortest_step_s: float
) -> float:
    if (interval_s := series.interval_s) is None:
        raise InputError(
            f"it has no two readings from the last {_CHECKED_S // 60} minutes. Check its name and "
            "labels, and that the meter reads above 0 and, if it counts energy, rises"
        )
    if (age_s := now_s - series.times_s[-1]) > 3 * interval_s + _LATE_S:
        raise InputError(f"its last reading is {age_s:.0f} s old; is its exporter down?")
    changed_s = refreshed(series).times_s[1:]
    # An exporter that reads its meter less often than it is scraped never changes any sooner.
    if isinstance(query, MeterQuery) and len(changed_s) >= _TELLING_CHANGES:
        interval_s = max(interval_s, float(np.diff(changed_s).min()))
    # With some room for jitter.
    if interval_s * _READINGS_PER_STEP > 1.05 * shortest_step_s:
        raise InputError(
            f"it has a new reading every {interval_s:.3g} s, too seldom for steps of "
            f"{shortest_step_s:g} s. Read and scrape the meter more often, or make the steps "
            f"{interval_s * _READINGS_PER_STEP:.0f} s or longer"
        )
    return interval_s


def _checked_w(series: Scrapes, query: MeterQuery) -> float:
    watts = np.diff(series.values) / np.diff(series.times_s) if query.is_counter else series.values
    if (watts < 0).sum() > max(1, len(watts) // 10):
        raise InputError(f"it keeps falling, so it is no counter of {query.unit}")
    usual_w = float(np.median(watts))
    if not _LEAST_W <= usual_w <= _MOST_W:
        raise InputError(f"in {query.unit} it comes to {usual_w:.3g} W; is that its unit?")
    return usual_w
