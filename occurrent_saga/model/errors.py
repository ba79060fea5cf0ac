"""Every error that the library raises on purpose."""

from inspect import getargvalues
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

_LONGEST_CHAIN = 10


class SagaError(Exception):
    """The base of all our errors."""


class DefinitionError(SagaError):
    """A saga, or a runner's set of sagas and handlers, is wrong. `problems` lists every cause."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class ReleaseError(DefinitionError):
    """This code would strand instances that are in the store."""


class ReactionError(SagaError):
    """A saga's function returned, or asked for, something that it must not.

    Examples are `None` or a bare command in place of a list, and a command outside `commands=`.
    """


class EncodingError(SagaError, ValueError):
    """A value would not read back as it was written, or is past a limit."""


class UnreadableError(SagaError):
    """Something stored cannot be read or run by this code."""


class StoreError(SagaError):
    """The store is busy, full, unreachable or not ours. Never counted against a saga."""


class ConflictError(StoreError):
    """Another writer came first, so nothing of this batch was stored."""


class ParkedError(SagaError):
    """What a caller waits for cannot happen until an operator steps in."""


def reraise_if_interrupt(error: BaseException) -> None:
    """Raise again what a signal handler raised, such as a job's timeout, if that caused `error`.

    It strikes in whatever code happens to run, so it must not be taken for that code's fault.
    """
    cause: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if cause is None:
            return
        if any(_is_signal_handler(frame) for frame, _ in walk_tb(cause.__traceback__)):
            raise cause
        cause = cause.__context__


def _is_signal_handler(frame: FrameType) -> bool:
    """Python gives a signal handler two arguments: a number, and the frame it interrupted."""
    spec = getargvalues(frame)
    arguments = [spec.locals.get(name) for name in spec.args]
    if spec.varargs and isinstance(rest := spec.locals.get(spec.varargs), tuple):
        arguments += rest
    return any(
        isinstance(number, int) and type(place) is FrameType
        for number, place in pairwise(arguments)
    )
