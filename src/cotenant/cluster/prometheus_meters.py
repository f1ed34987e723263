"""A site's queries as the meters and features of a recording, by the node's clock."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cotenant.cluster.clock import measure_offset
from cotenant.cluster.prometheus import Prometheus
from cotenant.errors import InputError
from cotenant.power.recording import Feature, Meter
from cotenant.power.scrapes import Scrapes, dated, refreshed, stitched, summed
from cotenant.spec.power_meters import FeatureQuery, MeterQuery, PrometheusMeters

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
