"""The trigger form of `power_model`, drawn from the same models that validate the params."""

from airflow.sdk.definitions.param import ParamsDict

from cotenant.config.catalogue import Catalogue, usual_sites
from cotenant.config.site import Site
from cotenant.config.templates import Engine, Workload
from cotenant.orchestration.form import as_params, fields_of
from cotenant.power.params import (
    ALL_LOADS,
    LIST_CHOICES,
    Gate,
    PowerParams,
    RecordingParams,
    TrainingParams,
)

# The other fields stay on top, always in view.
_SECTIONS = {
    "Recording": list(RecordingParams.model_fields),
    "Training": [name for name in TrainingParams.model_fields if name not in Gate.model_fields],
    "Gate": list(Gate.model_fields),
}


def power_form(catalogue: Catalogue) -> ParamsDict:
    fields = fields_of(PowerParams(site=usual_sites(catalogue, None)[0]))
    # Suggestions, which draw a list as a multi-select.
    choices = {
        "site": [site.name for site in catalogue.readable(Site) if not site.is_example],
        "model": [each.name for each in catalogue.readable(Workload)],
        "engine": [each.name for each in catalogue.readable(Engine) if not each.operator],
        "loads": ALL_LOADS,
        **LIST_CHOICES,
    }
    for name, field in fields.items():
        if name in choices:
            field["examples"] = list(choices[name])
        types = [each["type"] for each in field.pop("anyOf", [field])]
        if types == ["array"] and name in choices:
            field["items"] = {"type": "string"}
        elif types == ["array"]:
            # Several types draw a plain text box; an array of numbers would draw a JSON editor.
            types += ["integer", "string"]
        # The form takes no empty value for a field that cannot be null.
        if field["default"] in ("", []) or name.endswith("_trainers"):
            types.append("null")
        field["type"] = types if types[1:] else types[0]
    return as_params(fields, _SECTIONS)
