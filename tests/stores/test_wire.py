"""On the wire a class's own naming rules hold, and in a store its fields' names do."""

from decimal import Decimal
from typing import Any, Literal
from uuid import UUID, uuid4

import attrs
import msgspec
import pydantic
import pytest
from attrs import field, frozen
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from occurrent_saga import Reader, Runner, UnreadableError, stateless, stored
from occurrent_saga.codec import Serializer


def runner_for(cls):
    return Runner([stateless("s").on(cls, lambda _: None).build()])


def without_own_keys(data):
    if isinstance(data, list):
        return list(map(without_own_keys, data))
    if isinstance(data, dict):
        return {key: without_own_keys(it) for key, it in data.items() if key[0] != "$"}
    return data


class Aliased(BaseModel):
    amount_due: int = Field(0, alias="amountDue")


class Generated(BaseModel, alias_generator=to_camel):
    amount_due: int = 0


@pydantic.dataclasses.dataclass(config=ConfigDict(alias_generator=to_camel))
class GeneratedData:
    amount_due: int = 0


class Renamed(msgspec.Struct, rename="camel"):
    amount_due: int = 0


class Named(msgspec.Struct):
    amount_due: int = msgspec.field(default=0, name="amountDue")


@frozen
class Attrs:
    amount_due: int = field(default=0, alias="amountDue")


@frozen
class Private:
    _amountDue: int = 0


KINDS = [
    Aliased(amountDue=250),
    Generated(amountDue=250),
    GeneratedData(amountDue=250),
    Renamed(250),
    Named(250),
    Attrs(250),
    Private(250),
]


@pytest.mark.parametrize("value", KINDS, ids=lambda it: type(it).__name__)
@pytest.mark.parametrize("nested", [False, True])
def test_naming_rules_hold_in_both_directions(value, nested):
    body = {"amountDue": 250}
    if nested:
        outer = attrs.make_class("Outer", {"items": field(type=dict[str, list[type(value)]])})
        value, body = outer({"a_b": [value]}), {"items": {"a_b": [body]}}
    name = type(value).__name__
    with runner_for(type(value)) as runner:
        assert runner.decode(name, body) == value
        assert without_own_keys(runner.encode(value)) == body
        runner.publish(value)
        logged = next(Reader(runner.store).events()).event
        assert "'amountDue'" not in repr(logged)
        assert runner.decode(name, logged) == value


class Directed(BaseModel):
    due: int = Field(0, validation_alias="amountDue", serialization_alias="amount-due")
    city: str = Field("", validation_alias=AliasChoices("town", AliasPath("places", 0, "city")))


def test_each_direction_has_its_own_alias():
    with runner_for(Directed) as runner:
        value = runner.decode(
            "Directed", {"amountDue": 250, "due": 1, "places": [{"city": "Oslo"}]}
        )
        assert (value.due, value.city) == (250, "Oslo")
        assert runner.decode("Directed", {"places": []}).city == ""
        assert runner.encode(value) == {"$type": "Directed", "amount-due": 250, "city": "Oslo"}
        assert runner.decode("Directed", runner.encode(value)) == value


@pydantic.dataclasses.dataclass(
    config=ConfigDict(alias_generator=pydantic.AliasGenerator(to_camel, None, str.upper))
)
class PartlyDeclared:
    amount_due: int = 0
    paid_on: str = Field("", serialization_alias="day")
    paid_by: str = Field("", alias="payer")


def test_a_dataclass_fields_own_alias_wins_over_a_generated_one():
    with runner_for(PartlyDeclared) as runner:
        body = {"amountDue": 250, "paidOn": "Monday", "payer": "Ann"}
        value = runner.decode("PartlyDeclared", body)
        assert (value.amount_due, value.paid_on, value.paid_by) == (250, "Monday", "Ann")
        expected = pydantic.TypeAdapter(PartlyDeclared).dump_python(value, by_alias=True)
        assert without_own_keys(runner.encode(value)) == expected


class Shifted(BaseModel):
    id: int = Field(0, alias="_id")
    legacy: int = Field(0, alias="id")


def test_an_alias_may_be_the_name_of_another_field():
    value = Shifted(_id=1, id=2)
    with runner_for(Shifted) as runner:
        assert runner.decode("Shifted", {"id": 2}) == Shifted(id=2)
        assert runner.decode("Shifted", runner.encode(value)) == value
        runner.publish(value)
        assert next(runner.events()).event == value
        assert runner.decode("Shifted", next(Reader(runner.store).events()).event) == value


class Cat(msgspec.Struct, tag=True):
    name: str


class Dog(msgspec.Struct, tag=True):
    name: str


class Adopted(msgspec.Struct):
    pet: Cat | Dog


def test_a_structs_tag_names_its_class():
    value = Adopted(Dog("rex"))
    with runner_for(Adopted) as runner:
        assert runner.decode("Adopted", msgspec.to_builtins(value)) == value
        assert msgspec.convert(runner.encode(value), Adopted) == value


@pytest.mark.parametrize("key", ["amount_due", "amountDue"])
def test_an_upcaster_may_use_a_fields_name_or_its_alias(key):
    @stored(version=2, upcasters={1: lambda old: {**old, key: old[key] * 100}})
    class Billed(BaseModel, alias_generator=to_camel):
        amount_due: int

    with runner_for(Billed) as runner:
        assert runner.decode("Billed", {"amountDue": 2}).amount_due == 200
        assert runner.decode("Billed", runner.encode(Billed(amountDue=2))).amount_due == 2


def decoded(form, data):
    cls = attrs.make_class("Holder", {"it": field(type=form)})
    with runner_for(cls) as runner:
        return runner.decode("Holder", {"it": data}).it


@pytest.mark.parametrize(
    ("form", "data", "value"),
    [
        (int, 250.0, 250),
        (int, Decimal("12345678901234567891.0"), 12345678901234567891),
        (int | None, 2.5e2, 250),
        (int | str, 250.0, 250),
        (Literal[1, 2], 2.0, 2),
        (tuple[int, ...], [1.0], (1,)),
        (int | float, 250.0, 250.0),
        (int | Decimal, 250.0, Decimal("250.0")),
        (Any, 250.0, 250.0),
    ],
)
def test_a_whole_number_is_an_int_however_it_is_written(form, data, value):
    assert repr(decoded(form, data)) == repr(value)


@pytest.mark.parametrize("data", [1.9, Decimal("1.9"), True, 1e30, Decimal("1e999999999")])
def test_no_other_number_is(data):
    with pytest.raises(UnreadableError, match="not int"):
        decoded(int, data)


class Patch(BaseModel):
    name: str = ""
    email: str | None = None
    token: UUID = Field(default_factory=uuid4)
    parent: "Patch | None" = None


PATCHES = [Patch(name="n"), Patch(email=None), Patch(parent=Patch(name="n")), Patch()]


@pytest.mark.parametrize("patch", PATCHES)
def test_an_unset_field_stays_unset(patch, open_store):
    saga, sent = stateless("s").on(Patch, lambda event: event).build(), []
    handlers = {Patch: lambda command, _: sent.append(command)}
    with Runner([saga], handlers=handlers, store=open_store()) as runner:
        runner.publish(patch)
    with Runner([saga], handlers=handlers, store=open_store()) as runner:
        runner.run_pending()
        copies = [
            sent[0],
            next(runner.events()).event,
            runner.decode("Patch", runner.encode(patch)),
        ]
    for copy in copies:
        assert copy.model_dump(exclude_unset=True) == patch.model_dump(exclude_unset=True)
        assert copy.token == patch.token


def test_no_null_is_sent_for_an_unset_field():
    with runner_for(Patch) as runner:
        assert "email" not in runner.encode(Patch(name="n"))
        assert runner.encode(Patch(email=None))["email"] is None


def test_a_field_that_an_upcaster_fills_is_set():
    @stored("Patch", version=2, upcasters={1: lambda old: {**old, "email": "a@example.com"}})
    class Later(BaseModel):
        name: str = ""
        email: str | None = None

    data = msgspec.json.decode(Serializer([Patch]).write(Patch())[0])
    assert Serializer([Later]).read(data).model_fields_set == {"email"}


def test_older_code_keeps_a_newer_field_unset():
    @stored("Patch")
    class Older(BaseModel):
        name: str = ""

    new, old = Serializer([Patch]), Serializer([Older])
    unknown_fields = old.unknown_fields()
    value = old.read(msgspec.json.decode(new.write(Patch(name="n"))[0]), unknown_fields)
    assert new.read(msgspec.json.decode(old.restored(value, unknown_fields))).model_fields_set == {
        "name"
    }


def test_finding_an_undeclared_class_touches_no_unrelated_one():
    hashed = []

    class Watching(type):
        """As the metaclass of a deprecated class of `typing` is, in Python 3.15."""

        def __hash__(cls):
            hashed.append(cls)
            return id(cls)

    unrelated = Watching("Unrelated", (), {})
    data = msgspec.json.decode(Serializer([object]).write(Attrs(1), learn=True)[0])
    assert Serializer([object]).read(data) == Attrs(1)
    assert unrelated not in hashed
