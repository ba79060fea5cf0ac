"""An error as text that can be stored."""

from traceback import format_exception, format_exception_only
from typing import Literal, TypeAlias

from msgspec import Struct, field

from ..model.errors import reraise_if_interrupt

Side: TypeAlias = Literal["input", "timer", "routing", "command"]

REFUSAL = "Failure"
"""The `kind` of the fault of a handler that returned `Failure`."""
_LONGEST = 16_000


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


def printable(text: str, limit: int = _LONGEST) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
