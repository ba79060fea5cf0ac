"""What users declare about how their types are stored."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from attrs import field, frozen

T = TypeVar("T")
Caster: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


@frozen
class Schema:
    name: str
    former: tuple[str, ...] = ()
    version: int = 1
    upcasters: Mapping[int, Caster] = field(factory=dict)
    downcasters: Mapping[int, Caster] = field(factory=dict)


def stored(
    name: str | None = None,
    *,
    former: Iterable[str] = (),
    version: int = 1,
    upcasters: Mapping[int, Caster] | None = None,
    downcasters: Mapping[int, Caster] | None = None,
) -> Callable[[type[T]], type[T]]:
    """Give a class its stored name, the names it once had, and a schema version.

    `upcasters[n]` turns the fields of version n into those of n + 1, and `downcasters[n]` turns
    those of version n into those of n - 1.
    """
    if not isinstance(name, str | None):
        raise TypeError("stored needs its parentheses: write @stored(...).")
    if not isinstance(version, int) or isinstance(version, bool):
        raise TypeError(
            f"stored's version must be a whole number, not {version!r}. "
            "Start at version=1, and add 1 with each upcaster."
        )
    names = (former,) if isinstance(former, str) else tuple(former)
    if not all(isinstance(each, str) for each in names):
        raise TypeError('stored\'s former names must be strings. Write former=["OldName"].')

    def declare(cls: type[T]) -> type[T]:
        up, down = dict(upcasters or {}), dict(downcasters or {})
        if missing := [n for n in range(1, version) if n not in up]:
            raise ValueError(
                f"{cls.__name__} is at version {version} but has no upcaster from version "
                f"{missing[0]}. Add upcasters={{{missing[0]}: ...}}."
            )
        schema = Schema(name or cls.__name__, names, version, up, down)
        type.__setattr__(cls, "__stored__", schema)
        _name_of.cache_clear()
        return cls

    return declare


def schema_of(cls: type) -> Schema:
    # Not inherited: a subclass is stored under a name of its own.
    return vars(cls).get("__stored__") or Schema(cls.__name__)


_name_of = lru_cache(maxsize=4096)(lambda cls: schema_of(cls).name)
stored_name: Callable[[type], str] = _name_of


@frozen
class Codec:
    """Conversions for types that are not stored out of the box, or not the way you want."""

    conversions: Mapping[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = field(
        factory=dict
    )

    def convert(
        self, cls: type[T], *, dump: Callable[[T], Any], load: Callable[[Any], T]
    ) -> "Codec":
        """A codec that also stores `cls` as the JSON data that `dump` gives and `load` takes."""
        return Codec({**self.conversions, cls: (dump, load)})

    def __or__(self, other: "Codec") -> "Codec":
        return Codec({**self.conversions, **other.conversions})
