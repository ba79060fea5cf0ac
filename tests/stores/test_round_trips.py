"""A serializer that has seen many values must treat each as one that has seen none does."""

from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, NamedTuple

import pytest
from attrs import frozen
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import json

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


def holder(form):
    @frozen
    class Holder:
        it: form

    return Holder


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
@settings(max_examples=10)
@given(st.lists(values, min_size=25))
def test_experience_changes_no_answer(form, items):
    cls = holder(form)
    types = [cls, Flat, Point, Colour]
    seasoned = Serializer(types)
    for item in [1, "a", 1.5, Decimal(2), (1, 2), *items]:
        assert written(seasoned, cls(item)) == written(Serializer(types), cls(item))


def test_a_mutable_part_is_copied_every_time():
    cls = holder(tuple[list[int], ...])
    serializer, value = Serializer([cls]), cls(([1],))
    assert all(serializer.write(value)[1].it[0] is not value.it[0] for _ in range(3))
