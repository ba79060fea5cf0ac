"""What users declare about how their types are stored."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from attrs import field, frozen

T = TypeVar("T")
Caster: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

ONLY_IF_SET = "occurrent_saga.only_if_set"
"""In the metadata of an attrs field whose default is False: it is stored only when it is true."""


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
    """A class decorator that gives a stored name, former names, and a schema version.

    It works on events, commands, states and entities, and on the classes nested in them.

    - `former` lists the names that the class once had. Keep the very first at the front, because
      the keys of `correlate_by` are stored under it.
    - `upcasters[n]` turns the fields of version n, as JSON data, into those of n + 1. In data from
      other programs, it finds each present field under both its name and its alias.
    - `downcasters[n]` turns version n into n - 1, so that old code can read a newer release's
      values. Fields that the old code does not change keep their newer values.

    When old code saves a state that has fields it does not know, they stay with their record. A
    changed record is matched to the one that it replaces by its place, or in a collection by its
    first field. If that leaves a doubt, the input is left for newer code. After a transaction's
    step, whose effect has happened, the run is `UNKNOWN`.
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
    """Conversions for types that are not stored out of the box, or not the way you want.

    Give it to a runner as `codec=`, or to a builder's `.codec(...)`. `a | b` joins two.

    A value must read back equal and with the same types. A subclass in a field of its base class is
    kept, and so is an `int` in a `float` field. These are refused:

    - A value that does not fit its annotation, such as `1.9` or `True` for an `int`, `None` for a
      `str`, or a list for a `tuple`. Correct it, or widen the annotation.
    - NaN, which equals nothing. Use `None`.
    - Half a surrogate pair in a string. Store bytes.
    - An attribute that is not a field, or a pydantic extra or changed private attribute.
    - A field that `__post_init__` changes each time it runs. Make the change in a factory function.
    - A `defaultdict`, a `deque` with `maxlen`, or a regional zone from pytz or dateutil. Use
      `dict`, `tuple` or `ZoneInfo`. For a zone by itself, store its name.
    - A pydantic `SecretStr`. Convert it with `dump=SecretStr.get_secret_value, load=SecretStr`. It
      is then stored unencrypted, and masked when shown.

    Reading calls a class's `__init__`, and so its validators. That is skipped where it would
    convert the fields twice: for pydantic classes, attrs classes with converters, and classes with
    an `InitVar` or their own `__init__`. An unset pydantic field stays unset.

    In the stored JSON, keys that begin with `$` are the library's own. A value carries its type, as
    `{"$type": "Decimal", "$value": "9.90"}`, only where its annotation does not say it. A mapping
    whose keys are not strings, or begin with `$`, is a list of pairs.

    A class is declared by the arguments of a declared generic too, as `Filter` is by
    `Paged[Filter]`. Under `from __future__ import annotations`, an annotation does not declare a
    class that is defined inside a function, or imported only for type checking.
    """

    conversions: Mapping[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = field(
        factory=dict
    )

    def convert(
        self, cls: type[T], *, dump: Callable[[T], Any], load: Callable[[Any], T]
    ) -> "Codec":
        """A new codec that also stores `cls`, as the JSON data that `dump` gives and `load` takes.

        JSON data is text, finite numbers, bools, None, lists, and dicts with text keys. The round
        trip is checked, by `==` if the type defines it. If the class has a hidden field
        (`repr=False`, or an attrs `repr=` function) at any depth, all of its data is masked when
        shown.
        """
        return Codec({**self.conversions, cls: (dump, load)})

    def __or__(self, other: "Codec") -> "Codec":
        return Codec({**self.conversions, **other.conversions})
