"""Which events are new, and which instances of a saga each is for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias
from urllib.parse import quote

from msgspec import Struct

from ..model.events import Event, Key
from ..model.ids import digest
from .faults import describe
from .inputs import AddressedArrived, EventArrived, EventRejected
from .keys import row_id
from .messages import MAX_ID_BYTES, Message, checked_id
from .registry import SagaVersions
from .relatives import addressee
from .subscriptions import subscription_of


def first_arrivals(messages: Iterable[Message], seen: set[Key]) -> Iterator[bool]:
    """For each event, whether its source and id are new. It adds them to `seen`."""
    for message in messages:
        key = message.event.key
        yield key not in seen
        seen.add(key)


class Route(Struct, gc=False):
    """An instance that an event is for, and the input to give it."""

    key: Key
    input: EventArrived | EventRejected | AddressedArrived
    subscription: str = ""
    """If given, the event is for whoever holds it, and `key` is that of the key's row."""


Routes: TypeAlias = tuple[Route, ...]


def route(saga: SagaVersions, message: Message) -> Routes:
    """If a correlator raises, the event goes to a stand-in instance, which it parks."""
    if message.to:
        if message.to != saga.name:
            return ()
        addressed_to, input = addressee(saga, message)
        return (Route((saga.name, addressed_to), input),)
    chosen = {}
    subscriptions: tuple[str, ...] = ()
    try:
        for version, compiled in saga.versions.items():
            id = compiled.saga.correlate(message.value, message.metadata)
            if id is None:
                for topic, key in compiled.saga.keys_of(message.value, message.metadata):
                    subscriptions += (subscription_of(topic, checked_id(key, "An event's key")),)
                continue
            if compiled.saga.routing.per_event:
                id = _id_from(message.event)
            else:
                id = checked_id(id, "An instance's id")
            if len(saga.versions) == 1:
                return (Route((saga.name, id), EventArrived(message)),)
            chosen[version] = id
    except Exception as error:
        return (unroutable(saga, message.event, message.name, error),)
    return (*_by_instance(saga, message, chosen), *_by_key(saga, message, subscriptions))


def _by_key(saga: SagaVersions, message: Message, subscriptions: Sequence[str]) -> Iterator[Route]:
    for subscription in dict.fromkeys(subscriptions):
        yield Route((saga.name, row_id(subscription)), EventArrived(message), subscription)


def _by_instance(saga: SagaVersions, message: Message, chosen: dict[int, str]) -> Routes:
    """Versions of a saga may choose different instances for one event."""
    routes = []
    for id in dict.fromkeys(chosen.values()):
        versions = frozenset(version for version in chosen if chosen[version] == id)
        routes.append(Route((saga.name, id), EventArrived(message, versions)))
    return tuple(routes)


def unroutable(saga: SagaVersions, event: Event, name: str, error: Exception) -> Route:
    rejected = EventRejected(event, "routing", describe(error, subject=name))
    return Route((saga.name, f"unrouted:{_id_from(event)}"), rejected)


def _id_from(event: Event) -> str:
    id = f"{quote(event.source, safe='')}/{quote(event.id, safe='')}".removeprefix("/")
    return id if len(id) < MAX_ID_BYTES // 2 else digest(*event.key)
