"""The store's own schema: recognising it, creating it, and naming its tables in statements."""

import re
from functools import lru_cache
from itertools import count
from pathlib import Path

from psycopg.sql import Identifier

from ...model.errors import StoreError
from ..interface import FORMAT
from .connection import Connection

_DEFINITION = Path(__file__).with_suffix(".sql").read_text()
_TABLES = "|".join(re.findall(r"TABLE (\w+)", _DEFINITION))
_OURS = re.compile(rf"\b(?:(?:FROM|JOIN|INTO|UPDATE) (?=(?:{_TABLES})\b)|(?=refuse\())")
_LONGEST_NAME = 63


class Schema:
    def __init__(self, name: str) -> None:
        if not 0 < len(name.encode()) <= _LONGEST_NAME or "\0" in name:
            raise ValueError(f"A schema's name has 1 to {_LONGEST_NAME} bytes, and no NUL.")
        self.name, self.quoted = name, Identifier(name).as_string()

    def render(self, sql: str, *, numbered: bool) -> str:
        """Qualify our names, so that no search path matters, and make each `?` a `$n` or `%s`."""
        return _render(sql, self.quoted, numbered)

    def open(self, connection: Connection, *, create: bool) -> str:
        """Give the store's id. A schema that holds anything else is refused untouched."""
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            raise StoreError(f"The database's encoding is {encoding}. A saga store needs UTF8.")
        if create and not self._tables(connection):
            with connection.atomic():
                # Taken first, so that what follows sees the schema that an earlier holder made.
                connection.run("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [self.name])
                self._create(connection)
        tables = self._tables(connection)
        if not tables:
            raise StoreError(f"There is no store in the schema {self.quoted}.")
        if "saga_store" not in tables:
            raise StoreError(
                f"The schema {self.quoted} is not a saga store. Give the store a schema of its own."
            )
        ((version, id),) = connection.run(f"SELECT format, id FROM {self.quoted}.saga_store")
        if version != FORMAT:
            raise StoreError(
                f"The schema {self.quoted} has format version {version}, and this release reads "
                f"version {FORMAT}. It was written by a newer release: upgrade occurrent-saga."
            )
        return str(id)

    def _tables(self, connection: Connection) -> list[str] | None:
        """None if there is no such schema."""
        found = connection.run(
            "SELECT ARRAY(SELECT relname::text FROM pg_class WHERE relnamespace = n.oid)"
            " FROM pg_namespace n WHERE nspname = %s",
            [self.name],
        )
        return list(found[0][0]) if found else None

    def _create(self, connection: Connection) -> None:
        tables = self._tables(connection)
        if not tables:
            # Even IF NOT EXISTS needs a privilege that the owner of a ready-made schema may lack.
            schema = f"CREATE SCHEMA {self.quoted};" if tables is None else ""
            connection.run(
                f"{schema} SET LOCAL search_path = {self.quoted}; {_DEFINITION}"
                f" INSERT INTO saga_store VALUES ({FORMAT})"
            )


@lru_cache(maxsize=512)
def _render(sql: str, schema: str, numbered: bool) -> str:
    numbers = count(1)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}" if numbered else "%s", sql)
    prefix = schema if numbered else schema.replace("%", "%%")
    return _OURS.sub(lambda match: f"{match[0]}{prefix}.", sql)
