"""Format version 1: reading it as it is, and migrating it to version 2.

The migration renames every table. So each statement of a process that still runs the old library
fails from then on, as does each statement that `translate` made.
"""

import re
from functools import lru_cache

from .values import (
    ACTIVE,
    CANCELLED,
    COMPLETED,
    EARLY,
    FAILED,
    PARKED,
    RECONCILE,
    RETRYING,
    UNKNOWN,
    trouble_text,
)

# Version 1 marked work that is not delayed by taking 2**59 from its `ready`.
_AT_ONCE = f"ready < {-(2**58)}"
_READY = f"CASE WHEN {_AT_ONCE} THEN ready + {2**59} ELSE ready END"
_DELAYED = f"(ready IS NOT NULL AND NOT {_AT_ONCE})"
_QUEUE = f"CASE WHEN review THEN '{RECONCILE}' ELSE '' END"
_HELD = f"CASE WHEN status = '{EARLY}' THEN version ELSE 0 END"
# Version 1 does not say on what terms a row was claimed, so its call may have begun unrecorded.
_REPEATABLE = "(owner IS NOT NULL)"
# Only the kind of a trouble can be told without reading its JSON. The next write gives the rest.
_TROUBLE = (
    f"CASE WHEN status = '{PARKED}' THEN"
    """ CASE WHEN replace(replace(ledger, '"attention":"', ''), '"calling":true', '') <> ledger"""
    f" THEN '{trouble_text(UNKNOWN)}' ELSE '{trouble_text(PARKED)}' END"
    """ WHEN ready IS NOT NULL AND replace(ledger, '"attempts":', '') <> ledger"""
    f" THEN '{trouble_text(RETRYING)}' END"
)
_PROGRESSED = f"CASE WHEN {_TROUBLE} IS NOT NULL THEN changed END"
_EDITIONS = (
    "SELECT saga, number, doc, row_number() OVER (ORDER BY saga, number) AS generation,"
    " false AS retired FROM editions"
)
# Version 1 has no outcomes. An audit entry tells of a cancel, and a run's state of its failure.
_WAS_CANCELLED = (
    """ledger LIKE '%"audited":true%' AND EXISTS (SELECT 1 FROM journal j"""
    " WHERE j.born = instances.born AND j.saga = instances.saga AND j.id = instances.id"
    """ AND j.doc LIKE '{"kind":"audit",%"action":"cancel"%')"""
)
_HAS_FAILED = (
    """state LIKE '{"$type":"saga.Run",%"phase":"failed"%' AND state NOT LIKE"""
    """ '%"reason":null,"doubt":null,"repeatable":false,"cancelled":false,"hints":{}}'"""
)

OLD_TABLES = ("instances", "events", "journal", "editions", "workers")
NEW_TABLES = ("saga_editions", "saga_kept")
"""Those that the migration creates. It renames the others."""
_CREATED = (
    *NEW_TABLES,
    "instances_due",
    "instances_ready",
    "instances_held",
    "instances_trouble",
    "kept_saga",
    "kept_event",
    "is_being_created",
)

_TABLES = {
    "saga_events": "events",
    "saga_journal": "journal",
    "saga_workers": "workers",
    "saga_instances": (
        "(SELECT saga, id, born, revision, version, status, step, shape AS requirements, changed,"
        f" due, state, {_HELD} AS held, {_READY} AS ready, {_QUEUE} AS queue,"
        f" {_DELAYED} AS delayed, needs, ledger AS progress, owner,"
        f" {_TROUBLE} AS trouble, {_PROGRESSED} AS progressed,"
        f" {_REPEATABLE} AS repeatable FROM instances)"
    ),
    "saga_editions": f"({_EDITIONS})",
    "saga_kept": (
        "(SELECT position, source AS saga, source, id AS event_id FROM events WHERE false)"
    ),
}
_TABLE = re.compile(rf"\b({'|'.join(_TABLES)})\b")
_INDEX_HINT = re.compile(r"INDEXED BY \w+")


@lru_cache(maxsize=128)
def translate(query: str) -> str:
    """The same query for a version 1 store. It must give each of its tables an alias."""
    return _TABLE.sub(lambda match: _TABLES[match[0]], _INDEX_HINT.sub("", query))


def _noting(outcome: str, condition: str) -> str:
    """The statement that gives rows an outcome. A live one keeps its status until it ends."""
    return (
        f"UPDATE instances SET status = CASE status WHEN '{COMPLETED}' THEN '{outcome}' ELSE status"
        f""" END, ledger = '{{"{outcome}":true,' || substr(ledger, 2) WHERE {condition}"""
    )


def migration(definitions: dict[str, str], *, text: str, flag: str) -> list[str]:
    """The statements that make version 2 of version 1, to run in one transaction.

    `definitions` has the statement that creates each table and index of version 2, by its name.
    `text` and `flag` are the dialect's column types.
    """
    return [
        "DROP INDEX instances_due",
        "DROP INDEX instances_ready",
        "ALTER TABLE instances ADD COLUMN held bigint NOT NULL DEFAULT 0",
        f"ALTER TABLE instances ADD COLUMN queue {text} NOT NULL DEFAULT ''",
        f"ALTER TABLE instances ADD COLUMN repeatable {flag} NOT NULL DEFAULT false",
        f"ALTER TABLE instances ADD COLUMN trouble {text}",
        "ALTER TABLE instances ADD COLUMN progressed bigint",
        # To drop a column, SQLite rewrites every row. So `review` is used again, for `delayed`.
        f"UPDATE instances SET held = {_HELD}, ready = {_READY}, queue = {_QUEUE},"
        f" review = {_DELAYED}, repeatable = {_REPEATABLE},"
        f" trouble = {_TROUBLE}, progressed = {_PROGRESSED}"
        f" WHERE ready IS NOT NULL OR review OR status IN ('{EARLY}', '{PARKED}')"
        f" OR {_REPEATABLE}",
        _noting(CANCELLED, f"status IN {ACTIVE, PARKED, COMPLETED} AND {_WAS_CANCELLED}"),
        _noting(FAILED, f"status = '{COMPLETED}' AND {_HAS_FAILED}"),
        "ALTER TABLE instances RENAME COLUMN review TO delayed",
        "ALTER TABLE instances RENAME COLUMN shape TO requirements",
        "ALTER TABLE instances RENAME COLUMN ledger TO progress",
        "ALTER TABLE instances RENAME TO saga_instances",
        "ALTER TABLE events RENAME TO saga_events",
        "ALTER TABLE journal RENAME TO saga_journal",
        # With the old workers gone, their claims are free to take.
        "DELETE FROM workers",
        "ALTER TABLE workers RENAME TO saga_workers",
        *(definitions[name] for name in _CREATED if name in definitions),
        f"INSERT INTO saga_editions (saga, number, doc, generation, retired) {_EDITIONS}",
        "DROP TABLE editions",
    ]
