"""Reporting a fault, with the code of a scenario that reproduces it."""

from collections.abc import Sequence
from datetime import timedelta
from inspect import currentframe
from traceback import walk_stack

from ...model.saga import Saga
from ..script import Fault
from ..simulation import Unsound
from ..values import source


def failure(saga: Saga, script: Sequence[object], fault: Fault) -> AssertionError:
    *given, last = script
    lines = [f"scenario({_variable(saga, 'saga')})"]
    if given:
        lines += [".given(", *(f"    {source(move)}," for move in given), ")"]
    lines += [f".{'after' if isinstance(last, timedelta) else 'when'}({source(last)})"]
    if not (isinstance(fault.kind, type) and issubclass(fault.kind, Exception)):
        lines += [f".then_holds({_variable(fault.kind, 'invariant')})"]
    elif issubclass(fault.kind, Unsound):
        lines += [".then_holds()"]
    code = "".join(f"    {line}\n" for line in lines)
    error = AssertionError(f"{fault}\n\nTo see it again, paste this into a test:\n\n(\n{code})")
    error.__cause__ = fault.__cause__
    return error


def _variable(value: object, default: str) -> str:
    """The name that the user's test has for a value."""
    own = getattr(value, "__name__", "")
    if own.isidentifier():
        return own
    for frame, _ in walk_stack(currentframe()):
        if not frame.f_globals.get("__name__", "").startswith(("occurrent_saga.", "hypothesis")):
            names = [*frame.f_globals.items(), *frame.f_locals.items()]
            return next((n for n, held in names if held is value and n.isidentifier()), default)
    return default
