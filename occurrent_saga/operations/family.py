"""Finding an instance's children at any depth, and the events that belong to any of them."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from attrs import frozen
from msgspec import json

from ..engine.children import FROM_A_CHILD
from ..engine.effects import published_id
from ..engine.instance import read_progress
from ..engine.journal import Applied, StoredEntry, read_entry
from ..engine.keys import row_id
from ..engine.messages import FROM_A_PARENT, FROM_A_SAGA, Addressed, is_addressed
from ..model.events import Event, Key
from ..model.handlers import command_id_of
from ..model.text import to_json
from ..runtime.rows import scan
from ..stores.interface import Store
from ..stores.values import GONE, VISIBLE, Query, Row, Span
from .paging import logged_events


@frozen
class Member:
    """An instance of a family, with its journal. That is empty if it has been pruned."""

    row: Row
    journal: Sequence[StoredEntry]

    def inputs(self, source: str) -> list[Event]:
        """Its inputs from one source that are held in the journal, and not in the log."""
        events = (stored.event for stored in self.journal if not stored.logged)
        return [event for event in events if event and event.source == source]


def family_of(store: Store, root: Key) -> dict[Key, Member]:
    """The instance and its descendants, parents first. They may outlast the instance's own row."""
    family = _members(store, store.load([root]))
    parents = [root]
    while parents:
        children = _members(store, list(_naming_as_parent(store, parents)))
        children |= _restarted_children(store, [family[key] for key in parents if key in family])
        parents = [key for key in children if key not in family]
        family = family | {key: children[key] for key in parents}
    return family


def _members(store: Store, rows: Sequence[Row]) -> dict[Key, Member]:
    journals = store.journal([Span(row.saga, row.id, row.born, 1, row.version) for row in rows])
    return {
        row.key: Member(row, [read_entry(each.position, each.doc, each.event) for each in entries])
        for row, entries in zip(rows, journals, strict=True)
    }


def _naming_as_parent(store: Store, parents: Collection[Key]) -> Iterator[Row]:
    """The children of these instances, found by a scan, as a parent's journal may be pruned."""
    for saga, group in groupby(sorted(parents), itemgetter(0)):
        keys = set(group)
        # The stored field begins with the saga and the id. Several parents share only the saga.
        start = next(iter(keys)) if len(keys) == 1 else (saga,)
        text = f'"parent":{to_json(start).decode().removesuffix("]")},'
        for row in scan(store, Query(statuses=(*VISIBLE, GONE), progress_contains=text)):
            parent = read_progress(row.progress).parent
            if parent and (parent.saga, parent.id) in keys:
                yield row


def _restarted_children(store: Store, parents: Sequence[Member]) -> dict[Key, Member]:
    """The children that have begun another run, and so no longer name their parent.

    The parent's journal names them in a `ChildEnded`. The child's journal must confirm that, since
    a spawn that found its id in use also gives a `ChildEnded`, which names an unrelated instance.
    """
    spawns: dict[Key, set[str]] = {}
    for parent in parents:
        for event in parent.inputs(FROM_A_CHILD):
            ended = json.decode(event.body)["$value"]
            spawns.setdefault((ended["saga"], ended["saga_id"]), set()).add(event.id)
    restarted = [row for row in store.load(list(spawns)) if read_progress(row.progress).run]
    return {
        key: child
        for key, child in _members(store, restarted).items()
        if any(start.id in spawns[key] for start in child.inputs(FROM_A_PARENT))
    }


class Messages:
    """Recognises what a family's members told their parents and children, or were told by them."""

    def __init__(self, root: Key, family: dict[Key, Member]) -> None:
        self._keys = {root, *family}
        self._spawns = {
            start.id for member in family.values() for start in member.inputs(FROM_A_PARENT)
        }
        parents = (read_progress(member.row.progress).parent for member in family.values())
        self._spawns |= {parent.spawn for parent in parents if parent}

    def __contains__(self, event: Event) -> bool:
        if not is_addressed(event):
            return False
        parent = json.decode(event.body, type=Addressed).parent
        return (parent.saga, parent.id) in self._keys or parent.spawn in self._spawns


def events_of(store: Store, family: Collection[Member], messages: Messages) -> set[Key]:
    """The events of the log that belong to a family.

    Its journals name those that it received. Those that it published, the replies to its commands,
    and the messages between its parents and children are found by their ids or correlation ids.
    """
    received = set()
    derived = set()
    published = set()
    commands = set()
    correlations = set()
    for member in family:
        key = member.row.key
        for stored in member.journal:
            if (cause := stored.event) is None:
                continue
            correlations.add(cause.correlation or cause.id)
            if stored.logged:
                received.add(cause.key)
            for command in stored.commands:
                own_id = command.effect.request_id
                commands.add(own_id or command_id_of(*key, command.cause, command.number))
            effects = stored.entry.effects if isinstance(stored.entry, Applied) else ()
            for number, body in enumerate(effect.publish for effect in effects if effect.publish):
                derived.add((FROM_A_SAGA, published_id(key, cause.key, number)))
                published.add((cause.id, str(body, "utf-8")))
    following = {
        event.key
        for correlation in correlations
        for event in logged_events(store, correlation=correlation)
        if event in messages
        or event.causation in commands
        # One that was published in an envelope with an id of its own.
        or (event.source != FROM_A_SAGA and (event.causation, event.body) in published)
    }
    return received | following | store.seen(list(derived)) | _forwarded(store, family)


def _forwarded(store: Store, family: Collection[Member]) -> set[Key]:
    """The events that waited for a key which the family took.

    The key's journal still names them after the instance's own has been pruned.
    """
    holders = {member.row.key for member in family}
    keys = [
        (member.row.saga, row_id(subscription))
        for member in family
        for subscription, many in read_progress(member.row.progress).subscriptions.items()
        if not many
    ]
    rows = [
        it for it in store.load(keys) if (it.saga, read_progress(it.progress).holder) in holders
    ]
    journals = (key.journal for key in _members(store, rows).values())
    return {it.event.key for journal in journals for it in journal if it.event}
