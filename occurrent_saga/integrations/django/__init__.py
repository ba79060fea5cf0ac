"""A Django app: events that commit or roll back with `atomic()`, and the tools to run sagas.

The setting `OCCURRENT_SAGA` has "app" and "store", as on the command line.

- Several databases: `using=` picks one, or else your routers do. Workers read each database in
  which the routers let this app migrate, apart from test mirrors. To name them yourself, add
  "databases" to the setting. Their outboxes are merged by the time of publishing. While one cannot
  be read, the events of all wait.
- Async views use `apublish` and `abegin`. `atomic()` is not async, so to commit an event with a
  write, put both in one function and call it through `sync_to_async`.
- A handler's connections last as a request's do, by `CONN_MAX_AGE`. One that was kept or pooled is
  checked before it is used again. A handler that is async or has a time limit runs on another
  thread, so test it in a `TransactionTestCase`.
- Choices and safe strings fit `str` and `int` fields, and are stored as plain values.
- The admin lists the outbox's rows, without their contents. `manage.py sagas list` and `stats` say
  how many wait. `sagas migrate` and `sagas import` still have to name the app.
- System checks: E001 means that the setting is missing or misspelled, or that no database can hold
  the outbox. E002: the app cannot be loaded, or lacks a handler. E003: the store is neither a file
  of its own in a folder that exists, nor a PostgreSQL URL with its driver installed.
"""

from ...model.extras import needs_extra

with needs_extra("django"):
    from .project import get_runner
    from .publishing import abegin, apublish, begin, publish
    from .testing import run_pending, temporary_runner

__all__ = [
    "abegin",
    "apublish",
    "begin",
    "get_runner",
    "publish",
    "run_pending",
    "temporary_runner",
]
