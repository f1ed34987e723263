"""The migrations, the views' comments, and the limits of the analyst role."""

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from cotenant import results
from cotenant.common.errors import InputError
from cotenant.exchange.upgrade import migrate
from cotenant.stack.postgres import create_databases
from cotenant.warehouse.reading import ask
from cotenant.warehouse.tables import SCHEMA, metadata
from tests.support.stored_run import HIGH, LOW, pair

PROMISED = """studies runs points tenant_points requests device_samples evidence artifacts attempts
comparisons faults fault_trials fault_neighbours"""


def test_the_migrations_build_exactly_the_tables_and_can_be_repeated(engine):
    migrate(engine)
    with engine.connect() as connection:
        options = {"include_schemas": True, "version_table_schema": SCHEMA}
        assert (
            compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
        )


def test_every_view_and_column_is_commented_and_times_have_a_zone(rows):
    columns = rows("""
        SELECT table_name, column_name, data_type, obj_description(view) AS grain,
               col_description(view, ordinal_position) AS comment
        FROM information_schema.columns, CAST('results.' || table_name AS regclass) AS view
        WHERE table_schema = 'results'""")
    assert {column["table_name"] for column in columns} >= set(PROMISED.split())
    assert all(column["comment"] and "Key: " in column["grain"] for column in columns)
    times = {column["data_type"] for column in columns if column["column_name"].endswith("_at")}
    assert times == {"timestamp with time zone"}


WRITES = """
    DELETE FROM results.evidence
    INSERT INTO results.attempts DEFAULT VALUES
    UPDATE results.evidence SET verdict = 'holds'
    SELECT FROM results.evidence FOR UPDATE
    SELECT * FROM store.runs
    TRUNCATE store.requests
    BEGIN; LOCK results.runs
    DROP VIEW results.runs
    COMMENT ON VIEW results.runs IS 'mine'
    CREATE TABLE public.mine (a int)
    CREATE TEMP TABLE mine (a int)
    SELECT 1 INTO TEMP mine
    CREATE VIEW results.mine AS SELECT 1
    CREATE TEMP VIEW mine AS SELECT 1
    CREATE MATERIALIZED VIEW public.mine AS SELECT 1
    CREATE SCHEMA mine
    CREATE DATABASE mine
    CREATE ROLE mine
    SET ROLE cotenant
    CREATE SEQUENCE public.mine
    CREATE TEMP SEQUENCE mine
    CREATE TYPE public.mine AS (a int)
    CREATE FUNCTION public.mine() RETURNS int RETURN 1
    CREATE FUNCTION pg_temp.mine() RETURNS int RETURN 1
    CREATE EXTENSION citext
    CREATE PUBLICATION mine
    DO $$ BEGIN DELETE FROM store.runs; END $$
    SELECT lo_create(0)
    SELECT lo_creat(-1)
    SELECT lo_from_bytea(0, 'mine')
    SELECT pg_logical_emit_message(false, 'mine', 'mine'::text)
    SELECT pg_logical_emit_message(false, 'mine', 'mine'::bytea)
"""
RIGHTS_TO_WRITE = """
    SELECT oid::regclass::text AS name FROM pg_class WHERE CASE relkind
        WHEN 'S' THEN has_sequence_privilege(oid, 'USAGE, UPDATE')
        ELSE has_table_privilege(oid, 'INSERT, UPDATE, DELETE, TRUNCATE, REFERENCES, TRIGGER') END
    UNION ALL SELECT nspname FROM pg_namespace WHERE has_schema_privilege(oid, 'CREATE')
    UNION ALL SELECT datname FROM pg_database WHERE has_database_privilege(oid, 'CREATE, TEMP')
        AND datallowconn
    UNION ALL SELECT proname FROM pg_proc WHERE prosecdef AND has_function_privilege(oid, 'EXECUTE')
"""


@pytest.mark.parametrize("statement", [line.strip() for line in WRITES.strip().splitlines()])
def test_the_analyst_can_write_nothing_even_outside_a_read_only_transaction(analyst, statement):
    with psycopg.connect(analyst, autocommit=True) as connection:
        connection.execute("SET default_transaction_read_only = off")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute(statement)


def test_the_analyst_has_no_right_to_write_to_anything_but_its_sessions_settings(rows):
    assert rows(RIGHTS_TO_WRITE) == [{"name": "pg_settings"}]


def test_what_the_analyst_changes_of_its_own_role_is_undone_at_the_next_start(state, analyst, rows):
    with psycopg.connect(analyst, autocommit=True) as connection:
        connection.execute("SET default_transaction_read_only = off")
        connection.execute("ALTER ROLE analyst PASSWORD 'mine'")
        connection.execute("ALTER ROLE analyst SET statement_timeout = 1")
        connection.execute("ALTER ROLE analyst IN DATABASE cotenant SET search_path = mine")
    create_databases(state)
    query = "SELECT current_setting('statement_timeout') AS limit, current_schema"
    assert rows(query) == [{"limit": "0", "current_schema": "results"}]


@pytest.mark.parametrize(
    "change", [{"dbname": "airflow"}, {"user": "postgres", "password": "guess"}]
)
def test_the_analyst_cannot_reach_another_database_or_role(analyst, change):
    with pytest.raises(psycopg.OperationalError, match=r"permission denied|authentication failed"):
        psycopg.connect(analyst, **change)


@pytest.mark.parametrize("query", ["SELEC 1", "SELECT 1; SELECT 2", "", "DROP VIEW results.runs"])
def test_a_bad_query_is_the_users_error(analyst, query):
    with pytest.raises(InputError):
        ask(analyst, query)


def test_a_percent_sign_in_a_query_stays_one(analyst):
    assert ask(analyst, "SELECT 'cpu_x' LIKE 'cpu%', 7 % 4").rows == [(True, 3)]


def test_analysts_get_frames(attempt):
    attempt.finish({LOW: pair(), HIGH: pair()})
    frame = results.view("points", run_id=attempt.run_id, study_id=None)
    assert sorted(frame["concurrency"]) == [2, 4]
    assert set(frame["run_id"]) == {str(attempt.run_id)}
    assert results.view("points", mode="x' OR true --").empty
    with pytest.raises(InputError, match="the nearest is 'points'"):
        results.view("point")
