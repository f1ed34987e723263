"""Writes a bundle: whole, or not at all."""

import hashlib
import json
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from uuid import UUID

from sqlalchemy import Engine

from cotenant.errors import CotenantError, InputError
from cotenant.exchange.bundle import contents as layout
from cotenant.exchange.bundle.contents import Contents, raw_file, table_file
from cotenant.exchange.bundle.private_texts import PrivateTexts
from cotenant.exchange.bundle.rerun import own_templates, rerun_of
from cotenant.exchange.bundle.scrubbing import Scrubber, as_text
from cotenant.exchange.bundle.stored_rows import read_stored
from cotenant.exchange.bundle.table_files import TableData, csv_bytes, parquet_bytes
from cotenant.exchange.bundle.verifying import Verification, verify_bundle
from cotenant.exchange.checks.judged import judged_tables
from cotenant.exchange.entries import Row
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.withholding import MARK, credentials_behind
from cotenant.warehouse.artifacts import read_artifact
from cotenant.warehouse.judging import RULES


def export_bundle(
    engine: Engine, subject_id: UUID, out: Path, anonymise: bool = False, store: Path | None = None
) -> Verification:
    """`store` is where the artifact store is to be found, if not where the runs wrote it."""
    require_free(out)
    tables = read_stored(engine, subject_id)
    try:
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".bundle-") as scratch:
            contents = Contents(Path(scratch, "bundle"), subject_id, tables)
            _write(contents, anonymise, store)
            checked = verify_bundle(contents.folder)
            contents.folder.rename(out)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}") from None
    return checked


def require_free(out: Path) -> None:
    try:
        is_taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}") from None
    if is_taken:
        raise InputError(f"{out} exists and is not an empty folder; nothing is ever overwritten")


def _write(contents: Contents, anonymise: bool, store: Path | None) -> None:
    files: dict[str, str] = {}

    def write(name: str, content: bytes) -> str:
        path = contents.folder / name
        if not path.resolve().is_relative_to(contents.folder.resolve()):
            raise CotenantError(f"The file name {name!r} leads out of the bundle")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        files[name] = hashlib.sha256(content).hexdigest()
        return files[name]

    scrubber = Scrubber(_private_texts(contents, store), anonymise)
    for artifact in contents.rows("artifacts"):
        content = scrubber.file(artifact["name"], read_artifact(artifact, store))
        name = raw_file(artifact)
        artifact |= {"uri": name, "size_bytes": len(content), "sha256": write(name, content)}
    for name, data in contents.tables.items():
        if name != "artifacts":
            data.rows[:] = map(scrubber.value, data.rows)

    for name, data in (_labelled(contents) | judged_tables(contents)).items():
        write(table_file(name), parquet_bytes((layout.STORED | layout.JUDGED)[name], data))
        write(table_file(name, "csv"), csv_bytes(data))
    for name, content in own_templates(contents):
        write(name, content)
    if rerun := rerun_of(contents):
        write(layout.SETTINGS, _json(rerun.conf))
    provenance = {
        "format": layout.FORMAT,
        "cotenant": version("cotenant"),
        "rules": RULES,
        "exported_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "anonymised": anonymise,
        **layout.described(contents),
        "run_again": rerun and rerun.command,
        "files": dict(sorted(files.items())),
    }
    sha256 = write(layout.PROVENANCE, _json(provenance))
    write(layout.PROVENANCE_HASH, f"{sha256}  {layout.PROVENANCE}\n".encode())


def _private_texts(contents: Contents, store: Path | None) -> PrivateTexts:
    found = PrivateTexts()
    for name in contents.tables.keys() - {"requests"}:
        found.search(contents.rows(name))
    for run in contents.rows("runs"):
        found.labels.update(
            filter(None, map(run.get, ("arm", "mode", "model", "engine", "device_kind")))
        )
    found.labels.update(
        each["versions"].get("gpu_product") or "" for each in contents.rows("attempts")
    )
    for artifact in contents.rows("artifacts"):
        content = read_artifact(artifact, store)
        found.search_text(text := as_text(content))
        if artifact["kind"] == "plan":
            # A server may have echoed one into a record or an answer.
            found.secrets.update(credentials_behind(MARK.finditer(text), Catalogue()).values())
        if artifact["name"].endswith(".json"):
            with suppress(ValueError):  # A failed run may have left half a file.
                found.search(json.loads(content))
    return found


def _labelled(contents: Contents) -> dict[str, TableData]:
    return {
        name: data
        if name not in layout.LABELLED
        else TableData(
            [*layout.LABELS, *data.columns], [contents.labels_of(row) | row for row in data.rows]
        )
        for name, data in contents.tables.items()
    }


def _json(data: Row) -> bytes:
    return f"{json.dumps(data, indent=2, ensure_ascii=False)}\n".encode()
