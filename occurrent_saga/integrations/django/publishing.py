"""Writing to the outbox, in whatever transaction is open."""

from typing import Any, Unpack

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import router

from ...model.saga import B, Saga
from ..outbox.entries import Entry, EventOptions, RunOptions
from .project import current_project, outbox_model


def publish(event: object, *, using: str | None = None, **options: Unpack[EventOptions]) -> str:
    """Add an event to the open transaction of the database `using`, and give its id.

    It takes the options of `Runner.publish`. An event that cannot be stored raises at once. Outside
    `atomic()`, it commits by itself. The event's default time, and the start of its timers, is that
    of this call.
    """
    return _add(current_project().encoder.event(event, **options), using)


def begin(
    saga: Saga[Any, Any, Any, Any, B] | str,
    entity: B,
    *,
    using: str | None = None,
    **options: Unpack[RunOptions],
) -> str:
    """Begin a run of a `transaction` saga if the database commits, and give the run's id."""
    return _add(current_project().encoder.beginning(saga, entity, **options), using)


apublish = sync_to_async(publish)
abegin = sync_to_async(begin)


def _add(entry: Entry, using: str | None) -> str:
    model = outbox_model()
    alias = using or router.db_for_write(model)
    if alias not in current_project().databases:
        raise ImproperlyConfigured(
            f"No worker reads an outbox in the database {alias!r}. "
            'Add it to OCCURRENT_SAGA["databases"].'
        )
    model(entry=entry.text).save(using=alias, force_insert=True)
    return entry.event.id
