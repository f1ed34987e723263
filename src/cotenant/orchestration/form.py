"""The trigger form, drawn from the same models that validate the params."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from airflow.sdk import DAG, Param
from airflow.sdk.definitions.param import ParamsDict

from cotenant.errors import InputError
from cotenant.orchestration.selection import chosen_modes
from cotenant.orchestration.task_context import FORM_DEFAULTS
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.faults import FAULTS, VICTIM_KINDS
from cotenant.spec.goal import Goal
from cotenant.spec.outline import default_study_params
from cotenant.spec.params import GPU_ONLY_PARAMS, RunParams
from cotenant.spec.probe_templates import Probe, Shape
from cotenant.spec.settings import FORM_MARKER, default_options, default_params
from cotenant.spec.site import Site
from cotenant.spec.templates import DeviceKind, Engine, Mode, Suite, Template, Workload
from cotenant.spec.validation import Model

_NAMED: dict[str, type[Template]] = {
    "site": Site,
    "model": Workload,
    "engine": Engine,
    "suite": Suite,
}
# The other fields stay on top, always in view.
_SECTIONS: dict[str, Iterable[str]] = {
    "SLO, price and isolation": Goal.model_fields,
    "Load": ["concurrency", "duration_s", "trials", "input_tokens", "output_tokens", "seed"],
    "Faults": ["faults", "victims", "fault_trials"],
    "Probes beside the tenants": ["probes", "probe_options"],
    "GPU": sorted(GPU_ONLY_PARAMS),
    "Request rates and traces": ["arrival", "rates", "burstiness", "trace", "search"],
    "Unequal tenants": ["load_split", "models"],
    "Arms and grids": ["arms", "grid", "include", "exclude", "load_per", "max_tenants"],
    "Verdicts and retries": ["baseline", "margin_pct", "retries"],
}


def with_form(dag: DAG, form: ParamsDict) -> DAG:
    """After its tasks are made, or Airflow would copy and store the whole form with each."""
    dag.params = form
    # Before a task runs, Airflow writes the run's conf into these very params.
    # Not by `dump`, which would check each field's schema against JSON Schema's own.
    dag.user_defined_macros = {FORM_DEFAULTS: {name: form.get_param(name).value for name in form}}
    return dag


def bench_form(catalogue: Catalogue, mode: Mode) -> ParamsDict:
    params = default_params(catalogue, mode)
    fields = _run_fields(catalogue, params, mode.device_kind)
    try:
        defaults = default_options(catalogue, mode, catalogue.site_if_known(params.site))
    except InputError:
        # A run on that site reports the mistake. It must not take the DAG away.
        defaults = default_options(catalogue, mode, None)
    if mode.single_tenant:
        fields["tenants"] |= {"maximum": 1, "description": f"{mode.name} runs one model server."}
    if mode.device_kind == "cpu":
        fields = {name: field for name, field in fields.items() if name not in GPU_ONLY_PARAMS}
    options = {
        name: {
            "title": name.replace("_", " ").capitalize(),
            "description": f"{option.description} Left as it is, it follows the chosen site.",
            "default": defaults[name],
            **(
                {"type": "string", "enum": option.choices}
                if option.choices
                else {"type": "boolean"}
            ),
        }
        for name, option in mode.options.items()
    }
    # An option of the name of a newer param stands for it, and stays on top.
    layout = {key: [n for n in names if n not in options] for key, names in _SECTIONS.items()}
    return as_params(options | fields | options, layout)


def study_form(catalogue: Catalogue) -> ParamsDict:
    fields = fields_of(default_study_params(catalogue))
    modes = chosen_modes(catalogue)
    fields["modes"] |= {
        "examples": [mode.name for mode in modes],
        "description_md": _with_choices(fields["modes"].pop("description"), modes),
    }
    fields["baseline"] |= {"type": ["array", "string", "null"], "items": {"type": "string"}}
    for name in ("include", "exclude"):
        fields[name]["items"] = {"type": "object"}
    return as_params(fields | _run_fields(catalogue, default_params(catalogue), None), _SECTIONS)


def _run_fields(
    catalogue: Catalogue, defaults: RunParams, device_kind: DeviceKind | None
) -> dict[str, dict[str, Any]]:
    fields = fields_of(defaults)
    # Several types draw a plain text box; an array alone would draw a JSON editor.
    fields["share"]["type"] = ["string", "number", "array"]
    fields["concurrency"]["type"] = ["array", "integer", "string"]
    for name, valid in (("faults", FAULTS), ("victims", VICTIM_KINDS)):
        # With examples, an array is drawn as a multi-select.
        fields[name] |= {"items": {"type": "string"}, "examples": list(valid)}
    # The form takes no empty value for a field that cannot be null, and sends null for one.
    fields["faults"]["type"] = ["array", "null"]
    fields["rates"]["type"] = ["array", "number", "string", "null"]
    fields["load_split"]["type"] = ["string", "array"]
    fields["trace"] |= {"type": ["string", "null"], "examples": catalogue.trace_names()}
    # No multi-select, which could not name one model twice.
    fields["models"]["type"] = ["array", "string", "null"]
    for name, kind in _NAMED.items():
        choices = [each for each in catalogue.readable(kind) if _suits(each, device_kind)]
        fields[name] = _suggesting(fields[name], choices)
    return fields | probe_fields(catalogue, fields, ["beside"])


def site_field(catalogue: Catalogue, field: dict[str, Any]) -> dict[str, Any]:
    return _suggesting(field, [each for each in catalogue.readable(Site) if _suits(each, None)])


def probe_fields(
    catalogue: Catalogue, fields: Mapping[str, dict[str, Any]], shapes: Sequence[Shape]
) -> dict[str, dict[str, Any]]:
    choices = [each for each in catalogue.readable(Probe) if set(shapes) & set(each.shapes)]
    listed = {"type": ["array", "null"], "items": {"type": "string"}}
    options = {key: fields["probe_options"][key] for key in ("title", "description", "default")}
    return {
        "probes": _suggesting(fields["probes"] | listed, choices),
        "probe_options": options | {"type": ["object", "null"]},
    }


def _suggesting(field: dict[str, Any], choices: Sequence[Template]) -> dict[str, Any]:
    # Suggestions, not an enum: a template may be newer than the last parse, and the first
    # task can name the nearest valid choice, where Airflow would only refuse.
    field = field | {"examples": [choice.name for choice in choices]}
    field["description_md"] = _with_choices(field.pop("description"), choices)
    return field


def _suits(choice: Template, device_kind: DeviceKind | None) -> bool:
    if isinstance(choice, Site):
        return not choice.is_example and device_kind in (None, choice.device.kind)
    return not isinstance(choice, Engine) or device_kind in (None, *choice.device_kinds)


def fields_of(defaults: Model) -> dict[str, dict[str, Any]]:
    schemas = _schemas(type(defaults))
    return {
        name: schemas[name] | {"default": value} for name, value in defaults.model_dump().items()
    }


@cache
def _schemas(model: type[Model]) -> dict[str, dict[str, Any]]:
    return dict(model.model_json_schema()["properties"])


def _with_choices(description: str, choices: Sequence[Template]) -> str:
    return "\n".join(
        [description, "", *(f"- **{each.name}**: {each.description}" for each in choices)]
    )


def as_params(
    fields: Mapping[str, dict[str, Any]], layout: Mapping[str, Iterable[str]]
) -> ParamsDict:
    sections = {name: section for section, names in layout.items() for name in names}
    params = {name: Param(**field) for name, field in fields.items() if name not in sections}
    for name, section in sections.items():
        if name in fields:
            params[name] = Param(**fields[name], section=section)
    marker = Param(
        True,
        type="boolean",
        const=True,
        description="Sent by the form: fields left at their defaults follow the suite and model.",
    )
    return ParamsDict(params | {FORM_MARKER: marker})
