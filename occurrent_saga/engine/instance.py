"""An instance as a frozen value. Its size does not grow with its history.

Times are microseconds since 1970. Where a field has another `name`, that is its key when stored.
"""

from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Struct, field, json
from msgspec.structs import replace

from ..codec import UnknownFields
from ..model.features import Action
from ..model.history import EventHistory
from ..model.moments import FOREVER
from ..model.text import to_json
from .faults import Fault, Side
from .journal import UNREAD

EMPTY: Mapping[Any, Any] = MappingProxyType({})
_LONGEST_REQUIREMENTS = 600
"""Bytes. Stores put the text in an index, where PostgreSQL has room for little more."""


class Timer(Struct, frozen=True, gc=False, array_like=True):
    """An armed timer, with what it inherits from the input that armed it."""

    due: int
    source: str
    cause: str
    correlation: str | None
    headers: str | None


class Progress(Struct, frozen=True, gc=False, omit_defaults=True):
    """Where an instance stands with its inputs, timers, commands and operators."""

    ended: bool = False
    received: int = field(default=0, name="heard")
    """How many inputs it has applied, timers aside."""
    timers: Mapping[str, Timer] = EMPTY
    troubles: Mapping[Side, Fault] = EMPTY
    """What parked it: at most one on the side "command", and at most one on another."""
    has_unknown_fields: bool = field(default=False, name="foreign")
    """Its state holds fields that the code which last wrote it did not know."""
    audited: bool = False

    has_early: bool = field(default=False, name="early")
    """Its journal holds events that wait for its start."""
    waiting: int = 0
    """How many inputs wait their turn, from journal position `inbox`."""
    inbox: int = 0
    order_in_doubt: bool = False
    """The first of them is an early event that an operator has been asked about."""

    unsent: int = 0
    """How many commands are yet to leave, from number `sent` of journal position `outbox`."""
    outbox: int = 0
    sent: int = 0
    call: str = ""
    """The kind of call that the first of them needs. The fields down to `errors` are about it."""
    attempts: int = 0
    retry_at: int | None = None
    maybe_sent: bool = False
    """An attempt may have had its effect, though `attempts` does not count it."""
    calling: bool = False
    """A call that must not be repeated has begun, and its outcome is not known."""
    deaths: int = 0
    """How many workers have died while they had it."""
    watched: bool = False
    """A call that is suspected of those deaths has begun, and its outcome is not known."""
    errors: tuple[str, ...] = ()
    """The classes of error whose tracebacks its journal has."""

    attention: str | None = None
    """Why its state asks for an operator. The fields below are about that."""
    actions: tuple[Action, ...] = ()
    uncertain_since: int = field(default=0, name="doubted_at")
    under_way_at: int = 0
    """A later time at which the uncertain call was seen to be still running."""
    uncertain_key: str = field(default="", name="review_key")
    reconcile_at: int | None = field(default=None, name="review_at")
    reconciled: int = field(default=0, name="reviews")
    """How often the reconciler has been asked about that key."""
    winding_down: bool = False


class Requirements(Struct, frozen=True, gc=False, array_like=True, cache_hash=True):
    """What code must have to run an instance. Many instances have the same."""

    version: int = 0
    """Of the saga that it runs on, as is `fingerprint`. 0 until it has started."""
    fingerprint: str = ""
    edition: int = 0
    """The newest release that has written it."""
    state_type: str = ""
    timers: tuple[str, ...] | None = ()
    """None if they were too many to list, as with `commands`."""
    commands: tuple[str, ...] | None = ()
    """The stored names of all unsent commands, and perhaps of some that have left."""


class EarlierEvents(Struct, frozen=True, gc=False):
    """The `count` events that an instance had received when its journal had `version` entries."""

    events: EventHistory
    count: int
    version: int


class InstanceState(Struct, frozen=True, gc=False):
    """`InstanceState(id)` is one to which nothing has happened yet."""

    id: str
    version: int = 0
    """The position of its last journal entry."""
    step: str = ""
    text: str | None = None
    """Its saga's state as JSON."""
    progress: Progress = Progress()
    requirements: Requirements = Requirements()
    needs: int = 0
    """The edition that it waits for, as older code could not run it."""
    held: int = 0
    """How many events came before its start, and have not been applied."""

    # These only save work, and are never stored.
    state: Any = UNREAD
    unknown_fields: UnknownFields | None = None
    earlier: EarlierEvents | None = None

    @property
    def started(self) -> bool:
        return self.requirements.version > 0

    @property
    def is_done(self) -> bool:
        """Whether it has ended, and its last command has left."""
        return self.progress.ended and not self.progress.unsent

    @property
    def is_parked(self) -> bool:
        return bool(self.progress.troubles or self.progress.attention)

    @property
    def due(self) -> int | None:
        """When its next timer fires. Those of a parked instance stand still."""
        progress = self.progress
        if progress.troubles or not progress.timers:
            return None
        due = FOREVER
        for timer in progress.timers.values():
            if timer.due < due:
                due = timer.due
        return due

    @property
    def work(self) -> tuple[Literal["inputs", "call", "reconcile"], int | None] | None:
        """What `Proceed` would do, and from when. A time of None means at once."""
        progress = self.progress
        if progress.waiting and not progress.troubles:
            return "inputs", None
        if progress.unsent and "command" not in progress.troubles:
            return "call", progress.retry_at
        if progress.reconcile_at is not None and not progress.troubles:
            return "reconcile", progress.reconcile_at if progress.reconciled else None
        return None

    def without_state(self) -> "InstanceState":
        """With a state that is read anew from its text, as code that was given it may change it."""
        return replace(self, state=UNREAD, unknown_fields=None)

    def without_commands(self) -> "InstanceState":
        progress = at_command(self.progress, 0, 0, 0, "")
        return replace(self, progress=progress)


def at_command(progress: Progress, unsent: int, position: int, number: int, call: str) -> Progress:
    """With another command as the first unsent one."""
    progress = replace(progress, unsent=unsent, outbox=position, sent=number, call=call)
    if progress.attempts or progress.calling or progress.deaths or progress.maybe_sent:
        progress = replace(
            progress, attempts=0, maybe_sent=False, calling=False, deaths=0, watched=False
        )
    if progress.errors or progress.retry_at is not None:
        progress = replace(progress, errors=(), retry_at=None)
    return progress


@lru_cache(maxsize=1024)
def write_requirements(requirements: Requirements) -> str:
    text = to_json(requirements)
    if len(text) > _LONGEST_REQUIREMENTS:
        text = to_json(replace(requirements, timers=None, commands=None))
    return text.decode()


read_progress = json.Decoder(Progress).decode
read_requirements = lru_cache(maxsize=1024)(json.Decoder(Requirements).decode)


def dump_instance(instance: InstanceState) -> str:
    """As JSON, for a runner of your own to store."""
    saved = replace(instance, state=None, unknown_fields=None, earlier=None)
    return to_json(saved).decode()


def load_instance(text: str) -> InstanceState:
    data = json.decode(text)
    data["progress"] = read_progress(to_json(data["progress"]))
    data["requirements"] = read_requirements(to_json(data["requirements"]))
    return InstanceState(**data).without_state()
