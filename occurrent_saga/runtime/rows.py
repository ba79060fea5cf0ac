"""An instance as a store's row, and back."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from msgspec import DecodeError, json
from msgspec.structs import replace

from ..engine.change import Change, NeedHistory
from ..engine.instance import InstanceState, read_progress, read_requirements, write_requirements
from ..engine.journal import StoredEntry, read_entry
from ..engine.keys import KEY_PREFIX, SUBSCRIBER_PREFIX
from ..engine.messages import RESERVED_PREFIX
from ..engine.reading import compiled_for, received_events, state_of
from ..engine.registry import SagaVersions
from ..engine.step import query
from ..model.errors import UnreadableError
from ..model.events import Key
from ..model.history import EventHistory
from ..model.text import to_json
from ..stores.interface import EventLog, Instances, Listings
from ..stores.values import (
    ACTIVE,
    CANCELLED,
    COMPLETED,
    EARLY,
    ENDED,
    FAILED,
    GONE,
    IN_LANES,
    KEY,
    PARKED,
    RECONCILE,
    SUBSCRIBER,
    Entry,
    Kept,
    Query,
    Row,
    Span,
)
from .troubles import trouble_columns

T = TypeVar("T")

Ownership: TypeAlias = tuple[str | None, bool]
"""The `owner` and `repeatable` to give to a row."""
UNCLAIMED: Ownership = None, False

LARGEST_PAGE = 1000
_QUEUES = {"inputs": "", "reconcile": RECONCILE, "lanes": IN_LANES}


class RemovedError(UnreadableError):
    """An instance was pruned, or had done its work, between the reads of its row and journal."""


def instance_of(row: Row) -> InstanceState:
    return InstanceState(
        row.id,
        row.version,
        row.step,
        row.state,
        read_progress(row.progress),
        read_requirements(row.requirements),
        row.needs,
        row.held,
    )


def status_of(saga: SagaVersions, instance: InstanceState) -> str:
    progress = instance.progress
    if progress.troubles or progress.attention:
        return PARKED
    started = instance.requirements.version
    if progress.ended:
        if started:
            if saga.per_event and instance.is_done:
                return GONE
            return CANCELLED if progress.cancelled else FAILED if progress.failed else COMPLETED
        if instance.id.startswith(SUBSCRIBER_PREFIX):
            return SUBSCRIBER
        return KEY if instance.id.startswith(KEY_PREFIX) else GONE
    return ACTIVE if started or progress.waiting else EARLY


def is_spent(saga: SagaVersions, instance: InstanceState) -> bool:
    """Whether the row of an instance that has ended can go.

    That of a key goes with its last holder or event, and that for one event once its commands left.
    """
    if saga.per_event:
        return instance.is_done and not instance.progress.audited
    is_key = not instance.requirements.version and instance.id.startswith(RESERVED_PREFIX)
    return is_key and not (instance.progress.holder or instance.held)


def place_after(old: Row | None, has_worked: bool, turn: int) -> int:
    """A row's place in its queue. Only work that has been done sends it to the back."""
    return turn if has_worked or not old or old.delayed or old.ready is None else old.ready


def edition_needed(saga: SagaVersions, instance: InstanceState) -> int:
    """The `needs` of an instance's rows. 0 if this code can run it."""
    return instance.needs if instance.needs > saga.edition else 0


def row_of(
    saga: SagaVersions,
    before: InstanceState,
    instance: InstanceState,
    old: Row | None,
    now: int,
    turn: int,
    claim: Ownership | None,
) -> Row:
    """The row that follows `old`, which holds `before`. `turn` is the back of its queue."""
    owner, repeatable = claim or UNCLAIMED
    ready = None
    queue = ""
    delayed = False
    if work := instance.next_work():
        kind, due = work
        queue = instance.progress.queue if kind == "call" else _QUEUES[kind]
        delayed = due is not None
        has_worked = claim is not None and instance.progress is not before.progress
        ready = place_after(old, has_worked, turn) if due is None else due
    progress = to_json(instance.progress).decode()
    needs = instance.needs and edition_needed(saga, instance)
    if old is not None and old.version == instance.version:
        trouble, progressed = trouble_columns(old, before, instance, old.changed, now)
        return replace(
            old,
            revision=old.revision + 1,
            ready=ready,
            queue=queue,
            delayed=delayed,
            needs=needs,
            progress=progress,
            trouble=trouble,
            progressed=progressed,
            owner=owner,
            repeatable=repeatable,
        )
    changed = now
    # Late events that are only recorded must not put off its pruning.
    if old and instance.held > old.held and old.status in ENDED and progress == old.progress:
        changed = old.changed
    trouble, progressed = trouble_columns(old, before, instance, changed, now)
    return Row(
        saga.name,
        instance.id,
        old.born if old else now,
        old.revision + 1 if old else 1,
        instance.version,
        status_of(saga, instance),
        instance.step,
        write_requirements(instance.requirements),
        changed,
        instance.due if instance.progress.timers else None,
        instance.text,
        instance.held,
        ready,
        queue,
        delayed,
        needs,
        progress,
        trouble,
        progressed,
        owner,
        repeatable,
    )


def bare_row(key: Key, now: int, status: str) -> Row:
    """A new row that is not an instance."""
    return Row(
        *key,
        born=now,
        revision=1,
        version=0,
        status=status,
        step="",
        requirements="[]",
        changed=now,
        due=None,
        state=None,
        held=0,
        ready=None,
        queue="",
        delayed=False,
        needs=0,
        progress="{}",
        trouble=None,
        progressed=None,
        owner=None,
        repeatable=False,
    )


def history_of(span: Span, found: list[Entry]) -> dict[int, StoredEntry | None]:
    """An entry that the store lacks, or that cannot be parsed, is None."""
    history: dict[int, StoredEntry | None] = dict.fromkeys(range(span.first, span.last + 1))
    for entry in found:
        try:
            history[entry.position] = read_entry(entry.position, entry.doc, entry.event)
        except DecodeError:
            continue
    return history


def read(
    store: Instances,
    saga: Any,
    row: Row,
    function: Callable[[Change], T],
    instance: InstanceState | None = None,
) -> T:
    """Run one of the engine's reading functions on a row, with the history that it asks for.

    `saga` is the row's `SagaVersions`. It may be None, if the function reads no values.
    `instance` may be an earlier version of the row's.
    """
    instance = instance or instance_of(row)
    history: dict[int, StoredEntry | None] = {}
    while isinstance(answer := query(saga, instance, function, history), NeedHistory):
        last = min(max(answer.last, answer.first + 3 * len(history) + 3), row.version)
        span = Span(row.saga, row.id, row.born, answer.first, last)
        (page,) = store.journal([span])
        if len(page) <= last - span.first and store.load([row.key]) != [row]:
            raise RemovedError("This instance has been pruned, or has ended, since it was read.")
        history |= history_of(span, page)
    return answer


def state_in(
    store: Instances,
    saga: SagaVersions,
    instance: InstanceState,
    row: Row | None,
    events: EventHistory | None = None,
) -> Any:
    """A copy of an instance's state. Unless given, its `events` are fetched when first read.

    `row` is its row, if that is at hand. Raises `UnreadableError`.
    """

    def reading(function: Callable[[Change], T]) -> T:
        for found in [row] if row else store.load([(saga.name, instance.id)]):
            return read(store, saga, found, function, instance.without_state())
        raise UnreadableError("This instance has been pruned, or is not committed yet.")

    compiled = compiled_for(saga, instance)
    if instance.progress.summarised:
        return reading(lambda view: state_of(view, compiled))
    state = compiled.serializer.read(json.decode(instance.text or "null"))
    if memory := compiled.saga.memory:
        count = instance.progress.received
        events = events or EventHistory(
            [], count, lambda n: reading(lambda view: received_events(view, n))
        )
        return memory.attach(state, events, count)
    return state


def scan(store: Listings, query: Query, after: Key | None = None, page: int = 500) -> Iterator[Row]:
    while rows := store.select(query, page, after):
        yield from rows
        if len(rows) < page:
            return
        after = rows[-1].key
        page = min(page * 2, 5000)


def all_kept(store: EventLog) -> Iterator[Kept]:
    for saga in store.count_kept():
        after = 0
        while page := store.kept(saga, LARGEST_PAGE, after):
            yield from page
            after = page[-1].position
