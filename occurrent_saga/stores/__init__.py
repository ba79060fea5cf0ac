"""The store's protocols and values, and the stores that need no extra."""

from ..model.events import Event, Key
from .interface import (
    Claims,
    Editions,
    EventLog,
    Instances,
    Listings,
    LockedError,
    RefusedError,
    RewoundError,
    Store,
)
from .memory import MemoryStore
from .sqlite import SqliteStore
from .values import (
    Batch,
    Claim,
    Edition,
    Entry,
    Group,
    Kept,
    Query,
    Queue,
    Quota,
    Row,
    Scope,
    Span,
    Work,
)

__all__ = [
    "Batch",
    "Claim",
    "Claims",
    "Edition",
    "Editions",
    "Entry",
    "Event",
    "EventLog",
    "Group",
    "Instances",
    "Kept",
    "Key",
    "Listings",
    "LockedError",
    "MemoryStore",
    "Query",
    "Queue",
    "Quota",
    "RefusedError",
    "RewoundError",
    "Row",
    "Scope",
    "Span",
    "SqliteStore",
    "Store",
    "Work",
]
