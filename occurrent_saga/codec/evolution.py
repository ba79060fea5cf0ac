"""Casting a record's data between schema versions."""

from copy import deepcopy
from typing import Any

from ..model.storage import Schema
from .pairs import ConversionError

Data = dict[str, Any]


def cast(data: Data, schema: Schema) -> Data:
    """Upcast or downcast a record's data to the version that `schema` describes."""
    version = data.get("$v", 1)
    fields = deepcopy(fields_of(data))
    if type(version) is not int:
        raise ConversionError("its version is not a whole number")
    newer = data.get("$newer")
    if newer and version < schema.version:
        # Older code changed this through a downcaster. Fields that its change did not touch keep
        # the values that they had in the newer version.
        before = cast({**newer["as"], "$v": version}, schema)
        after = cast({**fields, "$v": version}, schema)
        was = cast(newer["was"], schema)
        return {
            **after,
            **{key: value for key, value in was.items() if before.get(key) == after.get(key)},
        }
    while version != schema.version:
        up = version < schema.version
        caster = (schema.upcasters if up else schema.downcasters).get(version)
        if caster is None:
            raise ConversionError(
                f"it was stored at version {version}, and this code has version {schema.version} "
                f"and no {'up' if up else 'down'}caster from {version}"
            )
        try:
            fields = caster(fields)
        except Exception as error:
            raise ConversionError(
                f"{schema.name}'s caster from {version} raised {error!r}"
            ) from None
        version += 1 if up else -1
        if not isinstance(fields, dict):
            raise ConversionError(f"a caster returned {type(fields).__name__}, not a dict")
    return fields


def fields_of(data: Data) -> Data:
    """A record's data without the library's own keys, which begin with "$"."""
    return {key: it for key, it in data.items() if key[:1] != "$"}
