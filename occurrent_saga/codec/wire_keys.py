"""The keys that a record's fields have on the wire."""

from collections.abc import Iterable
from typing import Any

from ..model.storage import Schema
from .evolution import Data, cast
from .pairs import ConversionError
from .records import Path, Record

_ABSENT = object()


class Keys:
    """Renames the keys of one record's data."""

    def __init__(self, record: Record, schema: Schema) -> None:
        self._schema = schema
        self._tag = record.tag
        self.written = {field.name: field.wire_key or field.name for field in record.fields}
        self._sources = {
            field.name: list(field.sources or [(self.written[field.name],)])
            for field in record.fields
        }
        self._read = {path[0] for paths in self._sources.values() for path in paths}
        # Also accept a field under the key that we write and under its own name, unless another
        # field reads that key.
        taken = set(self._read)
        for name, key in (*self.written.items(), *((name, name) for name in self.written)):
            if key not in taken:
                taken.add(key)
                self._sources[name].append((key,))
        self._aliases = taken - self.written.keys()
        self.shadows = any(
            path[0] != name and path[0] in self.written
            for name, paths in self._sources.items()
            for path in paths
        )
        """Whether one field's alias is the name of another."""

    def to_wire(self, stored: Data) -> Data:
        data = dict(stored)
        if unset := data.pop("$unset", None):
            # To the receiver of a patch, a null would mean "erase this".
            data = {
                key: value for key, value in data.items() if value is not None or key not in unset
            }
            if sent := [name for name in unset if name in data]:
                data["$unset"] = sent
        if "$hide" in data:
            data["$hide"] = [self.written[name] for name in data["$hide"]]
        data = {self.written.get(key, key): value for key, value in data.items()}
        return data | dict([self._tag]) if self._tag else data

    def from_wire(self, data: Data) -> Data:
        """The data as it would be stored, at this code's schema version."""
        if self._tag:
            key, tag = self._tag
            if data.get(key, tag) != tag:
                raise ConversionError(f"it is not {tag!r}", f".{key}")
        fields = self._fields(data)
        unset = data.get("$unset", [])
        if not (isinstance(unset, list) and all(isinstance(name, str) for name in unset)):
            raise ConversionError("it is not a list of names", ".$unset")
        if data.get("$v", 1) != self._schema.version:
            before = fields
            fields = self._cast(data, fields)
            unset = [name for name in unset if before.get(name) == fields.get(name)]
        return fields | {"$v": self._schema.version, "$unset": unset}

    def locate(self, data: Data) -> dict[str, str]:
        """The key that holds each field, for those that are present and not deeper in the data."""
        if self._is_keyed_by_name(data):
            return {name: name for name in self.written}
        found = {
            name: next((path for path in paths if _first(data, [path]) is not _ABSENT), ())
            for name, paths in self._sources.items()
        }
        return {name: str(path[0]) for name, path in found.items() if len(path) == 1}

    def _fields(self, data: Data) -> Data:
        if self._is_keyed_by_name(data):
            return {name: data[name] for name in self.written}
        found = {name: _first(data, paths) for name, paths in self._sources.items()}
        return {name: value for name, value in found.items() if value is not _ABSENT}

    def _is_keyed_by_name(self, data: Data) -> bool:
        """Whether the data has every field's own name and no alias, as in an unmarked export."""
        names = self.written.keys()
        return names <= data.keys() and not names <= self._read and self._aliases.isdisjoint(data)

    def _cast(self, data: Data, fields: Data) -> Data:
        """Cast wire data to this release's schema version.

        A caster sees each field under its name as well as its alias, and may change either.
        """
        result = cast(data | fields, self._schema)
        changed = {
            name: result[name]
            for name in self.written
            if name in result and result[name] != fields.get(name, _ABSENT)
        }
        dropped = fields.keys() - result.keys()
        kept = {name: value for name, value in self._fields(result).items() if name not in dropped}
        known = self._aliases | self.written.keys()
        others = {key: value for key, value in result.items() if key not in known}
        return others | kept | changed


def _first(data: Data, paths: Iterable[Path]) -> Any:
    """The value at the first of these paths that leads to one."""
    for path in paths:
        value: Any = data
        for key in path:
            if isinstance(value, dict):
                value = value.get(key, _ABSENT)
            elif (
                isinstance(value, list) and isinstance(key, int) and -len(value) <= key < len(value)
            ):
                value = value[key]
            else:
                value = _ABSENT
        if value is not _ABSENT:
            return value
    return _ABSENT
