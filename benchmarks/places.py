"""A fresh place for each run to keep its data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import psycopg

from occurrent_saga import MemoryStore, SqliteStore, Store
from occurrent_saga.stores.postgres import PostgresStore


@contextmanager
def place(kind: str) -> Iterator[str]:
    """A new database's URL for "postgres", and otherwise the path of a file yet to be made."""
    if kind != "postgres":
        # Beside the checkout, as a temporary folder may be in memory.
        with TemporaryDirectory(dir=".", prefix=".bench-") as folder:
            yield str(Path(folder, "data.db").resolve())
        return
    server, name = os.environ["POSTGRES_DSN"], f"bench_{uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield f"{server.rpartition('/')[0]}/{name}"
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def store_at(kind: str, where: str) -> Store:
    if kind == "memory":
        return MemoryStore()
    return PostgresStore(where) if kind == "postgres" else SqliteStore(where)
