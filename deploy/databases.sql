-- Roles and databases, as in the embedded stack: each role can reach one database, and the
-- analyst can leave nothing in it. Runs at every start, and sets the passwords each time.
\set ON_ERROR_STOP on
\getenv airflow_password AIRFLOW_PASSWORD
\getenv warehouse_password WAREHOUSE_PASSWORD
\getenv analyst_password ANALYST_PASSWORD

SELECT format('CREATE ROLE %I LOGIN', name)
FROM unnest(ARRAY['airflow', 'cotenant', 'analyst']) AS name
WHERE name NOT IN (SELECT rolname FROM pg_roles) \gexec

ALTER ROLE airflow PASSWORD :'airflow_password';
ALTER ROLE cotenant PASSWORD :'warehouse_password';
ALTER ROLE analyst PASSWORD :'analyst_password';

SELECT format('CREATE DATABASE %1$I OWNER %1$I', name)
FROM unnest(ARRAY['airflow', 'cotenant']) AS name
WHERE name NOT IN (SELECT datname FROM pg_database) \gexec

REVOKE ALL ON DATABASE postgres, template1, airflow, cotenant FROM PUBLIC;
GRANT CONNECT ON DATABASE cotenant TO analyst;
ALTER ROLE analyst RESET ALL;
ALTER ROLE analyst IN DATABASE cotenant RESET ALL;
ALTER ROLE analyst SET default_transaction_read_only = on;
ALTER ROLE analyst SET search_path = results;
ALTER DATABASE cotenant SET jit = off;
-- A transaction that stays open keeps its locks, and the scheduler passes over a locked DAG run.
ALTER DATABASE airflow SET idle_in_transaction_session_timeout = '30s';
ALTER DATABASE airflow SET transaction_timeout = '50s';
ALTER DATABASE airflow SET client_connection_check_interval = '5s';

\connect cotenant
-- Any role may otherwise make large objects, and fill the disk with messages in the write-ahead log.
SELECT format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', oid::regprocedure) FROM pg_proc
WHERE proname IN ('lo_creat', 'lo_create', 'lo_from_bytea', 'pg_logical_emit_message') \gexec
