"""Finding the instances that need an operator, and acting on them through `Admin`."""

import shlex
from collections.abc import Iterator
from typing import Any, TypeVar

from attrs import frozen
from msgspec import DecodeError, json
from returns.result import Failure, Result

from .. import Action, Admin, Decision, FailedNoEffect, Instance, Reader, Runner, Status, Succeeded
from ..model.features import ActionName
from .formatting import RequestError
from .timeline import run_of
from .values import type_of

T = TypeVar("T")


def command_line(action: Action, instance: Instance) -> str:
    """The same request on the command line, ready to paste."""
    decides = action.name in ("succeeded", "no-effect")
    names = [instance.saga, instance.id, *([action.name] if decides else [])]
    version = ["--at-version", str(instance.version)]
    dashed = any(name.startswith("-") for name in names)
    rest = [*version, "--", *names] if dashed else [*names, *version]
    verb = "resolve" if decides else action.name
    return " ".join(["occurrent-saga", verb, *map(_quoted, rest)])


def _quoted(word: str) -> str:
    """Quote a word for a shell. Unprintable characters become escapes inside $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = word.encode().decode("latin-1").encode("unicode_escape").decode()
    return "$'" + spelled.replace("'", r"\'") + "'"


@frozen
class UncertainCall:
    """The call whose outcome an UNKNOWN run is waiting to learn."""

    step: str
    undo: bool
    key: str


def uncertain_call(instance: Instance) -> UncertainCall | None:
    run = run_of(instance)
    if run.get("phase") != "unknown" or instance.troubles:
        return None
    return UncertainCall(step=run["step"], undo=run["reason"] is not None, key=run["key"])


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
) -> None:
    """Carry out an action. `entity` is JSON for the fields that a successful step changed."""
    admin = Admin(runner, actor=actor)
    if action in ("retry", "skip", "cancel"):
        unwrap_answer(getattr(admin, action)(saga, id, at_version=version))
        return
    assert version is not None
    decision: Decision = FailedNoEffect()
    if action == "succeeded":
        decision = Succeeded(_entity(runner, saga, id, entity) if entity.strip() else None)
    unwrap_answer(admin.resolve(saga, id, decision, at_version=version))


def unwrap_answer(answer: Result[T, str]) -> T:
    if isinstance(answer, Failure):
        raise RequestError(answer.failure())
    return answer.unwrap()


def _entity(runner: Runner, saga: str, id: str, text: str) -> Any:
    """The run's entity with the operator's changes, which `text` gives as JSON.

    Other fields keep their stored values, so nobody has to see or type a masked one.
    """
    instance = Reader(runner.store).instance(saga, id)
    uncertain = uncertain_call(instance) if instance else None
    if instance is None or uncertain is None:
        # There is nothing to resolve. Admin refuses the request, and gives the reason.
        return None
    if uncertain.undo:
        raise RequestError("The uncertain call is an undo, which gives no entity. Leave it out.")
    try:
        old = instance.state["entity"]
        changes = json.decode(text)
    except DecodeError as error:
        raise RequestError(f"The entity is not JSON: {error}.") from None
    new = changes
    if isinstance(old, dict) and isinstance(changes, dict) and "$type" not in changes:
        if type_of(old) and (unknown := sorted(changes.keys() - old.keys())):
            raise RequestError(f"{type_of(old)} has no field {unknown[0]!r}.")
        new = old | changes
        if "$unset" in old:
            new["$unset"] = [name for name in old["$unset"] if name not in changes]
    for compiled in runner.services.repository.registry.compiled:
        if (compiled.saga.name, compiled.saga.version) == (saga, instance.saga_version):
            return compiled.serializer.decode_stored(new)
    return None
