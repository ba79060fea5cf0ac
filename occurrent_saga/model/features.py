"""The optional features of a saga. The engine knows these, and none of the builders."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, TypeAlias
from uuid import UUID

from attrs import field, frozen
from msgspec import Struct
from returns.result import Result

from .effects import Transition
from .handlers import Handler
from .history import EventHistory
from .inputs import Decision, Metadata, Uncertainty
from .outline import Outline
from .types import ByType

SagaId: TypeAlias = str | int | UUID
Correlator: TypeAlias = Callable[[Any], SagaId | None]
Reconciler: TypeAlias = Callable[[Uncertainty], Decision | Any]
ActionName: TypeAlias = Literal["retry", "skip", "cancel", "succeeded", "no-effect"]


@frozen(kw_only=True)
class Routing:
    """How events find their instances."""

    correlators: ByType[Correlator] = field(factory=ByType)
    filters: tuple[Callable[[Any, Metadata], bool], ...] = ()
    hold_early: timedelta | None = None
    per_event: bool = False
    """Each event gets an instance of its own, which is removed once its commands have left."""


@frozen(kw_only=True)
class EventMemory:
    """The state holds the events received. They are in the journal, so are not saved with it."""

    detach: Callable[[Any], object]
    """Gives what to save of a state: a small, immutable value that many instances share."""
    attach: Callable[[Any, EventHistory, int], Any]
    """Gives the state, from what was saved, the events and their number."""
    events: Callable[[Any], EventHistory]


@frozen(kw_only=True)
class OwnHandlers:
    """The saga carries the handlers of its commands, and uses none of the runner's."""

    name_of: Callable[[Any], str]
    """Gives a command's key in `by_name`."""
    by_name: Mapping[str, Handler]
    limit_of: Callable[[str], str] = str
    """Handlers whose keys give the same share their `concurrency` and `rate`."""


@frozen(kw_only=True)
class Entity:
    """An instance is begun from a value, by `Runner.begin`, and ends with a result."""

    check: Callable[[Any], object]
    """Raises if an instance cannot begin from this value."""
    id_prefix: str
    result: Callable[[Any], Result[Any, str]]


@frozen(kw_only=True)
class LateInputs:
    """Events and signals of these types are answered even after the end."""

    types: tuple[type, ...]
    react: Callable[[Any, Any, Metadata, bool], Transition]
    """As `Saga.on_input`. Its state is still terminal, and it arms no timer."""


class Action(Struct, frozen=True, array_like=True):
    """Something that an operator can ask of an instance, and what would follow."""

    name: ActionName
    label: str
    consequence: str


@frozen(kw_only=True)
class Attention:
    """A state that calls nothing until an operator, or the reconciler, decides."""

    reason: str
    uncertainty: Uncertainty
    """The engine fills in its `version` and `since`."""
    actions: tuple[Action, ...]
    """The decisions and retries that the saga would act on."""


@frozen(kw_only=True)
class Supervision:
    """A state can ask for an operator, and has a say in what operators do to it."""

    attention: Callable[[Any], Attention | None]
    is_winding_down: Callable[[Any], bool]
    """Whether `CancelRequested` would add nothing."""
    migrated_commands: Callable[[Any, Any, tuple[Any, ...], Outline], tuple[Any, ...]]
    """Gives the commands to send after a migration, or raises to refuse it. It is given the state
    before and after, the unsent commands and the old outline."""
    reconciler: Reconciler | None = None
    settle: timedelta = timedelta(0)
    """How long a call may still take effect after it was last seen under way."""
