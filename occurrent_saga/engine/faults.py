"""An error as text that can be stored."""

from traceback import format_exception, format_exception_only
from typing import Literal, TypeAlias

from msgspec import Struct, field

from ..model.errors import reraise_if_interrupt

Side: TypeAlias = Literal["input", "timer", "routing", "command"]

REFUSAL = "Failure"
"""The `kind` of the fault of a handler that returned `Failure`."""
_LONGEST = 16_000
_LONGEST_FAILURE = 1000
_PLAIN_NAMES = {
    "saga.Begun": "its start",
    "saga.RunStep": "a step",
    "saga.UndoStep": "an undo",
    "saga.RunItem": "a call",
    "saga.UndoItem": "an undo",
    "saga.StepSucceeded": "a step's outcome",
    "saga.StepUndone": "an undo's outcome",
    "saga.ItemSucceeded": "a call's outcome",
    "saga.ItemUndone": "an undo's outcome",
    "saga.CommandFailed": "a call's failure",
    "saga.ChildEnded": "a child's end",
    "saga.CancelRequested": "a cancel",
    "saga.RetryRequested": "a retry",
    "saga.Resolved": "a decision",
}


class Fault(Struct, frozen=True, gc=False):
    subject: str
    """The name of the event, timer or command at fault."""
    kind: str = field(name="class")
    """The name of the error's class."""
    error: str
    traceback: str

    @property
    def is_refusal(self) -> bool:
        """Whether a handler returned `Failure`, and so vouched that its call had no effect."""
        return self.kind == REFUSAL and not self.traceback


def describe(error: BaseException, subject: str) -> Fault:
    """An error that a signal handler raised is nobody's fault, and is raised again."""
    reraise_if_interrupt(error)
    return Fault(
        subject=subject,
        kind=type(error).__name__,
        error=printable("".join(format_exception_only(error)).strip()),
        traceback=printable("".join(format_exception(error))),
    )


def failure_text(value: object) -> str:
    """What a `Failure` holds, for operators. A `repr` leaves out the fields that are secret."""
    return printable(value if isinstance(value, str) else repr(value), _LONGEST_FAILURE)


def plain_name(stored: str) -> str:
    """For a message: the stored name of a user's class, or what one of the library's stands for."""
    return _PLAIN_NAMES.get(stored, stored)


def printable(text: str, limit: int = _LONGEST) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
