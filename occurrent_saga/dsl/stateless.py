"""The stateless builder: one event gives commands, and nothing is remembered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeAlias, overload

from attrs import evolve, frozen
from typing_extensions import TypeForm

from ..model.effects import Issue, Transition, UntimedEffect
from ..model.features import Routing
from ..model.inputs import Metadata
from ..model.saga import C, E, Saga
from ..model.types import ByType
from .builder import (
    LISTS,
    UNDECLARED,
    EventBuilder,
    EventReaction,
    T,
    duplicate_problems,
    each_class,
    event_branch,
)

_Item: TypeAlias = C | Issue[C] | UntimedEffect
Answer: TypeAlias = _Item[C] | Sequence[_Item[C]] | Iterator[_Item[C]] | None


@frozen(kw_only=True)
class StatelessBuilder(EventBuilder[E, None, C]):
    """What `stateless` gives. Each method returns a new builder, and `build` gives the `Saga`."""

    _reactions: tuple[tuple[type, EventReaction], ...] = ()

    @overload
    def on(self, cls: TypeForm[T], reaction: Callable[[T], Answer[C]]) -> Self: ...
    @overload
    def on(
        self,
        cls: TypeForm[T],
        reaction: Callable[[T, Metadata], Answer[C]],
        *,
        with_metadata: Literal[True],
    ) -> Self: ...
    def on(self, cls: Any, reaction: Callable[..., Any], *, with_metadata: bool = False) -> Self:
        """Answer an event with None, one command, or a list, tuple or generator of them.

        They are sent in order. The function is `fn(event)`, or with `with_metadata` `fn(event,
        metadata)`.
        """
        reactions = (*self._reactions, *each_class(cls, EventReaction(reaction, with_metadata)))
        return evolve(self._declaring(cls), reactions=reactions)

    def _named_types(self) -> Iterable[type]:
        return (cls for cls, _ in self._reactions)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if not self._reactions:
            yield "reacts to nothing. Add .on(...)."
        yield from duplicate_problems(self._named_types(), lambda cls: f"on({cls.__name__})")
        for cls, reaction in self._reactions:
            yield from reaction.problems(f"on({cls.__name__})")

    def _routing(self) -> Routing:
        starts = tuple(self._named_types())
        filters = self._filters
        # An event that only `events=` names must not wait for a start that can never come.
        if not all(issubclass(cls, starts) for cls in self._events):
            filters = (lambda event, _: isinstance(event, starts), *filters)
        return Routing(filters=filters, per_event=True)

    def _assemble(self) -> Saga[E, None, C]:
        reactions = ByType(self._reactions)
        branches = ByType((cls, event_branch(cls, "on", "end")) for cls in self._named_types())

        def on_start(event: object, metadata: Metadata, reacting: bool) -> Transition[None, C]:
            reaction = reactions[type(event)]
            given = reaction.call(event, metadata) if reaction and reacting else None
            if isinstance(given, set | frozenset):
                remedy = "of commands, which has no order. Return a list."
                raise self._bad_reaction(event, None, given, remedy)
            if type(given) not in LISTS and not isinstance(given, Iterator):
                given = () if given is None else (given,)
            effects = tuple(self._issue(command, event) for command in given or ())
            return Transition(None, effects, branches[type(event)])

        return self._saga(
            self._named_types(),
            {"kind": "stateless", "branches": tuple(branches.registered.values())},
            initial=None,
            on_start=on_start,
            on_input=lambda *_: Transition(None),
            is_terminal=lambda _: True,
        )


def stateless(
    name: str,
    *,
    version: int = 1,
    events: TypeForm[E] = UNDECLARED,
    commands: TypeForm[C] = UNDECLARED,
) -> StatelessBuilder[E, C]:
    """Begin a saga that maps each event to commands, with no correlation and no state."""
    return StatelessBuilder(
        name=name,
        version=version,
        events=events,
        commands=commands,
        parametrised=(events, commands),
    )
