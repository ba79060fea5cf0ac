"""Keeping the stored fields that this release does not know, so as to write them back.

They stay with the object that was read, wherever a reaction moves it. An object that replaces it
inherits them: one in the same field or under the same key, or, in a collection, the only one that
is equal or has the same first field. If the replacement is ambiguous, writing is refused.
"""

from collections.abc import Callable, Iterable, Mapping
from threading import local
from typing import Any

from ..model.errors import UnreadableError
from .evolution import Data, fields_of
from .pairs import COLLECTIONS
from .records import is_record

_RESERVED_KEYS = ("$hide", "$class", "$unset")


class UnknownFields:
    def __init__(self, field_names: Callable[[Any], list[str]]) -> None:
        self._field_names = field_names
        self._kept: dict[int, tuple[Any, Data]] = {}
        """By `id(value)`. Each entry holds the value too, so that its id cannot be reused."""

    def __bool__(self) -> bool:
        return bool(self._kept)

    def note(self, value: Any, stored: Data, known: Data) -> None:
        """Keep the keys of `stored` that this release would not write.

        `known` has the keys that it does write. If `stored` has a newer schema version, `known`
        also has their values after downcasting.
        """
        theirs = stored.get("$v", 1)
        ours = known.get("$v", 1)
        unknown = {
            key: item
            for key, item in stored.items()
            if key not in known and key not in _RESERVED_KEYS
        }
        if theirs > ours:
            unknown = {"$newer": {"was": stored, "as": fields_of(known)}}
        if unknown and theirs >= ours:
            hidden = {"$hide": stored["$hide"]} if "$hide" in stored else {}
            if unset := [name for name in stored.get("$unset", ()) if name in unknown]:
                unknown["$unset"] = unset
            self._kept[id(value)] = value, unknown | hidden

    def of(self, value: Any) -> Data:
        return self._kept[id(value)][1] if id(value) in self._kept else {}

    def inherit(self, old: Any, new: Any) -> None:
        """Pass unknown fields from the parts of `old` to the parts of `new` that replace them."""
        if new is old or id(new) in self._kept:
            return
        if type(new) is type(old) and id(old) in self._kept:
            self._kept[id(new)] = new, self.of(old)
        before = self._parts(old)
        after = self._parts(new)
        if before and after:
            for key in before.keys() & after.keys():
                self.inherit(before[key], after[key])
        elif isinstance(old, COLLECTIONS) and isinstance(new, COLLECTIONS):
            self._inherit_items(old, new)

    def _inherit_items(self, old: Iterable[Any], new: Iterable[Any]) -> None:
        stayed = set(map(id, old)) & set(map(id, new))
        removed = [item for item in old if id(item) not in stayed]
        added = [item for item in new if id(item) not in stayed]
        if not any(map(self._holds_any, removed)):
            return
        for identify in (repr, self._first_field):
            sides: dict[str, tuple[list[Any], list[Any]]] = {}
            for side, items in enumerate((removed, added)):
                for item in items:
                    sides.setdefault(identify(item), ([], []))[side].append(item)
            removed = []
            added = []
            for olds, news in sides.values():
                if len(olds) == len(news) == 1:
                    self.inherit(olds[0], news[0])
                else:
                    removed += olds
                    added += news
        lost = next(filter(self._holds_any, removed), None)
        if lost is not None and not all(map(self._holds_any, added)):
            raise UnreadableError(
                f"A stored {type(lost).__name__} has fields that this code does not know, and "
                "cannot tell where to keep. If they were removed, drop them in an upcaster."
            )

    def _parts(self, value: Any) -> Mapping[Any, Any]:
        if is_record(value.__class__):
            return {name: getattr(value, name) for name in self._field_names(type(value))}
        return value if isinstance(value, Mapping) else {}

    def _first_field(self, item: Any) -> str:
        return repr((type(item), next(iter(self._parts(item).values()), None)))

    def _holds_any(self, value: Any) -> bool:
        parts = self._parts(value).values() or (value if isinstance(value, COLLECTIONS) else ())
        return id(value) in self._kept or any(map(self._holds_any, parts))


class CurrentUnknownFields(local):
    """Hands the unknown fields of the value being read or written to the hooks of its records."""

    reading: UnknownFields | None = None
    writing: UnknownFields | None = None
