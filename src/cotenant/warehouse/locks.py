"""Postgres's advisory locks, listed in one place so that no two share a number."""

from enum import IntEnum, unique

from sqlalchemy import Connection, func, select


@unique
class Lock(IntEnum):
    MIGRATION = 0xC07E
    JUDGING = 0xC07F
    IMPORT = 0xC080
    SPLITTING = 0xC081

    def hold(self, connection: Connection) -> None:
        """Until its transaction ends."""
        connection.execute(select(func.pg_advisory_xact_lock(self.value)))
