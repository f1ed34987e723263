"""Checks a bundle's files against its provenance. Only files that are in the folder are read."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from cotenant.errors import InputError
from cotenant.exchange.bundle.contents import FORMAT, PROVENANCE, PROVENANCE_HASH
from cotenant.exchange.entries import Row
from cotenant.spec.yaml_input import read_limited

_MAX_PROVENANCE_BYTES = 256 * 2**20
MAX_FILE_BYTES = 8 * 2**30
MAX_FILES = 1_000_000
MAX_DEPTH = 40


class _Listed(msgspec.Struct):
    subject_id: str
    rules: int
    files: dict[str, str]


def is_bundle(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in (PROVENANCE, PROVENANCE_HASH))


def check_hashes(folder: Path) -> tuple[Row, list[str]]:
    """The provenance, and a line for each file that is not as it says."""
    if not is_bundle(folder):
        raise InputError(f"{folder} is not a bundle: it has no {PROVENANCE}")
    found, problems = _hashes(folder)
    if absent := [name for name in (PROVENANCE, PROVENANCE_HASH) if name not in found]:
        return {}, [*problems, *(f"{name}: missing" for name in absent)]
    line = f"{found.pop(PROVENANCE)}  {PROVENANCE}\n".encode()
    if found.pop(PROVENANCE_HASH) != hashlib.sha256(line).hexdigest():
        problems.append(f"{PROVENANCE}: changed, or else {PROVENANCE_HASH} is")
    try:
        provenance = json.loads(read_limited(folder / PROVENANCE, _MAX_PROVENANCE_BYTES))
        if not problems and provenance["format"] > FORMAT:
            raise InputError(f"{folder} is of format {provenance['format']}; upgrade cotenant")
        listed = msgspec.convert(provenance, _Listed).files
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        return {}, [*problems, f"{PROVENANCE}: cannot be read: {error}"]
    for name in sorted(listed.keys() | found.keys()):
        if name not in listed:
            problems.append(f"{name}: not listed in {PROVENANCE}")
        elif found.get(name) != listed[name]:
            problems.append(f"{name}: {'changed' if name in found else 'missing'}")
    return provenance, problems


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hashes(folder: Path) -> tuple[dict[str, str], list[str]]:
    found, problems = {}, []
    for path in sorted(_paths(folder)):
        name = path.relative_to(folder).as_posix()
        try:
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                problems.append(f"{name}: not a plain file")
            elif path.stat().st_size > MAX_FILE_BYTES:
                problems.append(f"{name}: larger than the limit of {MAX_FILE_BYTES // 2**30} GiB")
            elif path.is_file():
                found[name] = sha256_of(path)
        except OSError as error:
            problems.append(f"{name}: {error.strerror}")
    return found, problems


def _paths(folder: Path) -> Iterator[Path]:
    """No link is followed."""
    count = 0
    for parent, folders, files in os.walk(folder):
        count += len(files) + len(folders)
        if count > MAX_FILES or len(Path(parent).relative_to(folder).parts) > MAX_DEPTH:
            raise InputError(f"{folder}: past the limit of {MAX_FILES} files or {MAX_DEPTH} levels")
        yield from (Path(parent, name) for name in (*folders, *files))
