"""On the wire, a class reads and writes as its own library would have it."""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from attrs import frozen
from pydantic import BaseModel, Field, RootModel, SecretStr
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from occurrent_saga import Codec, Context, Reader, Runner, UnreadableError, stateless, stored
from occurrent_saga.integrations.cloudevents import from_message, to_cloudevent

T = TypeVar("T")


def runner_for(*forms, codec=None):
    sagas = [stateless(f"s{at}").on(form, lambda _: None).build() for at, form in enumerate(forms)]
    return Runner(sagas, codec=codec)


def received(form, body, codec=None):
    name = getattr(form, "__origin__", form).__name__
    headers = {"ce-specversion": "1.0", "ce-id": "1", "ce-source": "/s", "ce-type": name}
    with runner_for(form, codec=codec) as runner:
        text = body if isinstance(body, str) else json.dumps(body)
        return from_message(runner, text, headers).event


def sent(command, codec=None):
    return to_cloudevent(command, Context("s", "1"), codec=codec).get_data()


def model(form, **config):
    return pydantic.create_model("Holder", __config__=config, the_part=(form, ...))


def holder(form):
    return attrs.make_class("Holder", {"the_part": attrs.field(type=form)})


@dataclass
class Line:
    amount_due: int = 0


@dataclass
class AliasedLine:
    amount_due: Annotated[int, Field(alias="amountDue")] = 0


class LineDict(TypedDict):
    amount_due: Annotated[int, Field(alias="amountDue")]


class Ids(RootModel[list[int]]):
    pass


class Prices(RootModel[dict[str, int]]):
    pass


@pytest.mark.parametrize(
    ("cls", "body"),
    [
        (model(Line, alias_generator=to_camel), {"thePart": {"amountDue": 250}}),
        (model(list[AliasedLine]), {"the_part": [{"amountDue": 250}]}),
        (model(LineDict | None), {"the_part": {"amountDue": 250}}),
        (model(Ids), {"the_part": [1]}),
        (model(Ids | str), {"the_part": [1]}),
        (model(Prices), {"the_part": {"root": 1}}),
        (model(bytes, ser_json_bytes="hex", val_json_bytes="hex"), {"the_part": "ff00"}),
        (model(datetime, strict=True), {"the_part": "2030-01-01T00:00:00"}),
    ],
)
def test_a_model_is_read_and_written_as_pydantic_does(cls, body):
    own = cls.model_validate_json(json.dumps(body))
    assert received(cls, body) == own
    assert sent(own) == body


class Legacy(BaseModel):
    due: int = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def renamed(cls, data):
        return {"due": data["amountDue"]} if "amountDue" in data else data

    @pydantic.field_validator("due", mode="before")
    @classmethod
    def without_commas(cls, text):
        return int(text.replace(",", ""))


def test_validators_see_the_data_as_it_came_and_run_once():
    body = {"amountDue": "1,000"}
    assert received(Legacy, body).due == 1000
    for outer in holder(Legacy), model(Legacy):
        assert received(outer, {"the_part": body}).the_part.due == 1000


def test_unknown_keys_are_dropped_unless_the_class_forbids_them():
    class Strict(msgspec.Struct, forbid_unknown_fields=True):
        the_part: int

    body = {"the_part": 1, "other": 2}
    assert received(model(int, extra="allow"), body).model_dump() == {"the_part": 1}
    for cls in model(int, extra="forbid"), Strict:
        assert received(cls, {"the_part": 1}).the_part == 1
        with pytest.raises(UnreadableError, match="other"):
            received(cls, body)


class Payment(BaseModel):
    password: str = Field(exclude=True)
    card: str
    pin: Annotated[str, pydantic.PlainSerializer(lambda _: "*", when_used="json")]
    line: Line = Line(1)

    @pydantic.field_serializer("card")
    def masked(self, card):
        return "****" + card[-4:]


def test_what_a_model_excludes_or_masks_is_stored_and_not_sent():
    payment = Payment(password="secret", card="4111222233334444", pin="1234")
    body = {"card": "****4444", "pin": "*", "line": {"amount_due": 1}}
    assert sent(payment) == body
    for outer in holder(list[Payment]), model(list[Payment]):
        assert sent(outer(the_part=[payment])) == {"the_part": [body]}
    with runner_for(Payment) as runner:
        runner.publish(payment)
        assert next(runner.events()).event == payment


def test_defaults_are_sent_unless_the_model_leaves_them_out():
    class Patch(BaseModel):
        kind: Literal["patch"] = "patch"
        name: str | None = None
        email: str | None = None
        active: bool = True

    class Sparse(Patch):
        @pydantic.model_serializer(mode="wrap")
        def only_set(self, dump):
            return {key: it for key, it in dump(self).items() if key in self.model_fields_set}

    assert sent(Patch(name="n")) == {"kind": "patch", "name": "n", "active": True}
    assert sent(Sparse(name="n")) == {"name": "n"}


class Pet(BaseModel):
    name: str


class Dog(Pet):
    tricks: int


class AnyPet(RootModel[Pet]):
    pass


class Ranks(RootModel[dict[int, str]]):
    pass


class Point(NamedTuple):
    x: int
    label: bytes


@dataclass
class Blob:
    content: bytes
    size: Annotated[int, Field(gt=0)]


@frozen
class Filter:
    text: str


class Size(Enum):
    LARGE = 1


CODEC = (
    Codec()
    .convert(SecretStr, dump=SecretStr.get_secret_value, load=SecretStr)
    .convert(IPv4Address, dump=int, load=IPv4Address)
)


@pytest.mark.parametrize(
    ("form", "value"),
    [
        (bytes, b"\xff\x00"),
        (dict[bytes, timedelta], {b"\xff": timedelta(days=1)}),
        (datetime, datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Oslo"))),
        (list[SecretStr], [SecretStr("secret")]),
        (IPv4Address | None, IPv4Address("10.0.0.1")),
        (Pet, Dog(name="rex", tricks=2)),
        (AnyPet, AnyPet(Dog(name="rex", tricks=2))),
        (Ranks, Ranks({1: "a"})),
        (Any, Decimal("1.10")),
        (Literal[Size.LARGE], Size.LARGE),
        (Point, Point(1, b"\xff")),
        (Blob, Blob(b"\xff", 1)),
        (Filter, Filter("a")),
    ],
)
def test_what_pydantic_cannot_know_is_as_in_any_other_class(form, value):
    cls = model(form, arbitrary_types_allowed=True)
    command = cls(the_part=value)
    body = sent(command, CODEC)
    assert body == sent(holder(form)(value), CODEC)
    assert repr(received(cls, body, CODEC)) == repr(command)
    with runner_for(cls, codec=CODEC) as runner:
        assert runner.decode("Holder", runner.encode(command)) == command
        runner.publish(command)
        assert runner.decode("Holder", next(Reader(runner.store).events()).event) == command


def test_a_dataclass_in_a_model_is_validated():
    with pytest.raises(UnreadableError, match="greater than 0"):
        received(model(Blob), {"the_part": {"content": "", "size": 0}})


def test_a_decimal_in_a_model_keeps_its_digits():
    digits = "0.12345678901234567890123"
    assert received(model(Decimal), f'{{"the_part": {digits}}}').the_part == Decimal(digits)


def test_a_model_in_a_model_is_upcast():
    @stored(version=2, upcasters={1: lambda old: {"cents": old["euros"] * 100}})
    class Price(BaseModel, extra="forbid"):
        cents: int

    cls = model(list[Price])
    value = received(cls, {"the_part": [{"euros": 2}]})
    assert value.the_part == [Price(cents=200)]
    assert received(cls, sent(value)) == value


def test_a_refusal_does_not_quote_a_hidden_field():
    class Login(BaseModel):
        password: str = Field(repr=False)

        @pydantic.field_validator("password")
        @classmethod
        def known(cls, password):
            raise ValueError(password)

    with pytest.raises(UnreadableError) as caught:
        received(model(Login), {"the_part": {"password": "hunter2"}})
    assert "hunter2" not in str(caught.value)


class Position(msgspec.Struct, array_like=True, tag=True):
    x: int
    y: int = 0


class Moved(msgspec.Struct):
    to: Position
    via: list[Position | None] = []


class Sparse(msgspec.Struct, omit_defaults=True):
    name: str | None = None
    email: str | None = None
    tags: list[str] = []


class Partial(msgspec.Struct):
    name: str | msgspec.UnsetType = msgspec.UNSET
    email: str | msgspec.UnsetType | None = msgspec.UNSET


@pytest.mark.parametrize(
    "value",
    [
        Moved(Position(1), [Position(2, 3), None]),
        Sparse("n"),
        Partial("$unset"),
        Partial(email=None),
    ],
)
def test_a_struct_is_read_and_written_as_msgspec_does(value):
    body = json.loads(msgspec.json.encode(value))
    assert sent(value) == body
    assert received(type(value), body) == value
    with runner_for(type(value)) as runner:
        runner.publish(value)
        assert next(runner.events()).event == value


def test_a_structs_constraints_hold():
    class Counted(msgspec.Struct):
        counts: list[Annotated[int, msgspec.Meta(gt=0)]]

    assert received(Counted, {"counts": [5]}) == Counted([5])
    with pytest.raises(UnreadableError, match=r"Counted\.counts"):
        received(Counted, {"counts": [-5]})


@frozen
class Paged(Generic[T]):
    query: T


@dataclass
class PagedData(Generic[T]):
    query: T


class PagedStruct(msgspec.Struct, Generic[T]):
    query: T


@pytest.mark.parametrize("generic", [Paged, PagedData, PagedStruct])
@pytest.mark.parametrize(
    ("argument", "data", "value"),
    [
        (Filter, {"text": "a"}, Filter("a")),
        (Decimal, 9.9, Decimal("9.9")),
        (tuple[int, int], [1, 2], (1, 2)),
    ],
)
def test_type_arguments_say_what_a_field_holds(generic, argument, data, value):
    form = generic[argument]
    expected = generic(value)
    assert received(form, {"query": data}) == expected
    assert received(form, sent(expected)) == expected
    assert received(holder(form), {"the_part": {"query": data}}).the_part == expected
    assert sent(holder(form)(expected))["the_part"].keys() == {"query"}


def test_type_arguments_reach_the_fields_of_a_base():
    @frozen
    class Priced(Paged[list[Filter]], Generic[T]):
        price: T | None

    body = {"query": [{"text": "a"}], "price": 9.9}
    assert received(Priced[Decimal], body) == Priced([Filter("a")], Decimal("9.9"))


def test_a_generic_class_may_be_declared_with_several_arguments():
    with runner_for(Paged[Filter], Paged[Decimal]) as runner:
        assert runner.decode("Paged", {"query": {"text": "a"}}) == Paged(Filter("a"))
        assert runner.decode("Paged", {"query": "9.9"}) == Paged(Decimal("9.9"))
