"""Renders HTML pages from templates."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

import jinja2

from cotenant.common.text import UNKNOWN, duration, listed, number
from cotenant.planning.report.charts import as_typed
from cotenant.reporting import wording
from cotenant.reporting.formats import grouped
from cotenant.study.verdict.facts import FIGURES
from cotenant.study.verdict.wording import causes

Row = Mapping[str, Any]
REFRESH_S = 30
# No script, and nothing from anywhere.
CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'"


def list_page(
    subjects: Sequence[Row], simulations: Sequence[Row], base: str, jobs: Sequence[Row] = ()
) -> str:
    is_live = any(each["status"] == "running" for each in (*subjects, *simulations, *jobs))
    listed = {"subjects": subjects, "simulations": simulations, "jobs": jobs}
    return render("list.html", **listed, base=base, refresh=is_live)


def message_page(title: str, text: str, base: str, refresh: bool = False) -> str:
    return render("message.html", title=title, text=text, base=base, refresh=refresh)


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values, now=datetime.now(UTC))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: UNKNOWN if value is None else value,
    )
    filters: dict[str, Callable[..., object]] = {
        "number": number,
        "amount": wording.amount,
        "as_typed": as_typed,
        "listed": listed,
        "simulation_title": wording.simulation_title,
        "percent": wording.percent,
        "duration": duration,
        "causes": causes,
        "words": wording.words,
        "goal_in_words": wording.goal_in_words,
        "grouped": grouped,
        "load": lambda value: None if value is None else f"{value:g}",
        "label": lambda figure: FIGURES[figure].label if figure in FIGURES else figure,
        "time": lambda time: time and f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
    }
    environment.filters.update(filters)
    environment.globals.update(refresh_s=REFRESH_S, content_policy=CONTENT_POLICY)
    return environment
