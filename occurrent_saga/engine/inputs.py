"""Everything that can happen to an instance, as one closed union."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from typing import Any, TypeAlias

from attrs import field, frozen
from msgspec import Struct

from ..codec import UnknownFields
from ..model.events import Event, Key
from ..model.handlers import Context, Handler
from ..model.inputs import Decision
from ..model.saga import HasSteps
from .faults import Fault, Side
from .journal import Outgoing
from .messages import Message
from .registry import CompiledSaga


class EventArrived(Struct, frozen=True, gc=False):
    """An event, or a signal, for this instance."""

    message: Message
    versions: frozenset[int] | None = None
    """The versions of the saga that chose this instance, if there are several."""


class EventRejected(Struct, frozen=True):
    """An event could not be routed, or what follows from it could not be stored. Park on it."""

    event: Event
    side: Side
    fault: Fault


class AddressedArrived(Struct, frozen=True, gc=False):
    """A parent spawns or cancels this instance, or one of its children has ended."""

    message: Message
    start: Message | None = None
    """For a spawn: the input that starts the child."""
    fault: Fault | None = None
    """Why it cannot be applied."""


class DropHeld(Struct, frozen=True):
    """For a key's row, or an id that has not started: hold these events no longer."""

    events: frozenset[Key]


class KeyUnheld(Struct, frozen=True, gc=False):
    """For a key's row: keep this event, as no instance holds its key."""

    message: Message


class HolderChanged(Struct, frozen=True, gc=False):
    """For a key's row: the instance with this id has the key now. Empty if none has."""

    holder: str


class ForwardHeld(Struct, frozen=True, gc=False):
    """For a key's row: let go of the first event that it keeps."""


class TimerDue(Struct, frozen=True, gc=False):
    """Fire the earliest timer, if it is due by `until`."""

    until: int
    in_a_row: int = 0
    """How many of this instance's timers the caller has fired while its clock stood still."""


class Proceed(Struct, frozen=True, gc=False):
    """Apply the inputs that wait, and give the next call to make.

    The caller must have no call under way for this instance, and nobody else may either.
    """

    calls: bool = True
    """If false, only apply inputs. That is safe at any time."""
    reconcile: bool = False
    """Whether the call may be a question to the saga's reconciler."""
    lane: str | None = None
    """Only give a call of this lane, which need only have none under way. "" is the default one."""


class WorkerDied(Struct, frozen=True, gc=False):
    """The worker that had this instance is gone."""

    repeatable: bool
    """Whether it would have made the next call without storing the intent first."""
    lane: str = ""


class Unstorable(Struct, frozen=True, gc=False):
    """The store refuses what the next timer or waiting input leads to. Park on it."""

    side: Side
    fault: Fault


class Call(Struct, frozen=True):
    """A call for the runner to make: `handler.fn(command, context())`."""

    key: Key
    compiled: CompiledSaga
    handler: Handler
    command: Any
    outgoing: Outgoing
    attempt: int
    """With `outgoing`, it tells a late outcome from that of the current call."""
    kind: str
    """Each kind of call has its share of the workers."""
    needs_intent: bool = False
    """Whether `CallStarting` must be stored before the call is made."""
    unknown_fields: UnknownFields | None = None
    reconciles: bool = False
    """It asks a reconciler, and its command is the `Uncertainty`."""

    @property
    def lane(self) -> str:
        """The command's lane. "" is the default lane."""
        return self.outgoing.effect.lane

    def context(self) -> Context:
        """What to give the handler, besides the command."""
        outgoing = self.outgoing
        saga, saga_id = self.key
        return Context(
            saga, saga_id, self.attempt, outgoing.cause, outgoing.number, outgoing.effect
        )


class CallStarting(Struct, frozen=True):
    """Record the intent to make a call. It is refused if the call is no longer wanted."""

    call: Call


class Ending(Enum):
    """How a call ended, in a `CallEnded`."""

    DONE = auto()
    REFUSED = auto()
    """The handler returned `Failure`."""
    RAISED = auto()
    STORE_FAULT = auto()
    """It raised a `StoreError`, which alone must not park the instance."""
    UNUSABLE = auto()
    """It returned something that cannot be used. Asking again would not help."""
    UNWRAPPED_EVENT = auto()
    """It returned an event outside a `Reply`."""
    RETRY_AFTER = auto()
    """It returned `RetryAfter`."""
    INTERRUPTED = auto()
    """The runner was interrupted, and does not know how far the call got."""
    NOT_STARTED = auto()
    POSTPONED = auto()
    """Not started either, and to be tried a little later."""


class CallEnded(Struct, frozen=True, gc=False):
    """A call's outcome. `returned` and `raised` make one."""

    call: Call
    ending: Ending
    started: int = 0
    replies: Sequence[Message] = ()
    fault: Fault | None = None
    decision: Decision | None = None
    """A reconciler's."""
    under_way_at: int = 0
    """For a reconciler's: when the runner last saw the uncertain call running."""
    retry_at: int = 0
    """After `RetryAfter`."""


class RetryRequest(Struct, frozen=True):
    """An operator asks to try again what parked the instance, as in `Admin.retry`."""

    actor: str
    only_safe: bool = False
    """Leave alone what rests on a doubt: a call that may have happened, or an early event."""


class SkipRequest(Struct, frozen=True):
    """An operator asks to drop what parked the instance, as in `Admin.skip`."""

    actor: str


class CancelRequest(Struct, frozen=True):
    """An operator asks to end the instance, as in `Admin.cancel`."""

    actor: str


class ResolveRequest(Struct, frozen=True):
    """An operator decides an uncertain call, as in `Admin.resolve`."""

    actor: str
    decision: Decision
    action: str = "resolve"
    """What the audit record calls it."""
    item: int | str | None = None


@frozen
class Snapshot:
    """What a migration can change of an instance: its `state`, `timers` and unsent `commands`.

    The commands keep their idempotency keys. A transaction's queued call is made anew from its
    `Run`, so change `state.entity` and `state.finished`, and leave `commands` alone. A migration
    that would make a run repeat or skip a step is refused. A stateless saga has nothing to migrate:
    keep its old version until its commands have left.
    """

    saga_id: str
    state: Any
    timers: Mapping[str, datetime] = field(hash=False)
    commands: tuple[Any, ...] = ()

    def rename_step(self, old: str, new: str) -> "Snapshot":
        """The same instance of a flow or transaction, with its timers, after a step's renaming."""

        def renamed(value: Any) -> Any:
            return value.renamed(old, new) if isinstance(value, HasSteps) else value

        def timer(name: str) -> str:
            is_its = f"{name}:".startswith(f"step:{old}:")
            return name.replace(f"step:{old}", f"step:{new}", 1) if is_its else name

        timers = {timer(name): due for name, due in self.timers.items()}
        return Snapshot(
            self.saga_id, renamed(self.state), timers, tuple(map(renamed, self.commands))
        )


class MigrateRequest(Struct, frozen=True):
    """An operator asks to move the instance to another version, as in `Admin.migrate`."""

    actor: str
    to_version: int
    fn: Callable[[Snapshot], Snapshot]


Request: TypeAlias = RetryRequest | SkipRequest | CancelRequest | ResolveRequest | MigrateRequest
Input: TypeAlias = (
    EventArrived
    | EventRejected
    | AddressedArrived
    | DropHeld
    | KeyUnheld
    | HolderChanged
    | ForwardHeld
    | TimerDue
    | Proceed
    | WorkerDied
    | Unstorable
    | CallStarting
    | CallEnded
    | Request
)
