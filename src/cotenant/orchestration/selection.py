"""Which modes get a DAG: Airflow's setting `[cotenant] modes`."""

from collections.abc import Mapping

from airflow.sdk import conf

from cotenant.common.errors import InputError
from cotenant.common.validation import canonical
from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Mode
from cotenant.orchestration.modes_in_use import modes_in_use


def mode_versions(catalogue: Catalogue, name: str, in_use: Mapping[str, list[Mode]]) -> list[Mode]:
    """Return the mode as its file has it, then the other versions that unfinished runs use."""
    used = next((each for key, each in in_use.items() if canonical(key) == canonical(name)), [])
    try:
        current = catalogue.get(Mode, name)
    except InputError:
        if not used:
            raise
        return used
    return [current, *(each for each in used if each != current)]


def chosen_modes(catalogue: Catalogue) -> list[Mode]:
    """Those that the setting names, each once and in its order; all, if it names none."""
    setting = conf.get("cotenant", "modes", fallback="") or ""
    names = [name.strip() for name in setting.split(",") if name.strip()]
    if not names:
        return catalogue.readable(Mode)
    try:
        in_use = modes_in_use()
        modes = [mode_versions(catalogue, name, in_use)[0] for name in names]
    except InputError as error:
        raise InputError(f"Airflow's setting [cotenant] modes: {error}") from None
    return list({mode.name: mode for mode in modes}.values())
