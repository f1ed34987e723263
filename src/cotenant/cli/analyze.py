"""The command `analyze`, which computes metrics from a load tool's result files."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from cotenant.benchmark.metrics.request_metrics import RequestMetrics, SloMetrics
from cotenant.cli.options import FormatOption, warn
from cotenant.config.params import Goal
from cotenant.exchange.tools.point_values import result_values
from cotenant.exchange.tools.reading import read_tenants
from cotenant.reporting.formats import Format, print_json, print_rows, print_table


def analyze(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="One AIPerf export per tenant, or one file of vllm bench serve or GuideLLM.",
        ),
    ],
    phase: Annotated[
        str | None,
        typer.Option(help="Where there are several: a phase by name, or a result by number."),
    ] = None,
    slo_ttft_ms: Annotated[float, typer.Option(help="Limit on the time to first token.")] = 0,
    slo_itl_ms: Annotated[float, typer.Option(help="Limit on the inter-token latency.")] = 0,
    slo_latency_ms: Annotated[float, typer.Option(help="Limit on a whole request's latency.")] = 0,
    slo_percentile: Annotated[
        float, typer.Option(help="The percent of each tenant's requests that must be within them.")
    ] = 99,
    form: FormatOption = Format.TABLE,
) -> None:
    """Compute a device's throughput and latency from a load tool's results."""
    limits = {
        "slo_ttft_ms": slo_ttft_ms,
        "slo_itl_ms": slo_itl_ms,
        "slo_latency_ms": slo_latency_ms,
    }
    goal = Goal.parse(limits | {"slo_percentile": slo_percentile}, "bad option")
    if not goal.has_slo and slo_percentile != Goal().slo_percentile:
        warn("--slo-percentile has no effect without a limit, such as --slo-ttft-ms")
    results = read_tenants(folders, phase)
    values = result_values(results, goal)
    point, by_tenant = values.point, values.tenants
    for note in values.notes:
        warn(note)
    if goal.has_slo and not results[0].load:
        warn("it has no records of single requests; `import` and `report` judge its percentiles")
    for flag, reason in point["flags"].items():
        warn(f"{flag}: {reason}")

    start_ns, end_ns = point.get("window_start_ns", 0), point.get("window_end_ns")
    window = {"window_s": (end_ns - start_ns) / 1e9 if end_ns else None}
    shown = [*(field.name for field in fields(RequestMetrics)), *window, "overlap_pct"]
    shown += [*SloMetrics._fields, "slo_met"] if goal.has_slo else []
    device = {key: (point | window).get(key) for key in shown}
    tenants = [
        {"tenant": name} | {key: (tenant_values | window).get(key) for key in shown}
        for name, tenant_values in by_tenant.items()
    ]
    if form is Format.JSON:
        print_json(
            device
            | {
                "origin": "imported",
                "edge_error_pct": point.get("edge_error_pct"),
                "flags": point["flags"],
                "tenants": tenants,
            }
        )
    elif form is Format.CSV:
        rows = [{"tenant": None} | device, *tenants]
        print_rows(list(rows[0]), [list(row.values()) for row in rows], form)
    else:
        header = ["imported figures", "device", *by_tenant]
        print_table(
            header,
            [
                [key, value, *(tenant_values[key] for tenant_values in tenants)]
                for key, value in device.items()
            ],
        )
