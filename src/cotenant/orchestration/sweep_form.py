"""The sweeps' trigger forms, drawn from the same models that validate the params."""

from typing import Any

from airflow.sdk.definitions.param import ParamsDict

from cotenant.orchestration.form import as_params, fields_of
from cotenant.planning.params import SWEEP_PARAMS
from cotenant.planning.placement.options import POLICIES
from cotenant.planning.queueing.options import PACKING_RULES, QUEUE_ORDERS

_CHOICES = {"policy": POLICIES, "sched_alg": QUEUE_ORDERS, "binpack_alg": PACKING_RULES}
# The other fields stay on top, always in view.
_SECTIONS = {
    "Your own cluster": "cluster site",
    "Generated jobs": "arrival_rate cv_factor total_jobs job_runtime",
    "Sharing": "mode study fractional_pct fractions",
    "Queue": "sched_alg binpack_alg loop backfill clip_time max_queue_length",
    "Cloud and prediction": "long_job_thres preempt_cloud_ratio data_gravity predict_wait "
    "time_estimator_error",
    "Grid filters": "filter_name include exclude",
    "Batches": "batches workers",
}


def sweep_form(dag_id: str) -> ParamsDict:
    own = SWEEP_PARAMS[dag_id]
    fields = fields_of(own()) | fields_of(own.options())
    drawn = {name: field | _drawing(name, field) for name, field in fields.items()}
    return as_params(drawn, {section: names.split() for section, names in _SECTIONS.items()})


def _drawing(name: str, field: dict[str, Any]) -> dict[str, Any]:
    if name in _CHOICES:
        return {"examples": list(_CHOICES[name])}
    types, hint = [field["type"]], {}
    if field["type"] == "array" and field["items"]["type"] != "string":
        # Several types draw a plain text box; an array of numbers would draw a JSON editor.
        types += [field["items"]["type"], "string"]
        hint = {"description": f"{field['description']} One value, or several with commas."}
    # The form takes no empty value for a field that cannot be null.
    if field["default"] in ("", []):
        types.append("null")
    return {"type": types} | hint if types[1:] else {}
