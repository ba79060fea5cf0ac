"""Sentences that name the calls a request would lead to. It is tried out, and not stored."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ..engine.change import Change
from ..engine.inputs import CancelRequest, ResolveRequest
from ..engine.instance import read_progress
from ..engine.messages import Message
from ..engine.registry import Registry
from ..engine.relatives import addressee
from ..engine.trials import calls_to_come, try_out
from ..model.errors import UnreadableError
from ..model.events import Key
from ..model.features import Action
from ..model.inputs import Decision
from ..model.text import counted, listed, what_follows
from ..runtime.repository import Repository
from ..runtime.rows import read
from ..stores.interface import Store
from ..stores.values import Row

_MOST_CHILDREN = 100
_MOST_ENTRIES = 5000
"""Of all those children's journals together, as a trial takes time in line with them."""


def with_sentence(action: Action, sentence: str) -> Action:
    return replace(action, consequence=f"{action.consequence} {sentence}".rstrip())


def after_decision(repository: Repository, key: Key, decision: Decision, item: int | str) -> str:
    """For a decision about an item. Empty unless the run would then be winding down."""

    request = ResolveRequest("trial", decision, item=item)

    def sentence(view: Change) -> str:
        after = try_out(view, request, repository.now())
        if after and after.instance.progress.winding_down:
            return what_follows(calls_to_come(after))
        return ""

    if saga := repository.registry.sagas.get(key[0]):
        for row in repository.store.load([key]):
            with suppress(UnreadableError):
                return read(repository.store, saga, row, sentence)
    return ""


def cancel_in_children(store: Store, registry: Registry, parent: Row, now: int) -> str:
    """For the children that a parent's cancel reaches, at any depth, the nearest first."""
    if not read_progress(parent.progress).children:
        return ""
    trial = partial(try_out, input=CancelRequest("trial"), now=now)
    cancels = deque(_cancels_sent(read(store, registry[parent.saga], parent, trial)))
    calls = Counter[str]()
    entries_left = _MOST_ENTRIES
    parked = left_out = 0
    for _ in range(_MOST_CHILDREN):
        if not cancels:
            break
        if child := _cancelled_child(store, registry, cancels.popleft(), now, entries_left):
            entries_left -= child.after.instance.version
            calls.update(f"{name} in {child.after.saga.name}" for name in child.calls)
            cancels += _cancels_sent(child.after)
            parked += bool(child.after.instance.progress.troubles)
        else:
            left_out += 1
    return " ".join(_sentences(calls, parked, left_out + len(cancels)))


class _Child(NamedTuple):
    after: Change
    calls: list[str]
    """Empty if it was winding down already, as the cancel then adds none."""


def _cancelled_child(
    store: Store, registry: Registry, cancel: Message, now: int, most_entries: int
) -> _Child | None:
    """None if it has not started yet, is too large, or cannot be read by this code."""
    if not (saga := registry.sagas.get(cancel.value.saga)):
        return None
    id, input = addressee(saga, cancel)

    def trial(view: Change) -> _Child | None:
        if not (after := try_out(view, input, now)):
            return None
        is_changed = after.instance.version != view.instance.version
        return _Child(after, list(calls_to_come(after)) if is_changed else [])

    for row in store.load([(saga.name, id)]):
        with suppress(UnreadableError):
            return read(store, saga, row, trial) if row.version <= most_entries else None
    return None


def _cancels_sent(after: Change | None) -> list[Message]:
    """One for each child. A parent that ends as it winds down sends each of them two."""
    sent = (it for it in (after.replies if after else ()) if it.to and it.value.kind == "cancel")
    return list({message.value.parent.spawn: message for message in sent}.values())


def _sentences(calls: Counter[str], parked: int, left_out: int) -> Iterator[str]:
    if calls:
        yield f"In its children, if each call succeeds: {listed(calls.elements())}."
    elif not left_out:
        yield "Its children make no call."
    if parked:
        yield f"{counted(parked, 'child', 'children')} would stay parked until you retry."
    if left_out:
        yield (
            f"The calls of {counted(left_out, 'child', 'children')} are not named, "
            "as they are too many or too large, or these definitions cannot try them out."
        )
