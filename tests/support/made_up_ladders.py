"""Open loops whose latency is known at every load, for sizing."""

from cotenant.planning.sizing.configurations import MeasurementSource
from cotenant.planning.sizing.demand import Demand
from cotenant.planning.sizing.fleet import Prices, size_fleet, size_parts
from tests.support.made_up_studies import judged, point, run

OPEN_LOOP = {"site": "example-gpu", "model": "smollm2-135m", "engine": "vllm", "share": "equal"}
OPEN_LOOP |= {"arrival": "poisson", "concurrency": [12]}


def deployment(arm, tenants, waits_ms, number=1, settings=(), product="A100", **row):
    """Return a run with the TTFTs in `waits_ms`, by each tenant's rate.

    The device draws 50 W when idle, and 100 W more for each request per second of a tenant.
    """
    plain = {"concurrency": None, "arrival": "poisson", "window_s": 600}
    points = [
        point(
            8 * rate * tenants,
            rate * tenants,
            [(wait_ms,) * 100] * tenants,
            **plain | {"power_mean_w": 50 + 100 * rate} | row,
        )
        for rate, wait_ms in waits_ms.items()
    ]
    own = OPEN_LOOP | dict(settings)
    return run(arm, *points, number=number, tenants=tenants, settings=own, gpu_product=product)


def sized(*studies, demands=({},), prices=(), **demand):
    """Return each fleet's row by its name. A study is a list of runs; the newest comes first."""
    asked = [Demand.parse({"slo_ttft_ms": 1000} | demand | each, "demand") for each in demands]
    outcomes = size_fleet(
        asked, [MeasurementSource(judged(*runs)) for runs in studies], Prices(prices)
    )
    return {
        each.settings["arm"]: {**each.settings, **each.figures, "groups": each.curve}
        for each in outcomes
    }


def reason(runs, **demand):
    """Return the coded reason for the verdict on the last configuration of a study."""
    asked = Demand.parse({"slo_ttft_ms": 1000} | demand, "demand")
    [part] = size_parts([asked], [MeasurementSource(judged(*runs))])[-1]
    return part.reason
