"""Data that another release wrote: casting it between schema versions, and keeping what is new."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import orjson

from ...model.errors import UnreadableError
from ...model.storage import Schema

Data = dict[str, Any]
Path = tuple[str, ...] | None
"""The keys that lead to a record, or None inside a list, where a position identifies nothing."""


def cast(data: Data, schema: Schema) -> Data:
    """A record's fields, as of the version that `schema` describes."""
    version, fields = data.get("$v", 1), _fields(data)
    newer = data.get("$newer")
    if newer and version < schema.version:
        # Older code changed this through a downcaster. Fields that its change did not touch keep
        # the values that they had in the newer version.
        before = cast({**newer["as"], "$v": version}, schema)
        after, was = cast({**fields, "$v": version}, schema), cast(newer["was"], schema)
        return {
            **after,
            **{key: it for key, it in was.items() if before.get(key) == after.get(key)},
        }
    while version != schema.version:
        up = version < schema.version
        caster = (schema.upcasters if up else schema.downcasters).get(version)
        if caster is None:
            raise ValueError(
                f"it was stored at version {version}, and this code has version {schema.version} "
                f"and no {'up' if up else 'down'}caster from {version}"
            )
        fields, version = caster(fields), version + (1 if up else -1)
        if not isinstance(fields, dict):
            raise TypeError(f"a caster returned {type(fields).__name__}, not a dict")
    return fields


class _Kept(NamedTuple):
    path: Path
    known: Data
    unknown: Data


class Leftovers:
    """The fields that this code dropped in reading a newer release's data, ready to be put back.

    A record gets the leftovers of the one that it replaces: the one at the same path, or an equal
    one, or the only one with the same first field. Where that leaves a doubt, nothing is guessed.
    """

    def __init__(self, *, strict: bool) -> None:
        """Unless `strict`, this code removed the fields on purpose, and a doubt drops them."""
        self._strict = strict
        self._kept: dict[str, list[_Kept]] = {}

    def __bool__(self) -> bool:
        return bool(self._kept)

    def collect(self, stored: Any, known: Any, path: Path = ()) -> None:
        """`known` is what this code writes for the value that it read from `stored`."""
        if type(stored) is type(known) is list:
            for pair in zip(stored, known, strict=False):
                self.collect(*pair, None)
        elif type(stored) is type(known) is dict:
            unknown = {k: it for k, it in stored.items() if k not in known and k != "$v"}
            if stored.get("$v", 1) > known.get("$v", 1):
                self._keep(path, known, {"$newer": {"was": stored, "as": _fields(known)}})
            elif unknown and "$type" in known and stored.get("$v") == known.get("$v"):
                self._keep(path, known, unknown)
            for key in stored.keys() & known.keys():
                self.collect(stored[key], known[key], None if path is None else (*path, key))

    def _keep(self, path: Path, known: Data, unknown: Data) -> None:
        self._kept.setdefault(known["$type"], []).append(_Kept(path, known, unknown))

    def restore(self, text: str, *, successor: bool) -> str:
        """A value's text with its leftovers. Only the `successor` of a state is matched by path."""
        data = orjson.loads(text)
        records = [it for it in _records(data, ()) if it[1]["$type"] in self._kept]
        found = [self._match(path if successor else None, record) for path, record in records]
        matched = {id(each) for each in found}
        for (path, record), kept in zip(records, found, strict=True):
            others = self._kept[record["$type"]]
            lost = (each.path is None and id(each) not in matched for each in others)
            if self._strict and successor and kept is None and path is None and any(lost):
                raise _doubt(record)
        # Commands made from the new state are recognised by its records, as they now are.
        successors = [(_copy(record), it) for (_, record), it in zip(records, found, strict=True)]
        for (_, record), (known, kept) in zip(records, successors, strict=True):
            if kept:
                record.update(kept.unknown)
                self._keep(None, known, kept.unknown)
        return orjson.dumps(data).decode()

    def _match(self, path: Path, record: Data) -> _Kept | None:
        candidates = self._kept[record["$type"]]
        for tier in (
            lambda kept: path is not None and kept.path == path,
            lambda kept: kept.known == record,
            lambda kept: _identity(kept.known) == _identity(record),
        ):
            if found := list(filter(tier, candidates)):
                if all(each.unknown == found[0].unknown for each in found):
                    return found[0]
                if self._strict:
                    raise _doubt(record)
        return None


def _doubt(record: Data) -> UnreadableError:
    return UnreadableError(
        f"A newer release gave {record['$type']} fields that this code cannot carry over."
    )


def _fields(data: Data) -> Data:
    return {key: _copy(it) for key, it in data.items() if key[:1] != "$"}


def _identity(record: Data) -> Any:
    return next((it for key, it in record.items() if key[:1] != "$"), None)


def _copy(data: Any) -> Any:
    if type(data) is dict:
        return {key: _copy(it) for key, it in data.items()}
    return list(map(_copy, data)) if type(data) is list else data


def _records(data: Any, path: Path) -> Iterator[tuple[Path, Data]]:
    children: Iterable[tuple[Path, Any]] = ()
    if type(data) is list:
        children = ((None, item) for item in data)
    elif type(data) is dict:
        if "$type" in data:
            yield path, data
        children = ((None if path is None else (*path, key), it) for key, it in data.items())
    for where, child in children:
        yield from _records(child, where)
