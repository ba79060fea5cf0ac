"""The options with which a suggested command finds the store and the definitions."""

import os

from attrs import frozen

from .. import SqliteStore, Store
from .actions import PROGRAM, STANDALONE


@frozen
class SharedOptions:
    words: list[str]
    notes: list[str]
    """On what the command needs that its words leave out."""


def shared_options(store: Store, app: str | None) -> SharedOptions:
    """No word holds a password."""
    if PROGRAM.get() != STANDALONE:  # A framework's own command knows both.
        return SharedOptions([], [])
    words, notes = [], []
    address = str(store.path) if isinstance(store, SqliteStore) else getattr(store, "url", None)
    if address:
        words += ["--store", address]
    else:
        notes.append("The command line can only reach a SQLite file or PostgreSQL.")
    if getattr(store, "has_password", False):
        notes.append("The password is left out. It is asked for, unless PGPASSWORD has it.")
    if app := app or os.environ.get("OCCURRENT_SAGA_APP"):
        words += ["--app", app]
    else:
        notes.append("Nobody has named the definitions, so it asks for them, as module:attribute.")
    return SharedOptions(words, notes)
