"""A serializer that has seen many values must treat each as one that has seen none does."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from inspect import getsource
from math import isqrt
from typing import Any, Literal, NamedTuple

import pytest
from attrs import Factory, define, field, frozen, validators
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import defstruct, json
from pydantic import AliasPath, BaseModel, ConfigDict, Field, create_model
from pydantic_core import core_schema

from occurrent_saga import EncodingError
from occurrent_saga.codec import Serializer


class Colour(Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: int


@frozen
class Flat:
    it: int | None


def holder(form, kind=frozen):
    return kind(type("Holder", (), {"__annotations__": {"it": form}}))


def model(cls):
    config = ConfigDict(arbitrary_types_allowed=True)
    return create_model("Holder", __config__=config, it=(cls.__annotations__["it"], ...))


def struct(cls):
    return defstruct("Holder", list(cls.__annotations__.items()))


def make(cls, it):
    return cls.model_construct(it=it) if issubclass(cls, BaseModel) else cls(it)


MUTABLE_KINDS = [define, dataclass, struct, model]


FORMS = [Any, int, float, str, Decimal, datetime, Literal[1, "a"], tuple[int, int], tuple[Any, ...]]
FORMS += [list[Flat], dict[str, int], Colour | int | Flat]
leaves = st.sampled_from(
    [
        *(None, True, 1, 2, 2**70, 1.5, float("nan"), float("inf"), "a", "b", "\ud800", Colour.RED),
        *(Decimal(1), Decimal("NaN"), datetime.fromisoformat("2030-01-01T00:00Z"), Point(1, 2)),
    ]
)
values = st.recursive(
    leaves,
    lambda it: st.one_of(
        st.builds(Flat, it),
        st.lists(it, max_size=2),
        st.lists(it, max_size=2).map(tuple),
        st.dictionaries(st.sampled_from(["k", "$type", 1]), it, max_size=2),
    ),
    max_leaves=3,
)


def written(serializer, value):
    try:
        text, copy = serializer.write(value)
    except EncodingError as error:
        return str(error)
    return text, repr(copy), repr(serializer.read(json.decode(text)))


@pytest.mark.parametrize("form", FORMS, ids=str)
@settings(max_examples=15)
@given(st.lists(values, min_size=25), st.sampled_from([frozen, *MUTABLE_KINDS]))
def test_experience_changes_no_answer(form, items, kind):
    cls = holder(form, kind)
    types = [cls, Flat, Point, Colour]
    seasoned = Serializer(types)
    for item in [1, "a", 1.5, Decimal(2), (1, 2), *items]:
        value = make(cls, item)
        assert written(seasoned, value) == written(Serializer(types), value)


def test_a_mutable_part_is_copied_every_time():
    cls = holder(tuple[list[int], ...])
    serializer, value = Serializer([cls]), cls(([1],))
    assert all(serializer.write(value)[1].it[0] is not value.it[0] for _ in range(3))


@pytest.mark.parametrize("kind", MUTABLE_KINDS)
def test_a_mutable_record_is_copied_every_time(kind):
    cls = holder(int, kind)
    serializer, value = Serializer([cls]), make(cls, 1)
    copies = [serializer.write(value)[1] for _ in range(3)]
    value.it = 2
    assert [copy.it for copy in copies] == [1, 1, 1]


@dataclass
class OwnInit:
    it: int

    def __init__(self, it):
        self.it = max(it, 0)


@dataclass
class OwnSetter:
    it: int

    def __setattr__(self, name, value):
        vars(self)[name] = max(value, 0)


@define(slots=False)
class Validated:
    it: int = field(validator=validators.ge(0))


class Adjusted(BaseModel):
    it: int

    def model_post_init(self, _):
        self.it = max(self.it, 0)


def at_a_prompt(source):
    """Its functions have no file, and in that are like generated ones."""
    scope = {"dataclass": dataclass, "__name__": __name__}
    exec(compile(source, "<stdin>", "exec"), scope)
    return scope["OwnInit"]


@dataclass(frozen=True)
class FrozenOwnInit:
    it: int

    def __init__(self, it):
        vars(self)["it"] = max(it, 0)


@dataclass
class OwnNew:
    it: int

    def __new__(cls, it):
        isqrt(it)
        return super().__new__(cls)


@define(slots=False)
class Derived:
    it: int
    root: int = field(init=False, default=Factory(lambda self: isqrt(self.it), takes_self=True))


@define(slots=False)
class Prepared:
    it: int

    def __attrs_pre_init__(self, it):
        isqrt(it)


BUILT_BY_USERS = [OwnInit, OwnSetter, Validated, Adjusted, FrozenOwnInit, OwnNew, Derived, Prepared]


@pytest.mark.parametrize("cls", [*BUILT_BY_USERS, at_a_prompt(getsource(OwnInit))])
def test_a_value_that_a_users_code_builds_is_checked_every_time(cls):
    serializer, value = Serializer([cls]), cls(it=1)
    serializer.write(value, copy=False)
    vars(value)["it"] = -1
    with pytest.raises(EncodingError):
        serializer.write(value, copy=False)


def test_a_models_extra_field_is_refused_however_many_had_none():
    class Open(BaseModel, extra="allow"):
        it: int

    serializer = Serializer([Open])
    serializer.write(Open(it=1))
    with pytest.raises(EncodingError, match="more"):
        serializer.write(Open(it=1, more=2), copy=False)


def test_so_is_a_named_tuple_with_its_own_new():
    class Clamped(Point):
        def __new__(cls, x, y):
            return super().__new__(cls, max(x, 0), y)

    serializer = Serializer([Clamped])
    serializer.write(Clamped(1, 1))
    with pytest.raises(EncodingError, match="read back equal"):
        serializer.write(Clamped(1, 1)._replace(x=-1))


class Address:
    """As pydantic's `EmailStr`, it checks and tidies a plain string."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return core_schema.str_schema(pattern="@", to_lower=True)


@pytest.mark.parametrize("kind", [frozen, *MUTABLE_KINDS])
@pytest.mark.parametrize("text", ["nobody", "Ann@shop"])
def test_text_that_a_pydantic_type_would_refuse_or_change_is_never_stored(kind, text):
    cls = holder(list[Address], kind)
    serializer = Serializer([cls])
    serializer.write(make(cls, ["ann@shop"]))
    with pytest.raises(EncodingError, match=r"Holder\.it"):
        serializer.write(make(cls, [text]), copy=False)


def test_a_field_whose_alias_leads_into_another_field_is_checked_every_time():
    class Person(BaseModel):
        first: str = Field(validation_alias=AliasPath("names", 0))
        names: list[str]

    serializer, value = Serializer([Person]), Person(names=["Ann"])
    serializer.write(value)
    value.first = "Bob"
    with pytest.raises(EncodingError, match="first"):
        serializer.write(value, copy=False)
