"""Erasing an instance and its children, as one ordinary commit.

That commit names the revision of every row that it removes. So if a restart or a late event comes
first, it fails, and the erasure is decided again.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from ..engine.correlation import route
from ..engine.instance import read_progress
from ..engine.keys import KEY_PREFIX
from ..engine.messages import decode, is_addressed
from ..engine.registry import SagaVersions
from ..model.errors import UnreadableError
from ..model.events import Key
from ..runtime.broadcasts import Cursors
from ..runtime.delivery import is_broadcast
from ..runtime.erased_ids import note_erased
from ..runtime.rows import all_kept, instance_of
from ..runtime.unit_of_work import RequestRefused, UnitOfWork
from ..stores.interface import Store
from ..stores.values import ANY_SAGA, EARLY, ENDED, GONE, Kept, Row
from .audit_trail import audit_trail, record
from .family import Messages, events_of, family_of
from .key_cleanup import drop_keys


def erase(root: Key, actor: str, sagas: Mapping[str, SagaVersions], unit: UnitOfWork) -> int:
    """Fill the commit, and give the number of instances it removes. Raises `RequestRefused`."""
    store = unit.store
    # Read first, so that erasures take turns. Two at once would each spare the events they share.
    trail = audit_trail(store)
    # Also before the search for children, as a kept spawn may become a child at any moment.
    kept = list(all_kept(store))
    family = family_of(store, root)
    for member in family.values():
        _require_finished(member.row, is_child=member.row.key != root)
    messages = Messages(root, family)
    rows = [member.row for member in family.values()]
    kept += all_kept(store)
    if any(_is_undelivered(store, it, messages, sagas, rows) for it in dict.fromkeys(kept)):
        raise RequestRefused(
            "An event for it or a child has yet to be delivered. Let a worker run first."
        )
    if not rows:
        return 0

    events = events_of(store, family.values(), messages)
    needed = _needed_by_others(store, events, family)
    unit.batch.removed += [replace(row, revision=row.revision + 1) for row in rows]
    unit.batch.emptied = sorted(events - needed)
    drop_keys(unit, rows)
    # A child's saga may be one that this runner lacks.
    transactions = [it for it in family if it[0] not in sagas or sagas[it[0]].latest.saga.entity]
    note_erased(unit, transactions, (trail.version if trail else 0) + 1)
    detail = (
        f"Saga {root[0]!r}. Instances removed: {len(rows)}. "
        f"Events emptied: {len(events - needed)}. Events left for others: {len(needed)}."
    )
    record(unit, trail, actor, "erase", detail)
    # This takes any earlier copies out of the runner's cache, which keeps none that has ended.
    unit.load([key for key in family if key[0] in sagas], fresh=True)
    return len(rows)


def _require_finished(row: Row, *, is_child: bool) -> None:
    instance = instance_of(row)
    if row.status == EARLY and not row.held:
        return  # It has only rejected its start.
    if row.status == EARLY:
        why = "has not started, and holds events that wait for its start"
    elif row.status not in (*ENDED, GONE):
        why = f"is {row.status}. Let it complete, or cancel it"
    elif not instance.is_done:
        why = "has commands to send or inputs to apply. Let a worker run first"
    else:
        return
    raise RequestRefused(f"Its child {row.saga!r} {row.id!r} {why}." if is_child else f"It {why}.")


def _is_undelivered(
    store: Store, kept: Kept, messages: Messages, sagas: Mapping[str, SagaVersions], rows: list[Row]
) -> bool:
    if is_addressed(kept.event):
        return kept.event in messages
    return any(
        _may_reach(store, kept, sagas.get(name), [row for row in rows if row.saga == name])
        for name in {row.saga for row in rows if kept.saga in (row.saga, ANY_SAGA)}
    )


def _may_reach(store: Store, kept: Kept, saga: SagaVersions | None, rows: list[Row]) -> bool:
    """Whether a kept event is for one of a saga's rows, or this runner cannot tell."""
    if saga is None:
        return True
    try:
        routes = route(saga, decode(saga.events, kept.event))
    except UnreadableError:
        return True
    ids = {each.key[1] for each in routes}
    for broadcast in filter(is_broadcast, routes):  # One under way notes where it has got to.
        cursor = Cursors(store, saga.name).of(kept, broadcast)
        ids |= {cursor.after, *cursor.passed}
    keys = {each.subscription for each in routes if each.subscription}
    return any(
        row.id in ids or (keys and keys & read_progress(row.progress).subscriptions.keys())
        for row in rows
    )


def _needed_by_others(store: Store, events: set[Key], family: Collection[Key]) -> set[Key]:
    """The events that are kept for a worker, held for a key, or named by another instance."""
    # In this order, as an event that stops being kept is named in the same commit.
    needed = events & {each.event.key for each in all_kept(store)}
    for (event, row), entries in Counter(store.references(events)).items():
        # A key names an event as it holds it, and again as it forwards it.
        is_forwarded = row[1].startswith(KEY_PREFIX) and entries % 2 == 0
        if row not in family and not is_forwarded:
            needed.add(event)
    return needed
