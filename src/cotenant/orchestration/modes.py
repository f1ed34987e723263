"""Decides which sharing modes get a DAG: those in `[cotenant] modes`, and those still in use.

An unfinished run needs its DAG even if the mode's file is edited or deleted. Parsing a DAG cannot
ask the warehouse, so such modes are copied to a folder that the workers and the DAG processor both
see: beside the runs' raw files, or in cotenant's home folder if those go to an object store.
"""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from airflow.sdk import conf

from cotenant.common.errors import InputError
from cotenant.common.paths import home_dir
from cotenant.common.validation import canonical
from cotenant.config.catalogue import Catalogue, template_folders
from cotenant.config.templates import Mode

logger = logging.getLogger(__name__)
# How long a study that has not succeeded keeps what a resume needs.
RETENTION_S = 14 * 24 * 3600


def chosen_modes(catalogue: Catalogue) -> list[Mode]:
    """Return the modes that `[cotenant] modes` names, in its order, or all if it names none."""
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


def catalogue_for_parsing() -> Catalogue:
    """Return the templates for building DAGs, even if a folder of templates has gone.

    A study that is under way must keep its DAGs.
    """
    try:
        return Catalogue()
    except InputError:
        if not _saved_copies():
            raise
        return Catalogue(template_folders(must_exist=False))


def modes_in_use() -> dict[str, list[Mode]]:
    """Return, by name, each version of a mode that an unfinished study or run was planned with."""
    found: dict[str, list[Mode]] = {}
    for path in _saved_copies():
        with suppress(OSError, ValueError):  # The copy has just been deleted.
            mode = Mode.model_validate_json(path.read_bytes())
            if mode not in found.setdefault(mode.name, []):
                found[mode.name].append(mode)
    return found


def save_modes(owner_id: UUID, modes: Iterable[Mode]) -> None:
    """Save a copy of the modes that a study or a lone run needs, and delete expired copies."""
    folder = _folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for mode in modes:
            draft = folder / f"{owner_id}.{mode.name}.draft"
            draft.write_text(mode.model_dump_json())
            draft.replace(draft.with_suffix(".json"))
        for path in folder.glob(f"{owner_id}.*"):
            path.touch()
        for path in set(folder.iterdir()) - set(_saved_copies()):
            if path.suffix == ".json":
                path.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("Cannot keep a copy of the modes; do not delete their files: %s", error)


def release_modes(owner_id: UUID) -> None:
    """Delete the copies of the modes that a study or a lone run had saved."""
    for path in _folder().glob(f"{owner_id}.*"):
        with suppress(OSError):
            path.unlink()


def _saved_copies() -> list[Path]:
    """Return the paths of the unexpired copies of modes that were saved for unfinished runs."""
    fresh = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime < RETENTION_S:
                fresh.append(path)
    return fresh


def _folder() -> Path:
    store = (conf.get("cotenant", "artifacts", fallback="") or "").removeprefix("file://")
    is_folder = store and "://" not in store
    return (Path(store) if is_folder else home_dir() / "artifacts") / ".modes-in-use"
