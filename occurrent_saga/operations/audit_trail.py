"""The store's own audit records, for the requests that leave no instance to hold one."""

from msgspec.structs import replace

from ..engine.journal import Audit
from ..engine.messages import RESERVED_PREFIX
from ..model.text import to_json
from ..runtime.rows import bare_row
from ..runtime.unit_of_work import UnitOfWork
from ..stores.interface import Store
from ..stores.values import ERASURES, Entry, Row

_KEY = (":erasures", f"{RESERVED_PREFIX}erasures")
"""The row whose journal records every erasure of a store, and every drop of held events."""


def audit_trail(store: Store) -> Row | None:
    return next(iter(store.load([_KEY])), None)


def record(unit: UnitOfWork, trail: Row | None, actor: str, action: str, detail: str) -> None:
    """Add an audit record to a commit, which then fails unless `trail` is still the latest."""
    audit = Audit(unit.now, {"actor": actor, "action": action, "detail": detail})
    if trail:
        row = replace(
            trail, revision=trail.revision + 1, version=trail.version + 1, changed=unit.now
        )
        unit.batch.changed.append(row)
    else:
        row = replace(bare_row(_KEY, unit.now, ERASURES), version=1)
        unit.batch.created.append(row)
    unit.batch.entries.append(Entry(*row.key, row.born, row.version, to_json(audit).decode(), None))
