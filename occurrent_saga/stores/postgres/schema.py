"""The store's own schema: recognising, creating and migrating it, and naming its tables."""

import re
from functools import lru_cache
from itertools import count
from pathlib import Path

from psycopg.errors import InsufficientPrivilege
from psycopg.sql import Identifier

from ...model.errors import StoreError
from .. import version1
from ..sql import check_format, definitions
from ..values import FORMAT
from .connection import Connection
from .faults import summary

_DEFINITIONS = definitions(Path(__file__).with_suffix(".sql"))
_TABLES = "|".join([*_DEFINITIONS, *version1.OLD_TABLES])
_OURS = re.compile(
    rf"\b(?:(?:FROM|JOIN|INTO|UPDATE) (?=(?:{_TABLES})\b)|(?=(?:refuse|is_being_created)\())"
)
_LONGEST_NAME = 63

# The owner and the grants of a table, as statements that give them to another.
_COPY_PRIVILEGES = """
    SELECT format('ALTER TABLE %%I OWNER TO %%s', %(to)s::text, relowner::regrole)
    FROM pg_class WHERE oid = %(from)s::regclass
    UNION ALL
    SELECT format('GRANT %%s ON %%I TO %%s %%s', privilege_type, %(to)s::text,
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
        CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
    FROM pg_class, aclexplode(relacl) WHERE oid = %(from)s::regclass
"""


class Schema:
    def __init__(self, name: str) -> None:
        if not 0 < len(name.encode()) <= _LONGEST_NAME or "\0" in name:
            raise ValueError(f"A schema's name has 1 to {_LONGEST_NAME} bytes, and no NUL.")
        self.name = name
        self.quoted = Identifier(name).as_string()
        self.format = 0
        """The format version as it was last seen."""
        self.store_id = ""

    def render(self, sql: str, *, numbered: bool) -> str:
        """Qualify our names, so that no search path matters, and make each `?` a `$n` or `%s`."""
        return _render(sql, self.quoted, numbered)

    def open(self, connection: Connection, *, create: bool) -> None:
        """A schema that holds anything but a store is refused untouched."""
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            raise StoreError(f"The database's encoding is {encoding}. A saga store needs UTF8.")
        if create and not self._tables(connection):
            connection.atomic(lambda: self._create(connection))
        tables = self._tables(connection)
        if not tables:
            raise StoreError(f"There is no store in the schema {self.quoted}.")
        if "saga_store" not in tables:
            raise StoreError(
                f"The schema {self.quoted} is not a saga store. Give the store a schema of its own."
            )
        self.refresh(connection)

    def refresh(self, connection: Connection) -> None:
        self.format = max(self.format, self._read_format(connection))

    def _read_format(self, connection: Connection) -> int:
        ((version, self.store_id),) = connection.run(
            f"SELECT format, id FROM {self.quoted}.saga_store"
        )
        return check_format(version, f"The schema {self.quoted}")

    def _tables(self, connection: Connection) -> list[str] | None:
        """None if there is no such schema."""
        found = connection.run(
            "SELECT ARRAY(SELECT relname::text FROM pg_class WHERE relnamespace = n.oid)"
            " FROM pg_namespace n WHERE nspname = %s",
            [self.name],
        )
        return list(found[0][0]) if found else None

    def _lock(self, connection: Connection) -> None:
        """Taken first, so that what follows sees the schema as an earlier holder left it."""
        connection.run("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [self.name])

    def _create(self, connection: Connection) -> None:
        self._lock(connection)
        tables = self._tables(connection)
        if not tables:
            # Even IF NOT EXISTS needs a privilege that the owner of a ready-made schema may lack.
            schema = f"CREATE SCHEMA {self.quoted};" if tables is None else ""
            connection.run(
                f"{schema} SET LOCAL search_path = {self.quoted}, pg_temp;"
                f" {' '.join(_DEFINITIONS.values())} INSERT INTO saga_store VALUES ({FORMAT})"
            )

    def migrate(self, connection: Connection, lock_timeout: float) -> None:
        """Waits `lock_timeout` seconds for each table, while others queue up behind it."""

        def in_transaction() -> None:
            self._lock(connection)
            if self._read_format(connection) == FORMAT:
                return
            statements = [
                f"SET LOCAL search_path = {self.quoted}, pg_temp",
                "SET LOCAL statement_timeout = 0",
                f"SET LOCAL lock_timeout = {lock_timeout * 1000:.0f}",
                f"LOCK {', '.join(version1.OLD_TABLES)}",
                *version1.migration(_DEFINITIONS, text='text COLLATE "C"', flag="boolean"),
                "ALTER TABLE saga_instances SET (fillfactor = 50)",
                f"UPDATE saga_store SET format = {FORMAT}",
            ]
            connection.run(";".join(statements))
            for table in version1.NEW_TABLES:
                names = {"from": "saga_instances", "to": table}
                for (statement,) in connection.execute(_COPY_PRIVILEGES, names).fetchall():
                    connection.run(statement)

        try:
            connection.atomic(in_transaction)
        except InsufficientPrivilege as error:
            raise StoreError(
                f"The schema {self.quoted} needs a migration to format version {FORMAT}. Start a "
                f"runner once as the role that owns its tables ({summary(error)})."
            ) from error
        self.format = FORMAT


@lru_cache(maxsize=512)
def _render(sql: str, schema: str, numbered: bool) -> str:
    numbers = count(1)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}" if numbered else "%s", sql)
    prefix = schema if numbered else schema.replace("%", "%%")
    return _OURS.sub(lambda match: f"{match[0]}{prefix}.", sql)
