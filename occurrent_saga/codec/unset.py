"""Keeping track of the fields that a pydantic model was not given.

Their values are stored like any other, since a default may come from a factory, or change in a
later release. "$unset" lists their names.
"""

from typing import Any

from .evolution import Data
from .pairs import Hook


def noting_unset(dump: Hook) -> Hook:
    """A model's `dump`, which also lists its unset fields."""

    def dump_model(model: Any) -> Data:
        data: Data = dump(model)
        given = model.model_fields_set
        if not given.issuperset(model.__pydantic_fields__):
            unset = [name for name in model.__pydantic_fields__ if name not in given]
            # Those already listed are the fields of a newer release.
            data["$unset"] = unset + data.get("$unset", [])
        return data

    return dump_model


def mark_unset(model: Any, stored: Data, current: Data) -> None:
    """`current` is `stored` after any upcasting. A field that an upcaster changed counts as set."""
    unchanged = (name for name in stored["$unset"] if stored.get(name) == current.get(name))
    model.model_fields_set.difference_update(unchanged)
