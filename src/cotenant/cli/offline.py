"""Commands that need no stack."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated
from uuid import UUID

import typer

from cotenant.cli.options import ConfOption, FormatOption, SetOption, read_params, warn
from cotenant.report.formats import Format, print_json, print_rows, print_table, print_yaml


def modes(form: FormatOption = Format.TABLE) -> None:
    """List the ways of sharing a device."""
    from cotenant.spec.catalogue import Catalogue
    from cotenant.spec.templates import Mode

    catalogue = Catalogue()
    columns = ["name", "device_kind", "gpu_cousin", "compute_share", "memory_share", "description"]
    found = [catalogue.get(Mode, name) for name in catalogue.names(Mode)]
    rows = [[*(getattr(mode, name) for name in columns), [*mode.options] or None] for mode in found]
    print_rows([*columns, "options"], rows, form)


def render(
    mode: Annotated[str, typer.Argument(metavar="MODE", help="As `modes` lists them.")],
    conf: ConfOption = None,
    assignments: SetOption = None,
) -> None:
    """Print a mode's tenant pods as YAML, for an example site unless you set one."""
    from cotenant.cluster.manifests import tenant_objects
    from cotenant.cluster.naming import Attempt
    from cotenant.spec.catalogue import Catalogue
    from cotenant.spec.plan import plan_run
    from cotenant.spec.site import EXAMPLE_SITES
    from cotenant.spec.templates import Mode
    from cotenant.spec.validation import canonical

    given = read_params(conf, assignments)
    if "site" in map(canonical, given):
        from cotenant.stack.connections import catalogue_with_connections

        catalogue = catalogue_with_connections()
    else:
        catalogue = Catalogue()
        given["site"] = EXAMPLE_SITES[catalogue.get(Mode, mode).device_kind]
    plan, attempt = plan_run(catalogue, mode, given), Attempt(UUID(int=0), 1)
    print_yaml([each for tenant in plan.tenants for each in tenant_objects(plan, attempt, tenant)])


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
    slo_percentile: Annotated[
        float, typer.Option(help="The percent of each tenant's requests that must be within both.")
    ] = 99,
    form: FormatOption = Format.TABLE,
) -> None:
    """Compute a device's throughput and latency from a load tool's results."""
    from cotenant.analysis.figures import Figures
    from cotenant.analysis.result_reading import read_tenants
    from cotenant.analysis.result_values import result_values
    from cotenant.analysis.service_level import Service
    from cotenant.spec.goal import Goal

    limits = {"slo_ttft_ms": slo_ttft_ms, "slo_itl_ms": slo_itl_ms}
    goal = Goal.parse(limits | {"slo_percentile": slo_percentile}, "bad option")
    if not goal.has_slo and slo_percentile != Goal().slo_percentile:
        warn("--slo-percentile has no effect without --slo-ttft-ms or --slo-itl-ms")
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
    shown = [*(field.name for field in fields(Figures)), *window, "overlap_pct"]
    shown += [*Service._fields, "slo_met"] if goal.has_slo else []
    device = {key: (point | window).get(key) for key in shown}
    tenants = [
        {"tenant": name} | {key: (own | window).get(key) for key in shown}
        for name, own in by_tenant.items()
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
            header, [[key, value, *(own[key] for own in tenants)] for key, value in device.items()]
        )
