"""A poll as one statement."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

from ...model.text import to_json
from ..values import ANY_SAGA, Claim, Queue, Quota, Scope, Work
from .tables import parameters, subquery
from .writer import NOT_DURABLE, UNLESS_REWOUND, UNLESS_SETTLED, Receipt, receipt_query

_QUOTA = (
    ("saga", str),
    ("queue", str),
    ("delayed", bool),
    ("edition", int),
    ("most", int),
    ("until", int),
    ("repeatable", bool),
)
_HAS_NO_LIVE_OWNER = (
    "(owner IS NULL OR NOT EXISTS"
    " (SELECT FROM saga_workers w WHERE w.id = owner AND w.expires > now() OFFSET 0))"
)
_LAST = 2**63 - 1
_READY = attrgetter("ready")

# A row that changes during the statement gets a new address, which the update cannot see. So it is
# never taken from a worker that joined too lately for this statement to know of it.
_CLAIMED = f"""claimed AS (
    UPDATE saga_instances i SET orphaned = owner IS NOT NULL,
        repeatable = q.repeatable OR (owner IS NOT NULL AND i.repeatable), owner = ?, claim = ?
    FROM {{}} q, LATERAL (
        SELECT ctid FROM saga_instances
        WHERE saga = q.saga AND queue = q.queue AND delayed = q.delayed AND ready <= q.until
            AND needs <= q.edition AND {_HAS_NO_LIVE_OWNER}
        ORDER BY ready LIMIT q.most FOR UPDATE SKIP LOCKED) found
    WHERE i.ctid = found.ctid
    RETURNING i.saga, i.id, born, revision, ready, orphaned, i.repeatable)"""

UNDO_CLAIM = (
    "UPDATE saga_instances SET owner = CASE WHEN orphaned THEN '' END"
    " WHERE ready IS NOT NULL AND owner = ? AND claim = ?"
)
"""A row that was taken from a dead worker gets an owner that is not alive either."""


def _heads(also: str) -> str:
    """The query `heads`, which has the first claimable row of each queue.

    It starts from a row for each saga, which has no `ready`. From there it hops along the index,
    from each head to the first row after that queue's last.
    """
    return f"""heads AS (
        SELECT key AS saga, value::bigint AS edition, '' COLLATE "C" AS queue, false AS delayed,
            NULL::bigint AS ready
        FROM json_each_text(?::json)
        UNION ALL
        SELECT h.saga, h.edition, next.* FROM heads h, LATERAL (
            SELECT queue, delayed, ready FROM saga_instances
            WHERE saga = h.saga AND ready IS NOT NULL AND (queue, delayed, ready) >
                (h.queue, h.delayed, CASE WHEN h.ready IS NULL THEN {-_LAST} ELSE {_LAST} END)
                AND needs <= h.edition AND {_HAS_NO_LIVE_OWNER} {also}
            ORDER BY queue, delayed, ready LIMIT 1) next)"""


# For a head: its saga, queue, `ready` and `delayed`. For a saga's starting row: the saga, no queue,
# its earliest `due`, and whether it has kept events.
_OUTLOOK = """
    CASE WHEN ready IS NOT NULL THEN queue END,
    coalesce(ready, (SELECT due FROM saga_instances
        WHERE saga = h.saga AND due IS NOT NULL AND needs <= h.edition ORDER BY due LIMIT 1)),
    CASE WHEN ready IS NOT NULL THEN delayed
        ELSE (SELECT true FROM saga_kept WHERE saga = h.saga ORDER BY position LIMIT 1) END"""

LOOK = (
    f"WITH RECURSIVE {_heads('')} SELECT saga, {_OUTLOOK} FROM heads h"
    f" WHERE CASE {UNLESS_REWOUND} ELSE true END"
)
"""A poll with no quotas. Takes `look_params`."""

# The statement does not see its own claims in the table, so `heads` has to leave them out.
_CLAIM_AND_LOOK = f"""
    WITH RECURSIVE {_CLAIMED}, {receipt_query("EXISTS (SELECT FROM claimed)")},
        {_heads("AND (saga, id) NOT IN (SELECT saga, id FROM claimed)")}
    SELECT saga, {_OUTLOOK}, NULL::boolean, NULL::bigint, NULL::bigint FROM heads h
    WHERE CASE {UNLESS_REWOUND} WHEN (SELECT count(*) FROM claimed) = 0 THEN true
        {UNLESS_SETTLED} ELSE {NOT_DURABLE} <> '' END
    UNION ALL
    SELECT saga, id, ready, orphaned, repeatable, born, revision FROM claimed"""


@cache
def claim_and_look(single_quota: bool) -> str:
    """Takes `claim_params`, and then `look_params`."""
    return _CLAIM_AND_LOOK.format(subquery(_QUOTA, single_quota))


def look_params(scope: Scope, uptime: str) -> list[Any]:
    return [to_json({ANY_SAGA: -1, **scope}).decode(), uptime]


def claim_params(worker: str, scope: Scope, quotas: Sequence[Quota], receipt: Receipt) -> list[Any]:
    asked = [
        (*quota.queue, scope[quota.queue.saga], quota.limit, quota.until, quota.repeatable)
        for quota in quotas
    ]
    return [worker, receipt.serial, *parameters(_QUOTA, asked), *receipt]


def read_work(found: list[Any]) -> Work:
    """Of the rows that either statement gives, only a claim has more than four values."""
    claims = []
    queues = {}
    dues = []
    kept = []
    for row in found:
        if len(row) > 4 and row[-1] is not None:
            saga, id, ready, orphaned, repeatable, born, revision = row
            claims.append(Claim(saga, id, born, revision, ready, orphaned, repeatable))
        elif row[1] is not None:
            saga, name, ready, delayed = row[:4]
            queues[Queue(saga, name, delayed)] = ready
        else:
            saga, _, due, has_kept = row[:4]
            if due is not None:
                dues.append(due)
            if has_kept:
                kept.append(saga)
    claims.sort(key=_READY)
    return Work(claims, queues, min(dues, default=None), tuple(sorted(kept)))
