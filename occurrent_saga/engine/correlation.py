"""Which events are new, and which instances of a saga each is for."""

from collections.abc import Iterable, Iterator
from urllib.parse import quote

from ..model.events import Event, Key
from ..model.ids import digest
from .faults import describe
from .inputs import EventArrived, EventRejected
from .messages import MAX_ID_BYTES, Message, checked_id
from .registry import SagaVersions


def first_arrivals(messages: Iterable[Message], seen: set[Key]) -> Iterator[bool]:
    """For each event, whether its source and id are new. It adds them to `seen`."""
    for message in messages:
        key = message.event.key
        yield key not in seen
        seen.add(key)


def route(saga: SagaVersions, message: Message) -> list[tuple[str, EventArrived | EventRejected]]:
    """The id of each instance that an event is for, with the input to give it.

    If a correlator raises, that is a stand-in instance, which keeps the event and is parked.
    """
    chosen = {}
    try:
        for version, compiled in saga.versions.items():
            id = compiled.saga.correlate(message.value, message.metadata)
            if id is None:
                continue
            if compiled.saga.routing.per_event:
                id = _id_from(message.event)
            else:
                id = checked_id(id, "An instance's id")
            if len(saga.versions) == 1:
                return [(id, EventArrived(message))]
            chosen[version] = id
    except Exception as error:
        return [unroutable(message.event, message.name, error)]
    return [
        (id, EventArrived(message, frozenset(v for v in chosen if chosen[v] == id)))
        for id in dict.fromkeys(chosen.values())
    ]


def unroutable(event: Event, name: str, error: Exception) -> tuple[str, EventRejected]:
    rejected = EventRejected(event, "routing", describe(error, subject=name), error)
    return f"unrouted:{_id_from(event)}", rejected


def _id_from(event: Event) -> str:
    id = f"{quote(event.source, safe='')}/{quote(event.id, safe='')}".removeprefix("/")
    return id if len(id) < MAX_ID_BYTES // 2 else digest(*event.key)
