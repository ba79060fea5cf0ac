"""The moves of a script that are not themselves inputs or outcomes."""

from typing import Any

from attrs import field, frozen

from ..model.inputs import Envelope, SagaId
from ..model.saga import Saga
from ..model.text import ShortRepr, id_text
from .system import name_of


def _saga_name(saga: Saga | str | None) -> str | None:
    return None if saga is None else name_of(saga)


def _id(id: SagaId | None) -> str | None:
    return None if id is None else id_text(id)


@frozen(repr=False, slots=False)  # Quicker to build without slots, and each move needs one.
class To(ShortRepr):
    """An outcome, decision, signal, timeout or entity, for one of several that could take it.

    `item` is an item's index in an `each`, or a call's name in a `parallel`.
    """

    input: Any
    saga: str | None = field(default=None, kw_only=True, converter=_saga_name)
    saga_id: str | None = field(default=None, kw_only=True, converter=_id)
    item: int | str | None = field(default=None, kw_only=True)

    def matches(self, key: tuple[str, str]) -> bool:
        """Whether it may be for the instance with this saga and id."""
        return self.saga in (None, key[0]) and self.saga_id in (None, key[1])


@frozen
class Failing:
    """Commands of these classes fail from now on. With `arrives`, only the answer is lost."""

    classes: tuple[type, ...]
    arrives: bool = False


@frozen
class Recovered:
    """Commands of these classes succeed again."""

    classes: tuple[type, ...]


def event_of(move: Any) -> Any:
    return move.event if isinstance(move, Envelope) else move


def input_of(move: Any) -> Any:
    return move.input if isinstance(move, To) else move
