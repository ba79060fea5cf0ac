"""Finding the rows that other transactions have locked, without waiting for them."""

from collections.abc import Sequence
from random import sample
from typing import Any

from ...model.events import Key
from .server import Server
from .tables import parameters, subquery
from .writer import NOT_DURABLE

_KEY = (("saga", str), ("id", str))
_ITS_ROW = "SELECT FROM saga_instances WHERE saga = k.saga AND id = k.id"
_LOCKED_OR_ABSENT = (
    f"SELECT saga, id, EXISTS ({_ITS_ROW} OFFSET 0), {NOT_DURABLE} FROM {{}} k"
    f" WHERE NOT EXISTS ({_ITS_ROW} FOR NO KEY UPDATE SKIP LOCKED)"
)
_BEING_CREATED = (
    f"SELECT saga, id, {NOT_DURABLE} FROM {{}} k"
    " WHERE is_being_created(?::text::regclass, saga, id)"
)
_SAMPLE = 20


def locked(server: Server, keys: Sequence[Key], again: bool) -> set[Key]:
    """A row that is being created cannot be seen, and takes a millisecond to find.

    So `again` first tries a sample of those, and takes the rest to be as the sample is. Once their
    transaction commits they can be seen, and once it rolls back the sample shows that.
    """

    def run(sql: str, keys: Sequence[Key], *more: str) -> list[Any]:
        sql = sql.format(subquery(_KEY, len(keys) == 1))
        return server.run(sql, [*parameters(_KEY, keys), *more], wait=False) if keys else []

    def being_created(keys: Sequence[Key]) -> set[Key]:
        table = f"{server.schema.quoted}.saga_instances"
        return {(saga, id) for saga, id, _ in run(_BEING_CREATED, keys, table)}

    found = run(_LOCKED_OR_ABSENT, keys)
    existing = {(saga, id) for saga, id, exists, _ in found if exists}
    absent = [(saga, id) for saga, id, exists, _ in found if not exists]
    if again and len(absent) > _SAMPLE and len(being_created(sample(absent, _SAMPLE))) == _SAMPLE:
        return existing | {*absent}
    return existing | being_created(absent)
