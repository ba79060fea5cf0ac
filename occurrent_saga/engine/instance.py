"""An instance as a frozen value. Its size does not grow with its history.

Times are microseconds since 1970. Where a field has another `name`, that is its key when stored.
"""

from bisect import bisect_right
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, Literal, TypeVar

from msgspec import Struct, field, json
from msgspec.structs import replace

from ..codec import UnknownFields
from ..model.features import Action
from ..model.history import EventHistory
from ..model.ids import digest
from ..model.moments import FOREVER
from ..model.text import to_json
from .faults import REFUSAL, Fault
from .journal import UNREAD, Departure, StoredKey
from .messages import Parent

EMPTY: Mapping[Any, Any] = MappingProxyType({})
_LONGEST_REQUIREMENTS = 600
"""Bytes. Stores put the text in an index, where PostgreSQL has room for little more."""


class Timer(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """An armed timer, with what it inherits from the input that armed it."""

    due: int
    source: str
    cause: str
    correlation: str | None
    headers: str | None
    name: str = ""
    """Only given along with a `key`. Any other timer is listed under its name."""
    key: StoredKey = None


class Lane(Struct, frozen=True, gc=False, omit_defaults=True):
    """Commands that leave one at a time, in order."""

    unsent: int = 0
    """How many commands are yet to leave, from number `sent` of journal position `outbox`."""
    outbox: int = 0
    sent: int = 0
    call: str = ""
    """The kind of call that the first command needs. Fields up to `withdrawn` are about it too."""
    attempts: int = 0
    retry_at: int | None = None
    maybe_sent: bool = False
    """An attempt may have had its effect, though `attempts` does not count it."""
    calling: bool = False
    """A call that must not be repeated has begun, and its outcome is not known."""
    deaths: int = 0
    """How many workers have died while they had claimed the command."""
    watched: bool = False
    """A call that is suspected of those deaths has begun, and its outcome is not known."""
    errors: tuple[str, ...] = ()
    """The classes of the command's errors whose tracebacks are in the journal."""
    failure: Fault | None = None
    """Its last error, in brief."""
    withdrawn: bool = False
    """It gets no further attempt. Only its worker knows whether one is under way, and drops it."""
    dropped: tuple[tuple[int, int], ...] = ()
    """The positions and numbers of later commands that are withdrawn, and not counted as unsent."""

    @property
    def may_have_happened(self) -> bool:
        """Whether an attempt at the first command may have had its effect."""
        failed = any(kind != REFUSAL for kind in self.errors) if self.errors else self.attempts > 0
        return failed or self.maybe_sent or self.calling or self.watched

    @property
    def queue(self) -> str:
        """The kind of call that a worker must be able to make. Any can drop a withdrawn command."""
        return "" if self.withdrawn else self.call


NO_COMMANDS = Lane()
L = TypeVar("L", bound=Lane)


class Progress(Lane, frozen=True):
    """Where an instance stands with its inputs, timers and operators, and its default lane."""

    ended: bool = False
    received: int = field(default=0, name="heard")
    """How many inputs it has applied, timers aside."""
    timers: Mapping[str, Timer] = EMPTY
    timer_names: tuple[str, ...] = ()
    """Only given once a timer has had a key. As they may be many, they are kept earliest first."""
    troubles: Mapping[str, Fault] = EMPTY
    """What parked it: one fault for each lane, under `side_of(lane)`, and at most one other."""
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

    lanes: Mapping[str, Lane] = EMPTY
    """The named lanes that have unsent commands."""
    departures: tuple[Departure, ...] = field(default=(), name="left")
    """What became of its latest commands, until a journal entry has that."""

    doubt: str | None = None
    """Why the outcome of a call is not known, while other calls go on and so it is not parked."""
    attention: str | None = None
    """Why its state asks for an operator. The fields below are about that."""
    actions: tuple[Action, ...] = ()
    uncertain_since: int = field(default=0, name="doubted_at")
    under_way_at: int = 0
    """A later time at which the uncertain call was seen to be still running."""
    uncertain_key: str = field(default="", name="review_key")
    reconcile_at: int | None = field(default=None, name="review_at")
    reconciled: int = field(default=0, name="reviews")
    """How often the reconciler has been asked. It is asked about each uncertain call in turn."""
    other_doubts: int = 0
    """How many calls are uncertain besides the one with `uncertain_key`."""
    winding_down: bool = False

    run: int = 0
    """How often it has been restarted."""
    run_start: int = 0
    """If it has been: the journal position of the latest start."""
    barriers: tuple[int, ...] = ()
    """The positions of the restarts before which commands are unsent. Later commands wait."""

    subscriptions: Mapping[str, bool] = EMPTY
    """Those that it holds, each with whether many instances may."""
    holder: str = ""
    """In a key's row: the id of the instance that took it last."""

    parent: Parent | None = None
    reported: bool = False
    """Whether its parent has been told of its end."""
    cancelled: bool = False
    failed: bool = False
    """Whether it has ended with a `Failure` as its result."""
    children: int = 0
    """How many live children it would cancel. They were spawned from journal position `spawned`."""
    spawned: int = 0

    snapshot: int = 0
    """For a saga with `Summaries`: the journal position of the last state that was stored whole."""
    summarised: bool = False
    """Whether its text is only a summary."""

    def is_open(self, name: str, lane: Lane) -> bool:
        """Whether a lane is neither parked nor behind an earlier run."""
        is_behind = self.barriers and lane.outbox >= self.barriers[0]
        return not (is_behind or side_of(name) in self.troubles)


class Requirements(
    Struct, frozen=True, gc=False, array_like=True, cache_hash=True, omit_defaults=True
):
    """What code must have to run an instance. Many instances have the same."""

    version: int = 0
    """Of the saga that it runs on, as is `fingerprint`. 0 until it has started."""
    fingerprint: str = ""
    edition: int = 0
    """The newest release that has written it."""
    state_type: str = ""
    """The stored name of its state's class. It makes a release check sample each class apart."""
    timers: tuple[str, ...] | None = ()
    """None if they were too many to list, as with `commands`."""
    commands: tuple[str, ...] | None = ()
    """The stored names of all unsent commands, and perhaps of some that have left."""
    topics: tuple[str, ...] = ()
    """Those of its subscriptions."""


class EarlierEvents(Struct, frozen=True, gc=False):
    """The `count` events that an instance had received when its journal had `version` entries."""

    events: EventHistory
    count: int
    version: int


class EarlierState(Struct, frozen=True, gc=False):
    """The state that a summary stood for when the journal had `version` entries."""

    state: Any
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
    earlier: EarlierEvents | EarlierState | None = None

    @property
    def started(self) -> bool:
        """Whether a start event has been applied."""
        return self.requirements.version > 0

    @property
    def is_done(self) -> bool:
        """Whether it has ended, and has nothing left to send or to apply."""
        progress = self.progress
        return progress.ended and not (progress.unsent or progress.lanes or progress.waiting)

    @property
    def lanes(self) -> dict[str, Lane]:
        """Those that have unsent commands. The default lane's name is empty."""
        progress = self.progress
        return {"": progress, **progress.lanes} if progress.unsent else dict(progress.lanes)

    @property
    def unsent(self) -> int:
        """How many commands are yet to leave, in all lanes."""
        return sum(lane.unsent for lane in self.lanes.values())

    @property
    def retry_at(self) -> int | None:
        """The earliest time at which a command is to be tried again."""
        times = (lane.retry_at for lane in self.lanes.values() if lane.retry_at is not None)
        return min(times, default=None)

    @property
    def etag(self) -> str:
        """Unlike `version`, it also changes when a command leaves, or a call of one is begun."""
        lanes = [(name, it.unsent, it.may_have_happened) for name, it in self.lanes.items()]
        return digest(self.version, lanes)[:8]

    @property
    def is_parked(self) -> bool:
        """Whether it needs an operator."""
        return bool(self.progress.troubles or self.progress.attention)

    @property
    def due(self) -> int | None:
        """When its next timer fires. Those of a parked instance stand still."""
        progress = self.progress
        if progress.troubles or not progress.timers:
            return None
        if progress.timer_names:
            return next(iter(progress.timers.values())).due
        due = FOREVER
        for timer in progress.timers.values():
            if timer.due < due:
                due = timer.due
        return due

    def next_work(
        self,
    ) -> tuple[Literal["inputs", "call", "reconcile", "lanes"], int | None] | None:
        """What comes next, and from when; None means at once. Named lanes count last."""
        progress = self.progress
        if progress.waiting and not progress.troubles:
            return "inputs", None
        if progress.unsent and (
            not (progress.troubles or progress.barriers) or progress.is_open("", progress)
        ):
            return "call", progress.retry_at
        if progress.reconcile_at is not None and not progress.troubles:
            return "reconcile", progress.reconcile_at if progress.reconciled else None
        if progress.lanes and (open_lanes := self.open_lanes()):
            retries = [lane.retry_at for lane in open_lanes.values() if lane.retry_at is not None]
            return "lanes", min(retries, default=None)
        return None

    @property
    def ready_at(self) -> int | None:
        """When `Proceed()` next has something to do, in any lane. 0 means at once."""
        if self.progress.waiting and not self.progress.troubles:
            return 0
        return min((lane.retry_at or 0 for lane in self.open_lanes().values()), default=None)

    def open_lanes(self) -> dict[str, Lane]:
        """Those whose first command may leave."""
        return {
            name: lane for name, lane in self.lanes.items() if self.progress.is_open(name, lane)
        }

    def without_state(self) -> "InstanceState":
        """With a state that is read anew from its text, as code that was given it may change it."""
        earlier = self.earlier
        # No function of the user's is given a state that has a summary.
        if self.progress.summarised and self.state is not UNREAD and not self.unknown_fields:
            earlier = EarlierState(self.state, self.version)
        return replace(self, state=UNREAD, unknown_fields=None, earlier=earlier)

    def without_commands(self) -> "InstanceState":
        """A copy with no unsent commands."""
        progress = replace(
            self.progress, unsent=0, outbox=0, sent=0, call="", lanes=EMPTY, barriers=()
        )
        return replace(self, progress=untried(progress))


def side_of(lane: str) -> str:
    """The key in `Progress.troubles` of what parked a lane."""
    return f"command {lane}" if lane else "command"


def lane_of(side: str) -> str | None:
    """The reverse of `side_of`. None for a trouble that is not a command's."""
    kind, _, lane = side.partition(" ")
    return lane if kind == "command" else None


def with_lane(progress: Progress, name: str, lane: Lane) -> Progress:
    """`progress` with one lane replaced. The default lane is itself a `Progress`."""
    if isinstance(lane, Progress):
        progress = lane
    else:
        lanes = {**progress.lanes, name: lane}
        if not lane.unsent:
            del lanes[name]
        progress = replace(progress, lanes=lanes or EMPTY)
    if progress.barriers:
        heads = [it.outbox for it in (progress, *progress.lanes.values()) if it.unsent]
        passed = bisect_right(progress.barriers, min(heads, default=FOREVER))
        progress = replace(progress, barriers=progress.barriers[passed:])
    return progress


def at_command(lane: L, unsent: int, position: int, number: int, call: str) -> L:
    """The lane with another command first."""
    return untried(replace(lane, unsent=unsent, outbox=position, sent=number, call=call))


def untried(lane: L) -> L:
    """A lane that has gone on to another command, with no trace of the attempts at the last."""
    if lane.attempts or lane.calling or lane.deaths or lane.maybe_sent or lane.withdrawn:
        lane = replace(
            lane,
            attempts=0,
            maybe_sent=False,
            calling=False,
            deaths=0,
            watched=False,
            withdrawn=False,
        )
    if lane.errors or lane.retry_at is not None or lane.dropped:
        first = lane.outbox, lane.sent
        dropped = tuple([later for later in lane.dropped if later > first]) if lane.unsent else ()
        lane = replace(lane, errors=(), failure=None, retry_at=None, dropped=dropped)
    return lane


@lru_cache(maxsize=1024)
def write_requirements(requirements: Requirements) -> str:
    text = to_json(requirements)
    if len(text) > _LONGEST_REQUIREMENTS:
        text = to_json(
            replace(requirements, timers=None, commands=None, topics=requirements.topics[:3])
        )
    return text.decode()


read_progress = json.Decoder(Progress).decode
read_requirements = lru_cache(maxsize=1024)(json.Decoder(Requirements).decode)


def dump_instance(instance: InstanceState) -> str:
    """As JSON, for a runner of your own to store."""
    saved = replace(instance, state=None, unknown_fields=None, earlier=None)
    return to_json(saved).decode()


def load_instance(text: str) -> InstanceState:
    """The reverse of `dump_instance`."""
    data = json.decode(text)
    data["progress"] = read_progress(to_json(data["progress"]))
    data["requirements"] = read_requirements(to_json(data["requirements"]))
    return InstanceState(**data).without_state()
