"""Moving an instance to a newer version of its saga."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from attrs import evolve, field, frozen
from msgspec import Raw
from msgspec.structs import replace

from ..model.effects import CancelTimeout, Effect, StartTimeoutAt, Transition
from ..model.ids import digest
from ..model.inputs import Metadata
from ..model.moments import to_moment
from ..model.saga import HasSteps
from ..model.storage import stored_name
from .catalog import Definition
from .engine import Process
from .journal import Doc
from .messages import Message, seal
from .operations import Refusal, audit, origin


@frozen
class Snapshot:
    """What a migration is given, and gives back changed. `commands` are those yet to leave."""

    saga_id: str
    state: Any
    timers: Mapping[str, datetime] = field(hash=False)
    commands: tuple[Any, ...] = ()

    def rename_step(self, old: str, new: str) -> "Snapshot":
        """The same instance of a flow or transaction, with its timer, after a step's renaming."""

        def renamed(value: Any) -> Any:
            return value.renamed(old, new) if isinstance(value, HasSteps) else value

        names = {f"step:{old}": f"step:{new}"}
        timers = {names.get(name, name): due for name, due in self.timers.items()}
        return Snapshot(
            self.saga_id, renamed(self.state), timers, tuple(map(renamed, self.commands))
        )


@frozen
class MigrationReport:
    """`refused` gives the reason for each instance that stays as it was."""

    migrated: int
    refused: Mapping[str, str] = field(hash=False)
    dry_run: bool


def migrate(
    process: Process, target: Definition, fn: Callable[[Snapshot], Snapshot], actor: str, now: int
) -> None:
    """If this raises, the working copy must be thrown away."""
    ledger, saga = process.ledger, target.saga
    if (
        ledger.calling
        or ledger.watched
        or process.owner
        or any(not line.logged for line in process.inbox())
    ):
        raise Refusal("A call of it is under way. Migrate again when that has ended.")
    unsent = list(process.unsent())
    timers = {name: to_moment(timer.due) for name, timer in ledger.timers.items()}
    before = Snapshot(process.id, process.state(), timers, tuple(map(process.command, unsent)))
    after = fn(evolve(before, timers=dict(timers)))
    if not isinstance(after, Snapshot):
        raise Refusal(f"The migration returned {type(after).__name__}, not a Snapshot.")
    if (step := saga.step_of(after.state)) not in target.steps:
        raise Refusal(f"Version {saga.version} has no step {step!r}. Use rename_step.")
    if lost := sorted(set(after.timers) - set(saga.outline.timers)):
        raise Refusal(f"Version {saga.version} has no handler for timer {lost[0]!r}.")
    if len(after.commands) != len(unsent):
        raise Refusal("A migration may change unsent commands, but not add or drop any.")
    commands = saga.adopt(before.state, after.state, after.commands, process.definition().saga)

    effects: list[Effect] = [CancelTimeout(name) for name in timers if name not in after.timers]
    effects += [
        StartTimeoutAt(name, at) for name, at in after.timers.items() if timers.get(name) != at
    ]
    cause = replace(origin(process), source="migration", id=digest(process.id, saga.version))
    attempts, retry_at = ledger.attempts, ledger.retry_at
    audit(process, actor, "migrate", now, f"from version {process.shape.version} to {saga.version}")
    process.leftovers = None
    transition = Transition(after.state, tuple(effects))
    process.enact(target, Doc("migrated", now), transition, _stand_in(target, cause, now))
    process.drop_commands()
    for outgoing, command in zip(unsent, commands, strict=True):
        # Written again in the new version's terms, with the cause and number that make its key.
        target.handler_for(command)
        outgoing.doc.issue = Raw(target.serializer.write(command, learn=True)[0])
        doc = Doc("requeued", now, effects=[outgoing.doc], number=outgoing.number)
        outgoing.position = process.write(doc, _stand_in(target, outgoing.cause, now))
        process.enqueue(outgoing, stored_name(type(command)))
    ledger.attempts, ledger.retry_at = attempts, retry_at
    process.shape.version, process.shape.fingerprint = saga.version, target.fingerprint
    process.forget_state()


def _stand_in(definition: Definition, cause: Metadata, now: int) -> Message:
    """An input with no content, that only passes its metadata on."""
    return seal(definition.serializer, None, cause.id, to_moment(now), cause, logged=False)
