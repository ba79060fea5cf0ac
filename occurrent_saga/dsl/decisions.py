"""What an operator can say of a call whose outcome is not known."""

from collections.abc import Iterator

from ..model.features import Action


def decisions(what: str, *, undoing: bool, has_undo: bool, winding_down: bool) -> Iterator[Action]:
    """For a step or an item, which `what` names."""
    undone = f"Counts {what} as reversed."
    if undoing and not has_undo:
        yield Action("succeeded", "I have undone it by other means", undone)
    elif undoing:
        yield Action("succeeded", "The undo took effect", undone)
        yield Action("no-effect", "The undo had no effect", f"Calls the undo of {what} again.")
    else:
        yield Action("succeeded", "It took effect", f"Counts {what} as done.")
        failed = f"Counts {what} as failed, and undoes the calls that took effect."
        yield Action("no-effect", "It had no effect", failed)
        if not winding_down:
            again = f"Counts the call as never made, and calls {what} again."
            yield Action("call-again", "No effect, call again", f"{again} Its key stays the same.")


def may_lead_to_undos(decision: Action, winding_down: bool) -> bool:
    """Whether the run may be winding down after this decision."""
    return winding_down or decision.name == "no-effect"
