"""Reads the paths of one `import` command, before anything is stored."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from cotenant.analysis.aiperf_records import RECORDS_FILE
from cotenant.analysis.aiperf_stretches import find_exports
from cotenant.analysis.aiperf_summary import SUMMARY_FILE
from cotenant.analysis.sheets import MAX_TABLE_BYTES, Numbers, read_sheet
from cotenant.errors import InputError
from cotenant.exchange import published
from cotenant.exchange.aiperf_folders import read_folders
from cotenant.exchange.columns import KNOWN
from cotenant.exchange.entries import Row, Source
from cotenant.exchange.table_cells import read_value
from cotenant.exchange.tidy_tables import read_table
from cotenant.spec.goal import Goal
from cotenant.spec.study_params import StudyParams
from cotenant.spec.validation import canonical, match_keys
from cotenant.spec.yaml_input import decode_text, read_limited

MAX_NAME_LENGTH = 100
_OF_THE_STUDY = ("baseline", "margin_pct")
_OF_EVERY_ROW = (
    *("arm", "mode", "round", "trial", "tenants", "device", "device_kind", "gpus", "percentiles"),
    *("suite", "execution", "model", "input_tokens", "output_tokens", "arrival"),
    *("gpu_product", "gpu_driver", "date", "concurrency", "request_rate_per_s"),
)


def split_settings(given: Mapping[str, Any]) -> tuple[Row, Row]:
    """Those by which the study is judged, and those that describe its rows."""
    known = match_keys("setting", given, [*_OF_THE_STUDY, *Goal.model_fields, *_OF_EVERY_ROW])
    own = {key: known[key] for key in _OF_THE_STUDY if key in known}
    study = StudyParams.parse({"modes": ["any"], "rounds": 1} | own, "bad setting")
    judged = study.model_dump(include=set(own))
    judged |= Goal.among(known, "bad setting").model_dump(include=set(known))
    described = {}
    for name in filter(known.__contains__, _OF_EVERY_ROW):
        try:
            described[name] = read_value(name, checked_text(known[name]), Numbers([], ","))
        except ValueError as error:
            raise InputError(f"{name} cannot be {known[name]!r:.80}: {error}") from None
    return judged, described


def checked_text(value: object) -> str:
    text = "" if value is None else str(value).strip()
    if not text or not text.isprintable():
        raise InputError(f"{value!r:.80} is empty, or holds a character that cannot be printed")
    return text


def study_name(given: str | None, first: Path) -> str:
    """Unless it is given: the first path's name, less a last word that says what it holds."""
    stem = _shown(first.resolve().name if first.is_dir() else first.stem)
    name = re.sub(r"(?i)(?<=.)[ _-](throughput|points|faults)$", "", stem)[:MAX_NAME_LENGTH]
    name = name or "imported" if given is None else checked_text(given)
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"a study's name has at most {MAX_NAME_LENGTH} characters")
    if canonical(name) not in map(canonical, published.names()):
        return name
    if given is not None:
        raise InputError(f"{name} is the name of a published study; choose another")
    return f"{name}-own"


def published_names(paths: Sequence[Path]) -> list[str]:
    """If the paths name published studies, and no files."""
    absent = [path for path in paths if not os.path.exists(path)]  # noqa: PTH110 - it never raises.
    known = {canonical(name): name for name in published.names()}
    for path in absent:
        if canonical(path) not in known:
            raise InputError(
                f"there is no file or folder {path}; the published studies are "
                f"{', '.join(known.values())}"
            )
    if 0 < len(absent) < len(paths):
        raise InputError(f"{absent[0]} is a study of its own; import it apart from any files")
    return [known[canonical(path)] for path in absent]


def read_sources(
    paths: Sequence[Path], described: Row, judged: Row, phase: str | None = None
) -> list[Source]:
    """Each table is a source, and all folders together are one."""
    of_aiperf = (RECORDS_FILE, SUMMARY_FILE, "profile_export_aiperf.csv")
    paths = [path.parent if path.name in of_aiperf else path for path in paths]
    named = _by_name(list(dict.fromkeys(path.resolve() for path in paths)))
    sources = [
        _read_file(path, name, described) for name, path in named.items() if not path.is_dir()
    ]
    folders = {
        found: _shown(Path(name, found.relative_to(path)).as_posix())
        for name, path in named.items()
        if path.is_dir()
        for found in find_exports(path)
    }
    if folders:
        slo = {key: value for key, value in judged.items() if key.startswith("slo_")}
        exports = {name: folder for folder, name in folders.items()}
        sources.append(read_folders(exports, described, slo, phase))
    elif phase:
        raise InputError("--phase is for AIPerf's folders, and none is given")
    return sources


def _by_name(paths: Sequence[Path]) -> dict[str, Path]:
    """With as many of their parent folders as it takes to tell them apart."""
    for parts in count(1):
        named = {_shown("/".join(path.parts[1:][-parts:])): path for path in paths}
        if len(named) == len(paths):
            break
    return named


def _read_file(path: Path, name: str, described: Row) -> Source:
    sheet = read_sheet(decode_text(read_limited(path, MAX_TABLE_BYTES)), name, KNOWN)
    source = read_table(sheet, described)
    credit, setup = published.recognise(source)
    return replace(read_table(sheet, setup | described) if setup else source, credit=credit)


def _shown(name: str) -> str:
    """A file's name may hold bytes that are no text."""
    return name.encode(errors="backslashreplace").decode()
