"""Finding the instances that need an operator, and acting on them through `Admin`."""

import shlex
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from attrs import frozen
from msgspec import DecodeError, json
from returns.result import Failure, Result

from .. import (
    Action,
    Admin,
    Instance,
    Reader,
    Run,
    Runner,
    Succeeded,
)
from ..dsl.decisions import decisions, may_lead_to_undos
from ..dsl.fan_out import ItemName
from ..model.features import ActionName
from ..operations.previews import after_decision, with_sentence
from .formatting import RequestError
from .transactions import (
    DECISIONS,
    UncertainCall,
    calls_to_decide,
    is_winding_down,
    recorded_decisions,
    uncertain_calls,
)
from .values import type_of

T = TypeVar("T")

STANDALONE = "occurrent-saga"
PROGRAM = ContextVar("program", default=STANDALONE)
"""What an operator types to reach the command line."""
ITEMS_SHOWN = 20


@frozen
class Offer:
    """An action that an operator can take. A decision is about one uncertain `call`."""

    action: Action
    call: UncertainCall | None = None
    needs_trial: bool = False
    """Whether the calls that follow are yet to be named, by `tried_out`."""

    @property
    def item(self) -> ItemName | None:
        return self.call.item if self.call else None

    def is_named_by(self, action: str | None, item: str | None) -> bool:
        return action == self.action.name and item in (None, str(self.item))


def offers(reader: Reader, instance: Instance, limit: int | None = ITEMS_SHOWN) -> list[Offer]:
    """The instance's actions, with the decisions once for each of its first unknown items.

    Given a runner as `reader`, each names the calls that would follow.
    """
    allowed = reader.actions(instance.saga, instance.id)
    recorded = recorded_decisions(allowed)
    found = [
        offer
        for call in calls_to_decide(reader, instance)[:limit]
        for offer in _offers_about(call, recorded, is_winding_down(instance))
    ]
    others = [action for action in allowed if not (found and action.name in DECISIONS)]
    if isinstance(reader, Runner):
        return [*(tried_out(reader, instance, it) for it in found), *map(Offer, others)]
    return found + [Offer(action, needs_trial=action.name == "cancel") for action in others]


def _offers_about(call: UncertainCall, recorded: list[Action], winding_down: bool) -> list[Offer]:
    """An instance records no decisions item by item, so those come from its saga's own rule."""
    if recorded and call.item is None:
        return [Offer(action, call) for action in recorded]
    return [
        Offer(action, call, call.item is not None and may_lead_to_undos(action, winding_down))
        for action in decisions(
            call.name, undoing=call.undo, has_undo=not call.by_hand, winding_down=winding_down
        )
    ]


def tried_out(runner: Runner, instance: Instance, offer: Offer) -> Offer:
    """An offer that was made without the definitions, in the words that they give it."""
    key = instance.saga, instance.id
    action = offer.action
    if offer.call is None:
        action = next((it for it in runner.actions(*key) if it.name == action.name), action)
    elif offer.needs_trial and offer.item is not None:
        calls = after_decision(runner.services.repository, key, DECISIONS[action.name], offer.item)
        action = with_sentence(action, calls)
    return Offer(action, offer.call)


def command_line(
    action: Action, instance: Instance, item: ItemName | None = None, shared: Sequence[str] = ()
) -> str:
    """The same request on the command line, ready to paste. `shared` is further options."""
    decides = action.name in DECISIONS
    names = [instance.saga, instance.id, *([action.name] if decides else [])]
    options = [] if item is None else ["--item", str(item)]
    options += ["--at-version", str(instance.version)]
    options += ["--etag", instance.etag] if action.name == "cancel" and instance.unsent else []
    options += shared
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


@frozen(kw_only=True)
class ActionRequest:
    """What an operator asks of an instance, which was at `version` and had `etag` when shown."""

    action: ActionName
    saga: str
    id: str
    version: int | None
    etag: str | None = None
    entity: str = ""
    """JSON for the fields that a successful step changed."""
    item: str | None = None


def perform(runner: Runner, admin: Admin, request: ActionRequest) -> None:
    key = request.saga, request.id
    match request.action:
        case "retry":
            unwrap_answer(admin.retry(*key, at_version=request.version))
        case "skip":
            unwrap_answer(admin.skip(*key, at_version=request.version))
        case "cancel":
            unwrap_answer(admin.cancel(*key, at_version=request.version, etag=request.etag))
        case _:
            _resolve(runner, admin, request)


def _resolve(runner: Runner, admin: Admin, request: ActionRequest) -> None:
    assert request.version is not None
    instance = Reader(runner.store).instance(request.saga, request.id)
    # If it has changed, or has nothing to resolve, Admin refuses the request and gives the reason.
    is_as_shown = instance and instance.version == request.version
    call = call_to_decide(instance, request.item) if instance and is_as_shown else None
    decision = DECISIONS[request.action]
    if request.action == "succeeded" and instance and call and request.entity.strip():
        decision = Succeeded(_entity(runner, instance, call, request.entity))
    item = call.item if call else request.item
    unwrap_answer(
        admin.resolve(request.saga, request.id, decision, at_version=request.version, item=item)
    )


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
    """What an item's call was given. A stored summary lacks that, so the runner reads it."""
    rebuilt = runner.instance(instance.saga, instance.id)
    fan_out = rebuilt.state.fan_out if rebuilt and isinstance(rebuilt.state, Run) else None
    if not (fan_out and (found := fan_out.find(item))):
        raise RequestError("The run has changed, or these definitions cannot read it. Look again.")
    return fan_out.items[found.position].input
