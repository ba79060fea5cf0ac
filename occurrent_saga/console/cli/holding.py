"""Commands for the events that no instance has taken yet."""

from datetime import timedelta
from operator import attrgetter
from typing import Annotated

from attrs import asdict
from typer import Argument, Option

from ... import Admin, HeldEvent
from ..actions import unwrap_answer
from ..formatting import RequestError, counted, span, stamp
from ..values import inline
from .options import (
    Actor,
    App,
    Json,
    SagaName,
    StoreAt,
    Yes,
    duration_option,
    open_reader,
    open_runner,
)
from .terminal import confirm, print_json, print_line, print_note, table


def held(
    saga: Annotated[str | None, Argument(metavar="[SAGA]", help="The saga's name.")] = None,
    *,
    store: StoreAt,
    json: Json = False,
) -> None:
    """List the events that wait for a start, or for an instance to take their key.

    The table has the oldest first.

    \b
    occurrent-saga held checkout
    """
    with open_reader(store, saga) as reader:
        if json:
            for it in reader.held(saga):
                print_json(asdict(it, recurse=False))
            return
        events = sorted(reader.held(saga), key=attrgetter("arrived"))
    if not events:
        return print_note("No event is held.")
    rows = (
        [it.saga, it.id, it.source or "-", stamp(it.arrived), _awaited(it), inline(it.event)]
        for it in events
    )
    table(["saga", "id", "source", "arrived (UTC)", "waits for", "event"], rows)


def _awaited(event: HeldEvent) -> str:
    return "a holder of its key" if event.saga_id is None else f"the start of {event.saga_id}"


def drop_held(
    saga: SagaName,
    id: Annotated[str | None, Argument(metavar="[EVENT_ID]", help="As `held` lists it.")] = None,
    *,
    source: Annotated[str, Option(metavar="TEXT", help="That event's source.")] = "",
    older_than: Annotated[
        timedelta | None, duration_option("Drop all that arrived this long ago.")
    ] = None,
    store: StoreAt,
    app: App,
    actor: Actor,
    yes: Yes = False,
) -> None:
    """Drop held events, so that no instance gets them.

    \b
    occurrent-saga drop-held checkout evt_81 --source stripe
    occurrent-saga drop-held checkout --older-than 30d
    """
    if (id is None) == (older_than is None):
        raise RequestError("Give either an event's id, or --older-than.")
    which = f"event {id}" if older_than is None else f"all events older than {span(older_than)}"
    with open_runner(app, store) as runner:
        confirm(f"Of those held for {saga}, drop {which}?", yes)
        answer = Admin(runner, actor=actor).drop_held(
            saga, id, source=source, older_than=older_than
        )
        count = unwrap_answer(answer)
    print_line(f"Dropped {counted(count, 'event')}. `erasures` lists the audit record.")
