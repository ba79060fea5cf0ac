"""Running sagas inside a test, in its own thread and transaction."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from ...runtime.runner import Runner
from ...stores.memory import MemoryStore
from .project import current_project, temporary_project
from .table import Queries, relay_of


@contextmanager
def temporary_runner(**arguments: Any) -> Iterator[Runner]:
    """Use an empty store in memory, in place of the project's, until the block ends.

    `arguments` replace the app's arguments for the `Runner`, such as `clock` or `handlers`.
    """
    with temporary_project(**{"store": MemoryStore(), **arguments}) as project:
        yield project.runner()


def run_pending() -> datetime | None:
    """Hand over the outbox, fire due timers and call handlers, until nothing is ready.

    Gives the time at which something will be, or None.

    It is for tests. Outside `temporary_runner`, it works on the setting's own store.
    """
    project = current_project()
    relay = relay_of(project, filter(_may_query, project.databases))
    relay.drain()
    wake = project.runner().run_pending()
    while relay.drain():  # Handlers have published.
        wake = project.runner().run_pending()
    return wake


def _may_query(alias: str) -> bool:
    """If a test may not, it cannot have published there either."""
    from django.test.testcases import DatabaseOperationForbidden  # Slow, and no use in production.

    try:
        Queries(alias).last()
    except DatabaseOperationForbidden:
        return False
    return True
