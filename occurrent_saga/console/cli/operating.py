"""Commands that change a store, through `Admin`.

One that shows an instance before it asks is refused if the instance changes in the meantime.
"""

from datetime import timedelta
from typing import Annotated, Literal, TypeAlias

from attrs import evolve
from typer import Argument, Option

from ... import Admin, Reader, Runner, Status
from ..actions import (
    ActionRequest,
    call_to_decide,
    offers,
    perform,
    tried_out,
    unwrap_answer,
)
from ..formatting import RequestError, counted, span
from ..reports import act_after, report
from ..situation import Situation, situation_of
from ..transactions import DECISIONS, is_winding_down
from .options import (
    Actor,
    App,
    Id,
    SagaName,
    StoreAt,
    Yes,
    duration_option,
    open_reader,
    open_runner,
)
from .showing import consequence, summary
from .terminal import confirm, print_line, progress

AtVersion: TypeAlias = Annotated[
    int | None,
    Option(metavar="N", help="Refuse unless it is still at this version, as `show` printed it."),
]


def retry(
    saga: SagaName,
    id: Annotated[str | None, Argument(metavar="[ID]", help="The instance's id.")] = None,
    *,
    all: Annotated[bool, Option("--all", help="All that are parked and not in doubt.")] = False,
    at_version: AtVersion = None,
    store: StoreAt,
    app: App,
    actor: Actor,
    yes: Yes = False,
) -> None:
    """Try again what parked an instance.

    \b
    occurrent-saga retry delivery d-4
    occurrent-saga retry delivery --all
    """
    if all == (id is not None) or (all and at_version is not None):
        raise RequestError("Give either an instance's id, or --all with no --at-version.")
    if id is not None:
        request = ActionRequest(action="retry", saga=saga, id=id, version=at_version)
        return _request(request, store, app, actor, yes=True)
    with open_runner(app, store) as runner:
        confirm(f"Retry every parked instance of {saga} that is not in doubt?", yes)
        with progress("Retrying"):
            count = unwrap_answer(Admin(runner, actor=actor).retry(saga))
        tallies = [tally for tally in runner.stats().tallies if tally.saga == saga]
    print_line(f"Retried {counted(count, 'instance')}.")
    if parked := sum(tally.count for tally in tallies if tally.status is Status.PARKED):
        print_line(
            f"Still parked: {counted(parked, 'instance')}. Each failed again, or is in doubt: "
            "--all repeats no call that may have happened, and applies no early event. "
            f"Look at each with `show {saga} ID`, and decide it by its id."
        )


def skip(
    saga: SagaName,
    id: Id,
    *,
    at_version: AtVersion = None,
    store: StoreAt,
    app: App,
    actor: Actor,
    yes: Yes = False,
) -> None:
    """Drop what parked an instance, and go on.

    \b
    occurrent-saga skip delivery d-4
    """
    request = ActionRequest(action="skip", saga=saga, id=id, version=at_version)
    _request(request, store, app, actor, yes)


def cancel(
    saga: SagaName,
    id: Id,
    *,
    at_version: AtVersion = None,
    etag: Annotated[
        str | None,
        Option(help="Refuse if a command has left, or been begun, since `show` printed this."),
    ] = None,
    store: StoreAt,
    app: App,
    actor: Actor,
    yes: Yes = False,
) -> None:
    """End an instance. A transaction is undone.

    \b
    occurrent-saga cancel delivery d-4
    """
    request = ActionRequest(action="cancel", saga=saga, id=id, version=at_version, etag=etag)
    _request(request, store, app, actor, yes)


def resolve(
    saga: SagaName,
    id: Id,
    decision: Annotated[
        Literal["succeeded", "no-effect", "call-again"], Argument(help="What became of the call.")
    ],
    *,
    entity: Annotated[
        str, Option(metavar="JSON", help="The fields of the entity that the step changed.")
    ] = "",
    item: Annotated[
        str | None,
        Option(metavar="NAME", help="In a fan-out: the item's index, or the call's name."),
    ] = None,
    at_version: AtVersion = None,
    store: StoreAt,
    app: App,
    actor: Actor,
    yes: Yes = False,
) -> None:
    """Decide a call whose outcome is unknown.

    After no-effect a step fails. After call-again, which also says that it had no effect, it is
    called again under the same key, unless the run is cancelled or has failed.

    --yes needs --at-version, so that a decision is never applied to a later call.

    \b
    occurrent-saga resolve checkout c-17 no-effect
    occurrent-saga resolve checkout c-17 call-again
    occurrent-saga resolve checkout c-17 succeeded --entity '{"charge_id": "ch_81"}'
    occurrent-saga resolve order o-9 no-effect --item 3
    """
    if yes and at_version is None:
        raise RequestError("With --yes, add --at-version: the version that `show` printed.")
    if entity and decision != "succeeded":
        raise RequestError("A call that had no effect changed nothing. Leave out --entity.")
    request = ActionRequest(
        action=decision, saga=saga, id=id, version=at_version, entity=entity, item=item
    )
    _request(request, store, app, actor, yes)


def reconcile(
    saga: SagaName, id: Id, *, store: StoreAt, app: App, actor: Actor, yes: Yes = False
) -> None:
    """Have the saga's reconciler decide an unknown call.

    \b
    occurrent-saga reconcile checkout c-17
    """
    with open_runner(app, store) as runner:
        confirm(f"Ask the reconciler about {saga} {id}, and act on its answer?", yes)
        reader = Reader(runner.store)
        before = reader.instance(saga, id)
        unwrap_answer(Admin(runner, actor=actor).reconcile(saga, id))
        _report(reader, saga, id, before.version if before else 0)


def prune(
    *,
    older_than: Annotated[timedelta, duration_option("How long ago they must have completed.")],
    forget_after: Annotated[
        timedelta | None,
        duration_option("Also forget ids this old. Their duplicates will be taken as new."),
    ] = None,
    store: StoreAt,
    app: App,
    actor: Actor,
    yes: Yes = False,
) -> None:
    """Delete the history of completed instances.

    \b
    occurrent-saga prune --older-than 90d
    """
    with open_runner(app, store) as runner:
        what = f"the history of all that completed more than {span(older_than)} ago"
        also = "" if forget_after is None else f", and all ids older than {span(forget_after)}"
        confirm(f"Delete {what}{also}, in every saga of this store?", yes)
        with progress("Pruning"):
            count = unwrap_answer(
                Admin(runner, actor=actor).prune(older_than, forget_after=forget_after)
            )
    print_line(f"Pruned {counted(count, 'instance')}.")


def erase(
    saga: SagaName, id: Id, *, store: StoreAt, app: App, actor: Actor, yes: Yes = False
) -> None:
    """Remove a completed instance and its children for good.

    Their events lose their content, unless another instance has them too. A SQLite file is then
    rewritten, while other writers wait. If this is interrupted, run it again.

    \b
    occurrent-saga erase checkout c-17
    """
    with open_runner(app, store) as runner:
        confirm(f"Erase {saga} {id}, with all its runs, children and events, for good?", yes)
        with progress("Erasing"):
            count = unwrap_answer(Admin(runner, actor=actor).erase(saga, id))
    print_line(f"Erased {counted(count, 'instance')}. `erasures` lists the audit record.")


def retire(saga: SagaName, *, store: StoreAt, app: App, actor: Actor, yes: Yes = False) -> None:
    """Stop keeping events for a saga that is gone.

    The events that wait for it are dropped. If the definitions still have the saga, only its newer
    releases are retired, as after a rollback, and no event is dropped.

    \b
    occurrent-saga retire loyalty
    """
    with open_reader(store, saga) as reader:
        waiting = reader.stats().waiting.get(saga, 0)
    with open_runner(app, store) as runner:
        is_rollback = any(definition.name == saga for definition in runner.sagas)
        if is_rollback:
            confirm(f"Retire the releases of {saga} that are newer than these definitions?", yes)
        else:
            confirm(f"Retire {saga}, and drop {counted(waiting, 'waiting event')}?", yes)
        dropped = unwrap_answer(Admin(runner, actor=actor).retire(saga))
    if is_rollback:
        print_line(f"Retired the newer releases of {saga}.")
    else:
        print_line(f"Retired {saga}, and dropped {counted(dropped, 'event')}.")


def _request(request: ActionRequest, store: str, app: str, actor: str, yes: bool) -> None:
    saga, id = request.saga, request.id
    with open_reader(store, saga) as reader:
        if not (situation := situation_of(reader, saga, id)):
            raise RequestError(f"Saga {saga!r} has no instance {id!r}.")
        instance = situation.instance
        with open_runner(app, store) as runner:
            if not yes and request.version in (None, instance.version):
                summary(reader, situation)
                confirm(_question(runner, request, situation), yes)
                request = evolve(
                    request, version=instance.version, etag=request.etag or instance.etag
                )
            try:
                perform(runner, Admin(runner, actor=actor), request)
            except RequestError as refusal:
                if request.version and (act := act_after(reader, saga, id, request.version)):
                    raise RequestError(f"{refusal} Since then: {act}") from None
                raise
        _report(reader, saga, id, instance.version)


def _question(runner: Runner, request: ActionRequest, situation: Situation) -> str:
    instance = situation.instance
    call = call_to_decide(instance, request.item) if request.action in DECISIONS else None
    action = request.action
    if action == "call-again" and is_winding_down(instance):
        action = "no-effect"  # They then do the same.
    for offer in offers(Reader(runner.store), instance, limit=None):
        if (offer.action.name, offer.item) == (action, call.item if call else None):
            return f"{consequence(tried_out(runner, instance, offer), situation)} Go ahead?"
    return f"Ask for {request.action}?"


def _report(reader: Reader, saga: str, id: str, version: int) -> None:
    """Print what came of a request that was made at `version`, and how the instance stands."""
    after = situation_of(reader, saga, id)
    if result := report(reader, saga, id, version, after):
        print_line((result.headline, "bad" if result.is_bad else "good"), f" {result.text}")
    else:
        print_line(("Done.", "good"))
    if after:
        summary(reader, after)
    else:
        print_line(f"Nothing is left of {saga} {id} but its timeline.")
