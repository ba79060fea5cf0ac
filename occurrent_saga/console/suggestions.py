"""The options with which a suggested command finds the store and the definitions."""

import os

from attrs import frozen

from .. import SqliteStore, Store
from .actions import PROGRAM, STANDALONE


@frozen
class SharedOptions:
    words: list[str]
    notes: list[str]
    """Sentences about what the options leave out, such as a password."""


def shared_options(store: Store, app: str | None, *, in_environment: bool = False) -> SharedOptions:
    """No option has a password. If one is in the address `in_environment`, --store is left out."""
    if PROGRAM.get() != STANDALONE:  # A framework's own command knows both.
        return SharedOptions([], [])
    words, notes = [], []
    address = str(store.path) if isinstance(store, SqliteStore) else getattr(store, "url", None)
    if not address:
        notes.append("The command line can only reach a SQLite file or PostgreSQL.")
    elif not getattr(store, "has_password", False):
        words += ["--store", address]
    elif not in_environment:
        words += ["--store", address]
        notes.append("The password is left out. It is asked for, unless PGPASSWORD has it.")
    if app := app or os.environ.get("OCCURRENT_SAGA_APP"):
        words += ["--app", app]
    else:
        notes.append("The definitions are not known here, so it asks for them. Or add --app.")
    return SharedOptions(words, notes)
