"""Writes a bundle: whole, or not at all."""

import gc
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from uuid import UUID

from sqlalchemy import Engine, Table

from cotenant.errors import CotenantError, InputError
from cotenant.exchange.bundle import contents as layout
from cotenant.exchange.bundle.contents import Contents, raw_file, table_file
from cotenant.exchange.bundle.hashes import sha256_of
from cotenant.exchange.bundle.private_texts import PrivateTexts
from cotenant.exchange.bundle.rerun import own_templates, rerun_of
from cotenant.exchange.bundle.scrubbing import Scrubber
from cotenant.exchange.bundle.stored_rows import StoredRows, stored_rows, text_columns
from cotenant.exchange.bundle.table_files import TableData, write_table
from cotenant.exchange.bundle.text_pieces import after_a_line, pieces, whole_text
from cotenant.exchange.bundle.verifying import Verification, verify_bundle
from cotenant.exchange.checks.judged import judged_tables
from cotenant.exchange.entries import Row
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.withholding import MARK, credentials_behind
from cotenant.warehouse.artifacts import find_artifact
from cotenant.warehouse.judging import RULES
from cotenant.warehouse.tables import device_samples
from cotenant.whole_files import whole_folder


def export_bundle(
    engine: Engine, subject_id: UUID, out: Path, anonymise: bool = False, store: Path | None = None
) -> Verification:
    """`store` is where the artifact store is to be found, if not where the runs wrote it."""
    require_free(out)
    try:
        with whole_folder(out, last=layout.PROVENANCE_HASH) as draft:
            _write(engine, subject_id, draft, anonymise, store)
            gc.collect()  # The scrubber and its caches refer to each other.
            return verify_bundle(draft)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}") from None


def require_free(out: Path) -> None:
    try:
        is_taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}") from None
    if is_taken:
        raise InputError(f"{out} exists and is not an empty folder; nothing is ever overwritten")


def _write(
    engine: Engine, subject_id: UUID, folder: Path, anonymise: bool, store: Path | None
) -> None:
    with stored_rows(engine, subject_id) as stored:
        contents = Contents(folder, stored.subject_id, stored.small_tables())
        raw_files = [(row, find_artifact(row, store)) for row in contents.rows("artifacts")]
        scrubber = Scrubber(_private_texts(contents, stored, raw_files, anonymise), anonymise)
        (folder / "tables").mkdir()
        for name in contents.large:
            table = layout.STORED[name]
            with closing(stored.batches(table)) as batches:
                scrubbed = _scrubbed(table, batches, scrubber)
                write_table(table, table.c.keys(), scrubbed, folder / table_file(name))

    files: dict[str, str] = {}

    def write(name: str, content: bytes | Iterable[bytes]) -> str:
        path, digest = folder / name, hashlib.sha256()
        if not path.resolve().is_relative_to(folder.resolve()):
            raise CotenantError(f"The file name {name!r} leads out of the bundle")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for piece in [content] if isinstance(content, bytes) else content:
                file.write(piece)
                digest.update(piece)
        files[name] = digest.hexdigest()
        return files[name]

    for artifact, path in raw_files:
        sha256 = write(name := raw_file(artifact), scrubber.file(artifact["name"], path))
        artifact |= {"uri": name, "size_bytes": (folder / name).stat().st_size, "sha256": sha256}
    for name, data in contents.tables.items():
        if name != "artifacts":
            data.rows[:] = map(scrubber.value, data.rows)
    files |= _write_other_tables(contents)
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


def _scrubbed(
    table: Table, batches: Iterable[list[Row]], scrubber: Scrubber
) -> Iterator[list[Row]]:
    names = [column.name for column in text_columns(table)]
    for rows in batches:
        for row in rows:
            row.update({name: scrubber.value(row[name]) for name in names if row[name]})
        yield rows


def _write_other_tables(contents: Contents) -> dict[str, str]:
    """Write the small and the judged tables, and return the hashes of all tables' files."""
    for name, large in contents.large.items():
        large.read(contents.folder / table_file(name))
    for name, data in (_labelled(contents) | judged_tables(contents)).items():
        table, path = (layout.STORED | layout.JUDGED)[name], contents.folder / table_file(name)
        write_table(table, data.columns, [data.rows], path)
    return {f"tables/{path.name}": sha256_of(path) for path in contents.folder.glob("tables/*")}


def _private_texts(
    contents: Contents, stored: StoredRows, raw_files: list[tuple[Row, Path]], anonymise: bool
) -> PrivateTexts:
    found = PrivateTexts()
    for name in contents.tables:
        found.search(contents.rows(name))
    for rows in stored.distinct_texts(device_samples):
        found.search(rows)
    for run in contents.rows("runs"):
        found.labels.update(
            filter(None, map(run.get, ("arm", "mode", "model", "engine", "device_kind")))
        )
    found.labels.update(
        each["versions"].get("gpu_product") or "" for each in contents.rows("attempts")
    )
    for artifact, path in raw_files:
        # This finds only GPUs' UUIDs, which otherwise stay.
        for text in pieces(path, after_a_line) if anonymise else ():
            found.search_text(text)
        if artifact["kind"] == "plan":
            # A server may have echoed one into a record or an answer.
            marks = MARK.finditer(whole_text(path))
            found.secrets.update(credentials_behind(marks, Catalogue()).values())
        if artifact["name"].endswith(".json"):
            found.search_json_file(path)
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
