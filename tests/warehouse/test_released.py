"""The dump and the bundle that `released/record.py` made open whole in every later version."""

import lzma
import tarfile
from pathlib import Path
from uuid import UUID

import psycopg
import pytest

from cotenant.stack.state import WAREHOUSE_ROLE
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.schema import migrate
from tests.support.databases import new_database
from tests.support.stored_run import rows_at

RELEASED = Path(__file__).parent / "released"
STUDY = UUID("20721372-c0cc-4c5c-89a3-03f2f32d8073")
BUNDLED_STUDY = UUID("087ee688-6b81-49f8-b132-3504945e3758")
STANDINGS = "SELECT arm, standing, throughput FROM results.standings WHERE study_id = %s ORDER BY 3"
RELATIONS = """
    SELECT table_schema || '.' || table_name AS name,
           string_agg(quote_ident(column_name), ', ' ORDER BY ordinal_position) AS columns
    FROM information_schema.columns
    WHERE table_schema IN ('store', 'results') AND table_name <> 'alembic_version' GROUP BY 1
"""


@pytest.fixture(scope="module")
def upgraded(state):
    """Its URL, and what reads the released views' released columns, with their rows of then."""
    url = new_database(state)
    with psycopg.connect(url) as connection:
        connection.execute(lzma.decompress((RELEASED / "0013.sql.xz").read_bytes()))
    with psycopg.connect(url) as connection:
        relations = connection.execute(RELATIONS).fetchall()
        queries = [
            f"SELECT ROW({columns})::text FROM {name} ORDER BY 1"
            if name.startswith("results")
            else f"SELECT count(*) FROM {name} HAVING count(*) > 0"
            for name, columns in relations
        ]
        before = {query: connection.execute(query).fetchall() for query in queries}
    migrate(engine_at(url))
    return url, before


def test_every_table_keeps_its_count_and_every_view_its_rows(upgraded):
    url, before = upgraded
    assert len(before) == 43 + 50
    with psycopg.connect(url) as connection:
        for query, rows in before.items():
            assert rows, query
            assert connection.execute(query).fetchall() == rows, query
    assert [tuple(row.values()) for row in rows_at(url)(STANDINGS, STUDY)] == [
        ("exclusive", "behind", pytest.approx(61.8)),
        ("hami", "behind", 75),
        ("mps", "recommended", 163.5),
    ]


@pytest.mark.parametrize(
    ("query", "shown"),
    [
        (f"SELECT '{STUDY}'", "mps"),
        ("SELECT simulation_id FROM results.fleet_sizes LIMIT 1", "hami"),
        ("SELECT job_id FROM results.node_jobs WHERE kind = 'power'", "Made-up GPU"),
        ("SELECT job_id FROM results.node_jobs WHERE kind <> 'power'", "custom"),
    ],
    ids=["study", "simulation", "power", "probe"],
)
def test_its_reports_render(upgraded, cotenant, monkeypatch, tmp_path, query, shown):
    monkeypatch.setenv("COTENANT_WAREHOUSE_URL", url := upgraded[0])
    [[subject]] = (row.values() for row in rows_at(url)(query))
    code, _, messages = cotenant("report", subject, "--out", tmp_path / "report.html")
    assert code == 0, messages
    assert shown in (tmp_path / "report.html").read_text()


def test_the_bundle_verifies_and_gives_the_rows_of_the_dump(state, upgraded, cotenant, tmp_path):
    with tarfile.open(RELEASED / "0013-made-up-bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    code, out, messages = cotenant("verify", tmp_path / "bundle", "--format", "csv")
    assert code == 0, messages
    assert "points,rows recomputed,4," in out
    assert cotenant("import", "hami-a100")[0] == 0
    assert cotenant("import", tmp_path / "bundle")[0] == 0
    imported, dumped = rows_at(state.database_url(WAREHOUSE_ROLE)), rows_at(upgraded[0])
    assert imported("SELECT * FROM results.latest_study") == [{"study_id": BUNDLED_STUDY}]
    own = "SELECT run_id FROM results.runs WHERE study_id = %s"
    for view in ("points", "tenant_points", "requests", "device_samples", "evidence"):
        query = f"SELECT * FROM results.{view} t WHERE run_id IN ({own}) ORDER BY t::text"
        assert imported(query, BUNDLED_STUDY) == dumped(query, BUNDLED_STUDY) != []
    assert [row["throughput"] for row in imported(STANDINGS, BUNDLED_STUDY)] == [3.6, 7.2]
