"""The optional features of a saga. The engine knows these, and none of the builders."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from attrs import field, frozen
from msgspec import Struct

from .effects import Transition
from .errors import ReactionError
from .handlers import Handler
from .history import EventHistory
from .inputs import Decision, Metadata, SagaId, Uncertainty
from .outline import Outline
from .storage import schema_of
from .types import ByType, event_classes

Correlator: TypeAlias = Callable[[Any], SagaId | None]
Reconciler: TypeAlias = Callable[[Uncertainty], Decision | Any]
ActionName: TypeAlias = Literal["retry", "skip", "cancel", "succeeded", "no-effect", "call-again"]

MANY = " (many)"
"""Ends the topic of keys that any number of instances may hold."""


@frozen(kw_only=True)
class ByKey:
    """Stands for a correlator: events of `cls` go to whoever has subscribed to their key."""

    cls: type
    keys: tuple[Correlator, ...]
    """Each gives a key of the event, or None."""
    many: bool = False

    def __call__(self, event: object) -> None:
        """It names no instance by itself."""

    @property
    def topic(self) -> str:
        """What subscriptions are stored under. The class's first name outlasts renaming."""
        schema = schema_of(self.cls)
        return (*schema.former, schema.name)[0] + (MANY if self.many else "")


@frozen(kw_only=True)
class Routing:
    """How events find their instances."""

    correlators: ByType[Correlator] = field(factory=ByType)
    filters: tuple[Callable[[Any, Metadata], bool], ...] = ()
    hold_early: timedelta | None = None
    per_event: bool = False
    """Each event gets an instance of its own, which is removed once its commands have left."""
    restartable: bool = False
    """A start event for a completed instance begins a new run of it."""

    @property
    def by_key(self) -> list[ByKey]:
        """The correlators that find an instance by key."""
        return [rule for rule in self.correlators.registered.values() if isinstance(rule, ByKey)]

    def topics_of(self, event_type: Any, saga: str) -> list[str]:
        """Those that a `Subscribe` or an `Unsubscribe` names."""
        topics = []
        for cls in event_classes(event_type):
            rule = self.correlators[cls]
            name = cls.__name__
            if not isinstance(rule, ByKey):
                raise ReactionError(
                    f"Saga {saga!r} finds no {name} by key, so it cannot subscribe to one. "
                    f"Add .correlate_by({name}, ...)."
                )
            if rule.cls is not cls:
                raise ReactionError(
                    f"Saga {saga!r} has one key for every {rule.cls.__name__}. Subscribe to that "
                    f"class, or add .correlate_by({name}, ...)."
                )
            topics.append(rule.topic)
        return topics


@frozen(kw_only=True)
class EventMemory:
    """The state holds the events received. They are in the journal, so are not saved with it."""

    detach: Callable[[Any], object]
    """Gives what to save of a state: a small, immutable value that many instances share."""
    attach: Callable[[Any, EventHistory, int], Any]
    """Gives the state, from what was saved, the events and their number."""
    events: Callable[[Any], EventHistory]


@frozen(kw_only=True)
class Summaries:
    """A state can be too large to store after every input.

    A summary is then stored, and the state is rebuilt by replaying the inputs since it was last
    stored whole. So for those inputs, `on_input` must call none of the user's functions.
    """

    summarise: Callable[[Any, Any, Any], object | None]
    """Takes the state before, the input and the state after. None means "store it whole"."""


@frozen(kw_only=True)
class OwnHandlers:
    """The saga carries the handlers of its commands, and uses none of the runner's."""

    name_of: Callable[[Any], str]
    """Gives a command's key in `by_name`."""
    by_name: Mapping[str, Handler]
    describe: Callable[[Any], str] = lambda command: type(command).__name__
    """Gives the words for a command in messages and logs. They hold none of its values."""
    limit_of: Callable[[str], str] = str
    """Handlers whose keys give the same share their `concurrency` and `rate`."""


@frozen(kw_only=True)
class Entity:
    """An instance is begun from a value, by `Runner.begin`, and not from an event."""

    check: Callable[[Any], object]
    """Raises if an instance cannot begin from this value."""
    id_prefix: str
    first: Any = Any
    """The type of the value that it begins from, if that is declared."""
    outputs: Mapping[tuple[str, str], Any] = field(factory=dict)
    """The declared type of what each call gives, by its step and, in a `parallel`, its name."""


@frozen(kw_only=True)
class LateInputs:
    """Events and signals of these types are answered even after the end."""

    types: tuple[type, ...]
    react: Callable[[Any, Any, Metadata, bool], Transition]
    """As `Saga.on_input`. Its state is still terminal, and it arms no timer."""


class Action(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Something that an operator can ask of an instance, and what would follow."""

    name: ActionName
    label: str
    consequence: str
    version: int = 0
    """That of the timeline's entry which has the input or command that it is about, or 0."""


@frozen(kw_only=True)
class Attention:
    """A state with a call that an operator, or the reconciler, must decide."""

    reason: str
    uncertainties: tuple[Uncertainty, ...]
    """At least one. The engine fills in their `version` and `since`."""
    actions: tuple[Action, ...]
    """The decisions and retries that the saga would act on."""
    parks: bool = True
    """False while other calls go on. Only the `reason` is then recorded, for operators to find."""


@frozen(kw_only=True)
class Supervision:
    """A state can ask for an operator, and has a say in what operators do to it."""

    attention: Callable[[Any], Attention | None]
    is_winding_down: Callable[[Any], bool]
    """Whether `CancelRequested` would add nothing."""
    migrated_commands: Callable[[Any, Any, tuple[Any, ...], Outline], tuple[Any, ...]]
    """Gives the commands to send after a migration, or raises to refuse it. It is given the state
    before and after, the unsent commands and the old outline."""
    drops_untried: Callable[[Any], bool] = lambda command: False
    """Whether a command gets no first attempt once its instance is winding down. The saga is given
    a certain `CommandFailed` for it."""
    later_calls: Callable[[Any, Sequence[Any]], Iterable[str]] = lambda state, inputs: ()
    """For a state that is winding down: the words for each call that it has yet to issue, if it is
    given these inputs and then every call succeeds."""
    reconciler: Reconciler | None = None
    settle: timedelta = timedelta(0)
    """How long a call may still take effect after it was last seen under way."""
