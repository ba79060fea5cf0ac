"""The store interface, and the stores that need no extra."""

from .interface import (
    Batch,
    Edition,
    Entry,
    Event,
    Group,
    Key,
    Query,
    RewoundError,
    Row,
    Scope,
    Span,
    Store,
    Work,
)
from .memory import MemoryStore
from .sqlite import SqliteStore

__all__ = [
    "Batch",
    "Edition",
    "Entry",
    "Event",
    "Group",
    "Key",
    "MemoryStore",
    "Query",
    "RewoundError",
    "Row",
    "Scope",
    "Span",
    "SqliteStore",
    "Store",
    "Work",
]
