"""The splits that a report shows, read from the view."""

from uuid import UUID

from cotenant.warehouse.reading import Reader, Row, rows_of


def tenant_energy_rows(connection: Reader, subject_id: UUID) -> list[Row]:
    query = """
        SELECT * FROM results.tenant_energy WHERE %s IN (study_id, run_id)
        ORDER BY arm, load, point_id, part, length(tenant), tenant
    """
    return rows_of(connection, query, subject_id)
