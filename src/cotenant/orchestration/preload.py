"""Imported by a process that forks workers, so that no task warms up while the device waits."""

from contextlib import suppress

from cotenant.common.errors import InputError
from cotenant.common.validation import Model
from cotenant.config.catalogue import Catalogue
from cotenant.orchestration import builders  # noqa: F401
from cotenant.orchestration.form import study_form
from cotenant.orchestration.task_code import *  # noqa: F403


def _build(model: type[Model]) -> None:
    model.model_rebuild()
    for derived in model.__subclasses__():
        _build(derived)


_build(Model)
# Airflow parses a DAG again before each task. This fills the caches of templates and fields, and
# a bad setting is left for that parse to report.
with suppress(InputError):
    study_form(Catalogue())
