"""Internal. The Postgres warehouse: tables, migrations, views and loading."""
