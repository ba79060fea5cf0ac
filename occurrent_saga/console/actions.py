"""Finding the instances that need an operator, and acting on them through `Admin`."""

import shlex
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from attrs import frozen
from msgspec import DecodeError, json
from msgspec.structs import replace
from returns.result import Failure, Result

from .. import (
    Action,
    Admin,
    Decision,
    FailedNoEffect,
    Instance,
    Reader,
    Run,
    Runner,
    Status,
    Succeeded,
)
from ..dsl.fan_out import ItemName
from ..dsl.items import decisions
from ..model.features import ActionName
from .formatting import RequestError
from .timeline import in_plain_words
from .transactions import UncertainCall, uncertain_calls
from .values import type_of

T = TypeVar("T")

DECISIONS = ("succeeded", "no-effect")
PROGRAM = ContextVar("program", default="occurrent-saga")
"""What an operator types to reach the command line."""
ITEMS_SHOWN = 20


@frozen
class Offer:
    """An action that an operator can take. A decision is about one uncertain `call`."""

    action: Action
    call: UncertainCall | None = None

    @property
    def item(self) -> ItemName | None:
        return self.call.item if self.call else None


def offers(reader: Reader, instance: Instance, limit: int | None = ITEMS_SHOWN) -> list[Offer]:
    """The instance's actions, with the decisions once for each of its first unknown items."""
    allowed = [
        replace(action, consequence=in_plain_words(action.consequence, instance))
        for action in reader.actions(instance.saga, instance.id)
    ]
    general = {action.name: action for action in allowed if action.name in DECISIONS}
    found = []
    for call in uncertain_calls(instance)[:limit]:
        own = (
            general.values()
            if call.item is None
            else decisions(call.name, undoing=call.undo, has_undo=True)
        )
        # An instance lists no decision for as long as other items are still being called.
        found += [Offer(action, call) for action in own if action.name in (general or DECISIONS)]
    return found + [Offer(action) for action in allowed if not (found and action.name in general)]


def command_line(action: Action, instance: Instance, item: ItemName | None = None) -> str:
    """The same request on the command line, ready to paste."""
    decides = action.name in DECISIONS
    names = [instance.saga, instance.id, *([action.name] if decides else [])]
    options = [] if item is None else ["--item", str(item)]
    options += ["--at-version", str(instance.version)]
    dashed = any(name.startswith("-") for name in names)
    rest = [*options, "--", *names] if dashed else [*names, *options]
    verb = "resolve" if decides else action.name
    return " ".join([PROGRAM.get(), verb, *map(_quoted, rest)])


def _quoted(word: str) -> str:
    """Quote a word for a shell. Unprintable characters become escapes inside $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = word.encode().decode("latin-1").encode("unicode_escape").decode()
    return "$'" + spelled.replace("'", r"\'") + "'"


def needing_attention(
    reader: Reader, saga: str | None = None, *, among: int | None = None, **filters: Any
) -> Iterator[Instance]:
    """Parked instances, then those with a failing command. `among` limits each of the two."""
    yield from reader.instances(saga, status=Status.PARKED, limit=among, **filters)
    delayed = reader.instances(saga, retrying=True, limit=among, **filters)
    yield from (instance for instance in delayed if instance.attempts)


def perform(
    runner: Runner,
    actor: str,
    action: ActionName,
    saga: str,
    id: str,
    version: int | None,
    entity: str = "",
    item: str | None = None,
) -> None:
    """Carry out an action. `entity` is JSON for the fields that a successful step changed."""
    admin = Admin(runner, actor=actor)
    if action in ("retry", "skip", "cancel"):
        unwrap_answer(getattr(admin, action)(saga, id, at_version=version))
        return
    assert version is not None
    instance = Reader(runner.store).instance(saga, id)
    call = call_to_decide(instance, item) if instance else None
    decision: Decision = FailedNoEffect()
    if action == "succeeded":
        # With nothing to resolve, Admin refuses the request, and gives the reason.
        changed = (
            _entity(runner, instance, call, entity)
            if instance and call and entity.strip()
            else None
        )
        decision = Succeeded(changed)
    named = call.item if call else item
    unwrap_answer(admin.resolve(saga, id, decision, at_version=version, item=named))


def call_to_decide(instance: Instance, item: str | None) -> UncertainCall | None:
    """The uncertain call that an operator means. None if the instance has none."""
    calls = uncertain_calls(instance)
    if not calls or (item is None and len(calls) == 1):
        return calls[0] if calls else None
    if calls[0].item is None:
        raise RequestError(f"Step {calls[0].step!r} has no item in doubt. Leave out --item.")
    for call in calls:
        if str(call.item) == item:
            return call
    listed = ", ".join(str(call.item) for call in calls[:ITEMS_SHOWN])
    raise RequestError(f"Say with --item which item is decided. Those in doubt are: {listed}.")


def unwrap_answer(answer: Result[T, str]) -> T:
    if isinstance(answer, Failure):
        raise RequestError(answer.failure())
    return answer.unwrap()


def _entity(runner: Runner, instance: Instance, call: UncertainCall, text: str) -> Any:
    """What the call was given, with the operator's changes, which `text` gives as JSON.

    Other fields keep their stored values, so nobody has to see or type a masked one.
    """
    if call.undo:
        raise RequestError("The uncertain call is an undo, which gives no entity. Leave it out.")
    try:
        changes = json.decode(text)
    except DecodeError as error:
        raise RequestError(f"The entity is not JSON: {error}.") from None
    saga = runner.services.repository.registry.sagas.get(instance.saga)
    if not (compiled := saga and saga.versions.get(instance.saga_version)):
        raise RequestError(
            f"These definitions lack version {instance.saga_version} of {instance.saga!r}."
        )
    if call.item is None:
        old = instance.state["entity"]
    else:
        old = json.decode(compiled.serializer.write(_item_input(runner, instance, call.item))[0])
    new = changes
    if isinstance(old, dict) and isinstance(changes, dict) and "$type" not in changes:
        if type_of(old) and (unknown := sorted(changes.keys() - old.keys())):
            raise RequestError(f"{type_of(old)} has no field {unknown[0]!r}.")
        new = old | changes
        if "$unset" in old:
            new["$unset"] = [name for name in old["$unset"] if name not in changes]
    return compiled.serializer.decode_stored(new)


def _item_input(runner: Runner, instance: Instance, item: ItemName) -> object:
    """The stored state may be only a summary, from which the definitions rebuild the run."""
    rebuilt = runner.instance(instance.saga, instance.id)
    fan_out = rebuilt.state.fan_out if rebuilt and isinstance(rebuilt.state, Run) else None
    if not (fan_out and (found := fan_out.find(item))):
        raise RequestError("The run has changed, or these definitions cannot read it. Look again.")
    return fan_out.items[found.position].input
