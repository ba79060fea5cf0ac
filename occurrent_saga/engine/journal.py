"""An instance's journal: everything that happened to it, in order, from position 1.

Waiting inputs and unsent commands are read from it by position, so neither list is ever rewritten.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias
from uuid import UUID

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from ..codec import Serializer
from ..model.effects import (
    CancelTimeout,
    Effect,
    Issue,
    Publish,
    Spawn,
    StartTimeout,
    StartTimeoutAt,
    Subscribe,
    Unsubscribe,
    Withdraw,
)
from ..model.errors import EncodingError
from ..model.events import Event
from ..model.inputs import Metadata, SagaId
from ..model.moments import EARLIEST, LATEST, MICROSECOND, to_micros, to_moment
from ..model.storage import stored_name
from ..model.text import plain, to_json
from .faults import Fault, Side
from .messages import Timing, checked_headers, checked_id, metadata_of

UNREAD: Any = object()
"""Stands for a value that is still only text."""

ABSENT = Raw()
_LONGEST_LANE = 200


StoredKey: TypeAlias = str | int | tuple[str] | None
"""A timer's key. A UUID is its text, alone in a tuple."""


def stored_key(key: SagaId | None) -> StoredKey:
    if isinstance(key, UUID):
        return (str(key),)
    return plain(key) if isinstance(key, str) else key


def key_of(stored: StoredKey) -> SagaId | None:
    return UUID(stored[0]) if isinstance(stored, tuple) else stored


def timer_id(name: str, key: StoredKey) -> str:
    """What a timer is listed under."""
    return name if key is None else checked_id(f"{name}[{key_of(key)}]", "A timer's name and key")


class StoredSpawn(Struct, frozen=True, gc=False, omit_defaults=True):
    saga: str
    start: Raw
    spawn: str
    """Identifies this effect."""
    id: str | None = None
    detached: bool = False


class StoredEffect(Struct, frozen=True, gc=False, omit_defaults=True):
    """Of the fields that are named after a kind of effect, it has one."""

    issue: Raw = ABSENT
    target: str | None = None
    request_id: str | None = None
    headers: dict[str, str] | None = None
    cancel: str = ""
    arm: str = ""
    due: int = 0
    after: int | None = None
    lane: str = ""
    withdraw: Raw = ABSENT
    """Holds a command as its `value`, or the names of some `classes`."""
    publish: Raw = ABSENT
    subscribe: tuple[str, ...] = ()
    """Holds topics, as does `unsubscribe`."""
    unsubscribe: tuple[str, ...] = ()
    key: StoredKey = None
    """Of a timer or a subscription."""
    spawn: StoredSpawn | None = None

    def effect(
        self,
        read: Callable[[Any], Any],
        read_event: Callable[[Any], Any],
        read_start: Callable[[str, Any], Any],
        type_of: Callable[[Sequence[str]], Any],
    ) -> Effect:
        """The functions read a command, an event, a saga's start, and the type that topics name."""
        if self.issue:
            return Issue(
                read(json.decode(self.issue)),
                target=self.target,
                request_id=self.request_id,
                headers=self.headers,
                lane=self.lane or None,
            )
        if self.withdraw:
            what = json.decode(self.withdraw)
            return Withdraw(
                " | ".join(what["classes"]) if "classes" in what else read(what["value"])
            )
        if self.publish:
            return Publish(read_event(json.decode(self.publish)))
        if spawn := self.spawn:
            start = read_start(spawn.saga, json.decode(spawn.start))
            return Spawn(spawn.saga, start, id=spawn.id, detached=spawn.detached)
        if topics := self.subscribe or self.unsubscribe:
            return (Subscribe if self.subscribe else Unsubscribe)(type_of(topics), str(self.key))
        key = key_of(self.key)
        if self.cancel:
            return CancelTimeout(self.cancel, key=key)
        if self.after is None:
            return StartTimeoutAt(self.arm, to_moment(self.due), key=key)
        return StartTimeout(self.arm, self.after * MICROSECOND, key=key)


def stored_issue(issue: Issue, command: str) -> StoredEffect:
    target = issue.target
    request_id = issue.request_id
    headers = issue.headers
    if target is None and request_id is None and headers is None and issue.lane is None:
        return StoredEffect(Raw(command))
    return StoredEffect(
        Raw(command),
        None if target is None else checked_id(target, "A command's target"),
        None if request_id is None else checked_id(request_id, "A command's request_id"),
        None if headers is None else json.decode(checked_headers(headers)),
        lane="" if issue.lane is None else _checked_lane(issue.lane),
    )


def stored_withdraw(effect: Withdraw, serializer: Serializer) -> StoredEffect:
    if classes := effect.classes:
        return _withdrawing(classes)
    value = Raw(serializer.write(effect.what, learn=True)[0])
    return StoredEffect(withdraw=Raw(to_json({"value": value})))


@lru_cache(maxsize=1024)
def _withdrawing(classes: tuple[type, ...]) -> StoredEffect:
    return StoredEffect(withdraw=Raw(to_json({"classes": list(map(stored_name, classes))})))


def _checked_lane(lane: object) -> str:
    name = checked_id(lane, "A command's lane")
    if len(name.encode()) > _LONGEST_LANE:
        raise EncodingError(f"A command's lane must have 1 to {_LONGEST_LANE} bytes.")
    return name


@lru_cache(maxsize=1024, typed=True)
def stored_cancel(name: str) -> StoredEffect:
    return StoredEffect(cancel=checked_id(name, "A timer's name"))


def stored_timer(effect: StartTimeout | StartTimeoutAt, now: int) -> StoredEffect:
    name = stored_cancel(effect.name).cancel
    if isinstance(effect, StartTimeout):
        after = effect.after // MICROSECOND
        stored = StoredEffect(arm=name, due=now + after, after=after)
    else:
        stored = StoredEffect(arm=name, due=to_micros(effect.at))
    if not EARLIEST <= stored.due <= LATEST:
        raise ValueError(f"Timer {name!r} would be due outside the years 1 to 9999.")
    return stored if effect.key is None else replace(stored, key=stored_key(effect.key))


Fate: TypeAlias = Literal["sent", "failed", "withdrawn", "skipped", "dropped", "requeued"]
"""A command is `failed` when its saga is told so, `skipped` or `dropped` by an operator's skip or
cancel, and `requeued` when a migration writes it anew."""


class Departure(Struct, frozen=True, gc=False, array_like=True):
    """What became of the command that has this position and number."""

    position: int
    number: int
    second: int
    """Since 1970."""
    unsent: tuple[Fate, bool] | None = None
    """None if it was sent. Otherwise its fate, and whether an attempt may have had its effect."""


class _Entry(Struct, frozen=True, gc=False, omit_defaults=True, tag_field="kind", tag=str.lower):
    at: int


class InputEntry(_Entry, frozen=True):
    """An entry about an input. An event of the log is only named, and any other is held here."""

    input: Raw = ABSENT
    meta: Event | None = None
    """All but the body, which is `input`."""
    call: Timing | None = None
    """Of the call that gave this input."""


class Applied(InputEntry, frozen=True):
    effects: Sequence[StoredEffect] = ()
    state: Raw = ABSENT
    step: str | None = None
    timer: str | None = None
    """The one whose firing is the input."""
    branch: tuple[int, str] | None = None
    """The position and label, in the outline, of the step's branch that was taken."""
    run: int = 0
    """If the input restarted the instance: how many runs it had had."""
    summary: bool = False
    """Whether `state` is only a summary."""
    departures: Sequence[Departure] = ()
    """Of commands of earlier entries."""
    failure: str | None = None
    """If it ended the instance with a `Failure` as its result: that value, as brief text."""


class Migrated(Applied, frozen=True):
    """Its input has no content, and only passes metadata on to the timers that it arms."""


class Requeued(InputEntry, frozen=True):
    """An unsent command, written again by a migration, with the cause that makes its key."""

    effects: Sequence[StoredEffect] = ()
    number: int = 0
    """Among the commands of that cause."""


class Waiting(InputEntry, frozen=True):
    """The input must wait its turn."""

    in_doubt: bool = False
    """It came just before the start, and an operator must say whether it belongs after it."""


class Early(InputEntry, frozen=True):
    """The event came before the start, or before its key had a holder, and is held."""


class Unapplied(InputEntry, frozen=True):
    """The held event belongs before the start, and is never applied."""


class Ignored(InputEntry, frozen=True):
    """The instance's version does not take the event."""


class Late(InputEntry, frozen=True):
    """The input came after the end, or after the wait for it, and nothing answers it."""


class Rejected(InputEntry, frozen=True):
    """The saga's `reject` turned the event down."""

    reason: str = ""


class Forwarded(InputEntry, frozen=True):
    """In a key's journal: the held event went to the key's holder."""


class Withdrawn(_Entry, frozen=True):
    """These commands get no further attempt."""

    effects: Sequence[StoredEffect]
    uncertain: bool = False
    """An earlier attempt may have had its effect."""


class Departed(_Entry, frozen=True):
    """Many commands have left their lanes since an input was last applied."""

    departures: Sequence[Departure]


class Postponed(_Entry, frozen=True):
    """A handler answered `RetryAfter`."""

    command: str
    """Its stored name."""
    until: int
    call: Timing


class Failed(_Entry, frozen=True):
    """An attempt at a call. An error of a class that it has had before is stored in brief."""

    trouble: Fault
    step: str | None = None
    call: Timing | None = None


class Parked(_Entry, frozen=True):
    trouble: Fault
    side: Side = "command"


class Audit(_Entry, frozen=True):
    audit: dict[str, str]
    """The operator's `actor`, `action` and `detail`."""
    about: tuple[int, ...] = ()
    """The position of the input that was retried or skipped, or that and number of the command."""


class Ended(_Entry, frozen=True):
    """A saga's instance for one event is done, and is only kept for its audit entries."""


JournalEntry: TypeAlias = (
    Applied
    | Migrated
    | Requeued
    | Waiting
    | Early
    | Unapplied
    | Ignored
    | Late
    | Rejected
    | Forwarded
    | Withdrawn
    | Departed
    | Postponed
    | Failed
    | Parked
    | Audit
    | Ended
)


class Outgoing(Struct, frozen=True, gc=False):
    """A command in the journal."""

    position: int
    number: int
    """Among the commands of its cause."""
    effect: StoredEffect
    cause: Metadata
    command: Any = UNREAD
    """Kept only if no handler can change it. Any other is read anew for each attempt."""
    kind: str = ""
    """Of call, if that is known without reading the command."""


class StoredEntry(Struct, frozen=True, gc=False):
    """An entry at its position. To store it, keep `text`, and `event` if that is `logged`."""

    position: int
    parsed: JournalEntry | None
    """It may be left out to save memory. Read `entry`."""
    text: str
    event: Event | None = None
    """The input that it is about."""
    logged: bool = False
    """Whether that is an event of the log."""
    commands: Sequence[Outgoing] = ()

    @property
    def entry(self) -> JournalEntry:
        """What `text` holds."""
        return self.parsed or _decode_entry(self.text)

    @property
    def size(self) -> int:
        """The length of its text and its event's body."""
        return len(self.text) + (len(self.event.body) if self.event else 0)


History: TypeAlias = Mapping[int, StoredEntry | None]
"""Entries of one instance, by position. None stands for one that the store no longer has."""

_decode_entry: Callable[[str], JournalEntry] = json.Decoder(JournalEntry).decode


def read_entry(position: int, text: str, event: Event | None) -> StoredEntry:
    """`event` is the event of the log that it was stored with, if there was one."""
    entry = _decode_entry(text)
    logged = event is not None
    if isinstance(entry, InputEntry) and entry.meta:
        event = replace(entry.meta, body=str(entry.input, "utf-8"))
    commands = []
    if event and isinstance(entry, Applied | Requeued):
        issues = [effect for effect in entry.effects if effect.issue]
        cause = metadata_of(event)
        first = entry.number if isinstance(entry, Requeued) else 0
        commands = [Outgoing(position, *numbered, cause) for numbered in enumerate(issues, first)]
    return StoredEntry(position, entry, text, event, logged, commands)
