"""The file store: SQLite in WAL mode, shared safely by the processes of one machine."""

from .store import SqliteStore

__all__ = ["SqliteStore"]
