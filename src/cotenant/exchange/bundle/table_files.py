"""A table's rows as Parquet, which is read back, and as CSV, which is for people."""

import csv
import io
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sqlalchemy import Table
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.types import TypeEngine

from cotenant.exchange.entries import Row

# A spreadsheet would run a cell that begins so.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# Of a table in memory, over its CSV. A digit and a comma may become eight bytes.
_MOST_GROWTH = 16
_ARROW = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    UUID: pa.string(),
    datetime: pa.timestamp("us", "UTC"),
}


class TableData(NamedTuple):
    columns: list[str]
    rows: list[Row]


def parquet_bytes(table: Table, data: TableData) -> bytes:
    """A column that the table lacks is a label, and so text."""
    arrays = {}
    for name in data.columns:
        kind = table.c[name].type if name in table.c else None
        values = [_encoded(kind, row.get(name)) for row in data.rows]
        arrays[name] = pa.array(values, _arrow_type(kind))
    file = io.BytesIO()
    pq.write_table(pa.table(arrays), file, compression="zstd")
    return file.getvalue()


def read_parquet(table: Table, path: Path) -> TableData:
    """Raises ValueError for a file that is not of this table."""
    try:
        stored = _read_within(path, _MOST_GROWTH * path.with_suffix(".csv").stat().st_size + 2**20)
        columns = {}
        for name in stored.column_names:
            kind = table.c[name].type if name in table.c else None
            values = stored[name].cast(_arrow_type(kind)).to_pylist() if kind else None
            columns[name] = [_decoded(kind, each) for each in values or stored[name].to_pylist()]
    except (pa.ArrowException, OSError) as error:
        raise ValueError(str(error)) from None
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return TableData(list(columns), rows)


def csv_bytes(data: TableData) -> bytes:
    """Its spelling is part of the bundle's format, since `verify` compares the bytes."""
    # Some Pythons quote a carriage return only if it is part of the line's end.
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    writer.writerow(data.columns)
    writer.writerows([_spelled(row.get(name)) for name in data.columns] for row in data.rows)
    return "".join(f"{line[:-2]}\n" for line in lines).encode()


def is_csv_of(data: TableData, content: bytes) -> bool:
    """Earlier versions may have left a cell with a carriage return without quotes."""
    expected = csv_bytes(data)
    return content == expected or (
        b"\r" in expected and content.replace(b'"', b"") == expected.replace(b'"', b"")
    )


def _read_within(path: Path, most_bytes: int) -> Any:
    """A few bytes of Parquet can stand for terabytes, so each size is known before it is taken."""
    metadata = pq.read_metadata(path)
    groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    size = sum(max(8 * each.num_values, each.total_uncompressed_size) for each in chunks)
    if size <= most_bytes:
        texts = {each.path_in_schema for each in chunks if each.physical_type == "BYTE_ARRAY"}
        stored = pq.ParquetFile(path, read_dictionary=list(texts)).read()
        if sum(_text_bytes(part) for each in stored.columns for part in each.chunks) <= most_bytes:
            return stored
    raise ValueError("it unpacks to far more than its CSV holds")


def _text_bytes(values: Any) -> int:
    """Once each text stands in every row that has it."""
    if pa.types.is_list(values.type):
        return _text_bytes(values.flatten())
    if pa.types.is_nested(values.type) or pa.types.is_fixed_size_binary(values.type):
        raise ValueError(f"no table has a column of the type {values.type}")
    if not pa.types.is_dictionary(values.type):
        return 0
    return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)


def _spelled(value: object) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    if isinstance(value, datetime):
        return value.isoformat()
    if value is None or isinstance(value, UUID):
        return str(value or "")
    return json.dumps(value, ensure_ascii=False, default=str)


def _arrow_type(kind: TypeEngine[Any] | None) -> Any:
    if isinstance(kind, ARRAY):
        return pa.list_(_arrow_type(kind.item_type))
    return pa.string() if kind is None or isinstance(kind, JSONB) else _ARROW[kind.python_type]


def _encoded(kind: TypeEngine[Any] | None, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, JSONB):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Sequence) and isinstance(kind, ARRAY):
        return [_encoded(kind.item_type, item) for item in value]
    return str(value) if isinstance(value, UUID) else value


def _decoded(kind: TypeEngine[Any] | None, value: Any) -> Any:
    if value is None or kind is None:
        return value
    if isinstance(kind, JSONB):
        return json.loads(value)
    if isinstance(kind, ARRAY):
        are_ids = kind.item_type.python_type is UUID
        return [UUID(item) for item in value] if are_ids else value
    if isinstance(value, datetime):
        return value.astimezone(UTC)
    return UUID(value) if kind.python_type is UUID else value
