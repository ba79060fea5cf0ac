"""What is committed reads back equal and of the same types, or is refused, naming the field."""

from __future__ import annotations

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence, Set
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from fractions import Fraction
from functools import cached_property, reduce
from pathlib import Path
from types import MappingProxyType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Final,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Protocol,
    TypedDict,
    TypeVar,
)
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import pydantic
import pytest
from attrs import define, field, frozen
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct, json

from occurrent_saga import (
    Codec,
    DefinitionError,
    EncodingError,
    Issue,
    Metadata,
    Runner,
    Status,
    UnreadableError,
    saga,
    stored,
)
from occurrent_saga.codec import MAX_BYTES, Serializer

T = TypeVar("T")
PARIS = ZoneInfo("Europe/Paris")
UserId = NewType("UserId", int)
Json = int | str | list["Json"] | dict[str, "Json"]


class Colour(Enum):
    RED = "red"
    PAIR = (1, Decimal(2))


class Ranked(IntEnum):
    pass


class Size(Ranked):
    SMALL = 1


class Tier(StrEnum):
    GOLD = "gold"


class Access(Flag):
    READ = 1
    WRITE = 2


@frozen
class Animal:
    name: str


@frozen
class Dog(Animal):
    tricks: int = 0


class Undecorated(Animal):
    pass


@frozen
class Rock:
    name: str


class Named(Protocol):
    name: str


@frozen
class Box(Generic[T]):
    item: T


@frozen
class Tree:
    children: tuple[Tree, ...] = ()


class Point(NamedTuple):
    x: Decimal
    y: int = 0


class Wired(Struct, rename="camel", kw_only=True):
    unit_price: Decimal
    tags: list[str] = []


class Row(TypedDict):
    price: Decimal
    pet: NotRequired[Animal]


@frozen(cache_hash=True)
class Converted:
    cents: int = field(converter=lambda euros: euros * 100)
    tags: tuple[str, ...] = field(converter=tuple, factory=list)


@define(slots=False, kw_only=True)
class Unusual:
    _secret: Decimal = field(repr=False)
    renamed: int = field(alias="other")
    total: int = field(init=False)

    def __attrs_post_init__(self):
        self.total = self.derived = self.renamed + 1

    @cached_property
    def double(self):
        return self.total * 2


@dataclasses.dataclass(frozen=True, slots=True)
class Plain:
    class Kind(Enum):
        NEW = 1

    limit: ClassVar[int] = 3
    kind: Kind
    date: date
    notes: list[str] = dataclasses.field(default_factory=list, kw_only=True)


@dataclasses.dataclass
class Seeded:
    seed: dataclasses.InitVar[int]
    value: int = dataclasses.field(init=False)

    def __post_init__(self, seed):
        self.value = seed * 2


@dataclasses.dataclass
class Doubling:
    value: int

    def __post_init__(self):
        self.value *= 2


class Model(pydantic.BaseModel):
    order_id: UUID = pydantic.Field(alias="orderId")
    cents: int
    at: pydantic.AwareDatetime
    link: pydantic.HttpUrl | None = None
    sizes: list[Annotated[int, pydantic.Field(gt=0)]] = []
    parent: Model | None = None
    _scratch: int = 0

    @pydantic.field_validator("cents")
    @classmethod
    def _from_euros(cls, euros):
        return euros * 100


class ByValue(pydantic.BaseModel, use_enum_values=True):
    colours: list[Colour]
    colour: Colour = Colour.RED


class Open(pydantic.BaseModel, extra="allow"):
    password: pydantic.SecretStr | None = None
    data: pydantic.JsonValue = None


class Wrapper(pydantic.BaseModel, Generic[T]):
    item: T


@pydantic.dataclasses.dataclass
class Validated:
    cents: Annotated[int, pydantic.AfterValidator(lambda n: n * 100)] = pydantic.Field(alias="eur")


def changed(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def unusual(**attributes):
    value = Unusual(secret=Decimal(1), other=2)
    assert value.double == 6
    return changed(value, **attributes)


def model(**more):
    return Model(orderId=UUID(int=1), cents=2, at=datetime(2030, 1, 1, tzinfo=PARIS), **more)


KEPT = [
    *((int, n) for n in (0, 2**64 - 1, 2**64, -(2**63) - 1, 10**400)),
    *((float, x) for x in (0.1, -0.0, 1.0, 1e300, float("-inf"), 3, 2**70)),
    *((str, text) for text in ("", '\0\n"\\\u2028', "é👩‍💻", "$type")),
    *((Decimal, Decimal(text)) for text in ("1.10", "-0", "1E+3", "Infinity", "0." + "1" * 60)),
    *((timedelta, it) for it in (timedelta(0), timedelta(0, 10), timedelta.max, timedelta.min)),
    (timedelta, timedelta(microseconds=-1)),
    *((datetime, datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=fold)) for fold in (0, 1)),
    *((datetime, datetime(2030, 3, 31, 2, 30, tzinfo=PARIS, fold=fold)) for fold in (0, 1)),
    (datetime, datetime(1, 1, 1, tzinfo=timezone(timedelta(hours=5, seconds=1)))),
    (datetime, datetime.max),  # noqa: DTZ901
    (time, time(9, 30, tzinfo=PARIS)),
    (bytes, bytes(range(256))),
    (Fraction, Fraction(1, 3)),
    (Colour, Colour.PAIR),
    (Ranked, Size.SMALL),
    (Access, Access.READ | Access.WRITE),
    (UserId, UserId(1)),
    (Final[Decimal], Decimal(1)),
    (Annotated[date, "due"], date(2030, 1, 1)),
    (Literal["a", 1, Tier.GOLD], Tier.GOLD),
    (tuple[int, Decimal], (1, Decimal(1))),
    (tuple[tuple[int, ...], ...], ((), (1,))),
    (frozenset[Animal], frozenset({Dog("rex")})),
    (Animal, Undecorated("x")),
    (deque[UUID], deque([UUID(int=1)])),
    *((Sequence[Decimal], kind([Decimal(1)])) for kind in (list, tuple)),
    *((Set[int], kind([1])) for kind in (set, frozenset)),
    *((Mapping[str, int], kind({"b": 1, "a": 2})) for kind in (dict, OrderedDict, Counter)),
    (Mapping[int, date], MappingProxyType({1: date.max})),
    (Counter[Tier], Counter([Tier.GOLD])),
    (dict[tuple[int, int], Animal], {(1, 2): Dog("rex")}),
    (dict[str, Any], {"$type": "Animal", "name": "x"}),
    (dict[str, Any] | Animal, {"$type": "dict", "$value": [], "$v": 2}),
    (Any, {1: 1, "1": 1.0, None: True, (1,): {b"x"}, Decimal(2): [date.min, OrderedDict()]}),
    (Json, {"a": [1, {"b": ["c"]}]}),
    (Row, {"price": Decimal(1), "pet": Dog("rex")}),
    *((int | bool | float | None, it) for it in (1, True, 1.0, None, 2**64)),
    *((str | Decimal | Tier, it) for it in ("1", Decimal(1), "gold", Tier.GOLD)),
    *((date | datetime, it) for it in (date.min, datetime(2030, 1, 1, tzinfo=UTC))),
    *((list[Decimal] | list[str], it) for it in ([Decimal(1)], ["1"])),
    *((Animal | Rock | None, it) for it in (Animal("x"), Dog("x"), Rock("x"), None)),
    (list[Animal | tuple[Rock | int, ...]], [(Rock("x"), 1), Dog("x")]),
    (Named | Rock, Rock("x")),
    (Box[Animal], Box(Dog("rex"))),
    (Box[Box[Decimal]], Box(Box(Decimal(1)))),
    (Box[TypeVar("Pet", bound=Animal)], Box(Dog("rex"))),
    (Tree, Tree((Tree((Tree(),)),))),
    (Point | tuple, Point(Decimal(1))),
    (Wired | None, Wired(unit_price=Decimal(1), tags=["a"])),
    (Metadata, Metadata("e-1", headers=MappingProxyType({"tenant": "t"}))),
    (Converted, Converted(2, ["a"])),
    (Unusual, unusual(total=9)),
    (Plain, Plain(Plain.Kind.NEW, date.min, notes=["a"])),
    (Seeded, Seeded(2)),
    (Model, model(link="https://example.com/a", sizes=[1], parent=model())),
    (ByValue, ByValue(colours=[Colour.RED])),
    (Open, Open(data={"a": [1, None]})),
    (Wrapper[Decimal], Wrapper[Decimal](item="1.0")),
    (pydantic.RootModel[list[date]], pydantic.RootModel[list[date]]([date.min])),
    (Validated, Validated(eur=2)),
]
REFUSED = [
    (int, 1.9, "a float, not int"),
    (int, True, "a bool, not int"),
    (int, "1", "a str, not int"),
    (int, Size.SMALL, "a Size, not int"),
    (int, 10**5000, "digits"),
    (str, None, "None, not str"),
    (str, Tier.GOLD, "a Tier, not str"),
    (str, "\ud800", "surrogate"),
    (float, float("nan"), "NaN"),
    (Decimal, Decimal("sNaN"), "NaN"),
    (Decimal, 1.5, "a float, not Decimal"),
    (date, datetime(2030, 1, 1, tzinfo=UTC), "a datetime, not date"),
    (Tier, "gold", "a str, not Tier"),
    (Literal["a"], "b", "not one of 'a'"),
    (tuple[int, ...], [1], "a list, not tuple"),
    (tuple[int, int], (1,), "not a tuple of 2"),
    (tuple[Decimal, int], Point(Decimal(1)), "a Point"),
    (list[int], [1, "2"], "a str, not int"),
    (dict[str, int], {1: 1}, "an int, not str"),
    (dict[str, int], defaultdict(int), "a defaultdict, not dict"),
    (deque[int], deque(maxlen=2), "maxlen"),
    (Animal, Rock("x"), "a Rock, not Animal"),
    (Animal, None, "None, not Animal"),
    (Animal | None, Dog("x", 1.5), r"\.tricks cannot be stored: it is a float"),
    (Any, Rock("x"), "Rock is not declared"),
    (Any, print, "needs a conversion"),
    (Path, Path("a"), "needs a conversion; add one to a Codec"),
    (Doubling, Doubling(1), r"\.value cannot be stored: it would not read back equal"),
    (Unusual, unusual(note="x"), r"\.note cannot be stored: it is not a field"),
    (Unusual, unusual(derived=0), r"\.derived cannot"),
    (Open, Open(unknown=1), r"\.unknown cannot"),
    (Open, Open(password="x"), r"\.password cannot"),
    (Model, changed(model(), _scratch=1), r"\._scratch cannot"),
]


def holder(form):
    return attrs.make_class("Holder", {"field": field(type=form)}, frozen=True, slots=True)


def trip(value, *types, codec=None):
    """Written twice, since the second may take a shortcut, and read by a new serializer."""
    types = types or (type(value),)
    writer = Serializer(types, codec)
    text, again = writer.write(value)[0], writer.write(value)[0]
    assert text == again
    return Serializer(types, codec).read(json.decode(text))


def named(cases):
    return [f"{at}-{type(case[1]).__name__}" for at, case in enumerate(cases)]


@pytest.mark.parametrize(("form", "value"), KEPT, ids=named(KEPT))
def test_a_value_reads_back_equal_and_of_the_same_types(form, value):
    given = holder(form)(value)
    copy = trip(given)
    assert (copy, repr(copy.field)) == (given, repr(value))


@pytest.mark.parametrize(("form", "value", "why"), REFUSED, ids=named(REFUSED))
def test_a_value_that_would_drift_is_refused_naming_the_field(form, value, why):
    with pytest.raises(EncodingError, match=rf"^Holder\.field.*{why}"):
        trip(holder(form)(value))


def test_a_class_that_was_right_before_is_still_checked():
    serializer = Serializer([Dog])
    serializer.write(Dog("rex"))
    for wrong in (Dog(None), Dog("rex", True), Dog("\ud800")):
        with pytest.raises(EncodingError, match=r"Dog\.(name|tricks)"):
            serializer.write(wrong)
    assert serializer.read(json.decode(serializer.write(Dog("x", 2**64))[0])) == Dog("x", 2**64)


SCALARS = st.one_of(
    *map(st.from_type, (type(None), bool, int, bytes, date, timedelta, UUID, Fraction)),
    st.text() | st.sampled_from(["$type", "$value", "dict"]),
    st.floats(allow_nan=False),
    st.decimals(allow_nan=False),
    st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda it: it.replace(fold=0)),
    st.sampled_from([*Colour, Dog("rex")]),
)


@given(
    st.recursive(
        SCALARS,
        lambda inner: st.one_of(
            st.lists(inner),
            st.lists(inner).map(tuple),
            st.frozensets(SCALARS, max_size=1),
            st.dictionaries(SCALARS, inner),
            st.builds(Box, inner),
        ),
        max_leaves=8,
    )
)
def test_any_nesting_of_ordinary_types_reads_back_with_no_annotation(value):
    assert repr(trip(Box(value), Box, Colour, Animal)) == repr(Box(value))


def test_a_runner_keeps_every_kind_of_value_across_a_restart(open_store):
    forms = {f"f{at}": field(type=form) for at, (form, _) in enumerate(KEPT)}
    event, state, command = (attrs.make_class(name, forms) for name in ("Ev", "St", "Cmd"))
    values, sent = [value for _, value in KEPT], []
    keeper = (
        saga("keeper", state=state)
        .correlate_all(lambda _: "k")
        .starts_on(event)
        .evolve(event, lambda *_: state(*values))
        .react(event, lambda *_: [Issue(command(*values))])
        .build()
    )
    handlers = {command: lambda it, _: sent.append(it)}
    with Runner([keeper], handlers=handlers, store=open_store()) as runner:
        runner.publish(event(*values))
    with Runner([keeper], handlers=handlers, store=open_store()) as runner:
        runner.run_pending()
        found = [next(runner.events()).event, runner.instance(keeper, "k").state, *sent]
    assert repr(found) == repr([event(*values), state(*values), command(*values)])


def test_a_runner_refuses_a_drifting_event_and_parks_on_a_drifting_state(open_store):
    halver = (
        saga("halver", state=Dog)
        .correlate_all(lambda e: e.name)
        .starts_on(Dog)
        .evolve(Dog, lambda _, e: Dog(e.name, e.tricks / 2))
        .build()
    )
    with Runner([halver], store=open_store()) as runner:
        with pytest.raises(EncodingError, match=r"Dog\.tricks"):
            runner.publish(Dog("rex", 1.9))
        assert list(runner.events()) == []
        runner.publish(Dog("rex", 1))
        instance = runner.instance(halver, "rex")
    assert instance.status is Status.PARKED and "Dog.tricks" in instance.reason


@pytest.mark.parametrize("form", [Path, Path | int, Any])
def test_a_conversion_stores_a_type_of_ones_own_and_its_subclasses(form):
    codec = Codec().convert(Path, dump=str, load=Path)
    value = holder(list[form])([Path("a/b")])
    assert trip(value, codec=codec) == value


def test_a_saga_can_carry_its_own_conversions(open_store):
    event = holder(Path)
    builder = saga("s", state=Path).correlate_all(lambda _: "k").starts_on(event)
    builder = builder.codec(Codec().convert(Path, dump=str, load=Path))
    built = builder.evolve(event, lambda _, e: e.field / "b").build()
    with Runner([built], store=open_store()) as runner:
        runner.publish(event(Path("a")))
    with Runner([built], store=open_store()) as runner:
        assert runner.instance(built, "k").state == Path("a/b")


def test_a_conversion_overrides_the_usual_way():
    codec = Codec().convert(date, dump=date.toordinal, load=date.fromordinal)
    cls = holder(date)
    assert Serializer([cls], codec).write(cls(date.min))[0] == '{"$type":"Holder","field":1}'


def test_a_conversion_that_loses_something_is_refused():
    codec = Codec().convert(complex, dump=lambda it: it.real, load=complex)
    assert trip(holder(Any)(1 + 0j), codec=codec).field == 1
    with pytest.raises(EncodingError, match=r"Holder\.field.*would not read back equal"):
        trip(holder(complex)(1 + 1j), codec=codec)


def test_classes_defined_in_a_function_find_each_other_in_any_order():
    @frozen
    class Inner:
        next: Inner | None

    @dataclasses.dataclass
    class Outer:
        inner: Inner

    value = Outer(Inner(Inner(None)))
    assert trip(value, Outer, Inner) == trip(value, Inner, Outer) == value
    with pytest.raises(DefinitionError, match="Outer cannot be resolved: name 'Inner'"):
        Runner([saga("s", state=Outer).correlate_all(id).starts_on(Rock).build()])


def test_a_usual_type_that_is_imported_only_for_type_checking_is_known():
    cls = attrs.define(type("Late", (), {"__annotations__": {"x": "UUID"}, "__module__": "this_"}))
    assert trip(cls(UUID(int=1))) == cls(UUID(int=1))


def test_a_class_is_stored_under_its_own_name_and_may_move_or_be_renamed():
    text = Serializer([Rock]).write(Rock("x"))[0]
    assert text == '{"$type":"Rock","name":"x"}'
    moved = attrs.make_class("Rock", ["name"])
    renamed = stored(former=["Rock"])(attrs.make_class("Stone", ["name"]))
    for cls in (moved, renamed):
        assert Serializer([cls]).read(json.decode(text)) == cls("x")


def test_another_programs_data_may_use_a_models_aliases():
    data = {"orderId": str(UUID(int=1)), "cents": 200, "at": "2029-12-31T23:00:00Z"}
    assert Serializer([Model]).read({"$type": "Model", **data}) == model()


def test_two_classes_cannot_share_a_stored_name():
    with pytest.raises(DefinitionError, match=r"both be stored as 'Rock'.*@stored"):
        Serializer([Rock, attrs.make_class("Rock", [])])
    other = stored("other.Rock")(attrs.make_class("Rock", []))
    assert trip([Rock("x"), other()], Rock, other) == [Rock("x"), other()]


def test_a_class_of_ones_own_may_be_called_counter():
    own = attrs.make_class("Counter", ["n"])
    assert trip(own(Counter("a"))) == own(Counter("a"))


def test_a_subclass_defined_later_is_found_whatever_else_is_declared():
    base = attrs.make_class("Base", [])
    writer, reader = Serializer([Row, Named, base]), Serializer([base])
    later = attrs.make_class("Later", ["n"], bases=(base,))
    assert reader.read(json.decode(writer.write(later(1))[0])) == later(1)


@pytest.mark.parametrize("name", ["Dog", "os.system", "subprocess.Popen"])
def test_stored_text_cannot_name_a_class_that_was_not_declared(name):
    with pytest.raises(UnreadableError, match=f"no class is known as '{name}'"):
        Serializer([Rock]).read({"$type": name, "name": "x"})


@pytest.mark.parametrize(
    ("before", "after", "value"),
    [(Decimal, Decimal | None | int, Decimal(1)), (Sequence[int], tuple[int, ...], (1,))],
)
def test_an_annotation_may_be_widened_or_narrowed(before, after, value):
    old, new = holder(before), holder(after)
    text = Serializer([old]).write(old(value))[0]
    assert repr(Serializer([new]).read(json.decode(text))) == repr(new(value))


def nested(depth, width=1):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: "x" * MAX_BYTES, "the limit is 16,777,216"),
        (lambda: [None] * 1_000_001, "more than 1,000,000 items"),
        (lambda: nested(4, width=400_000), "more than 1,000,000 items"),
        (lambda: nested(101), "nested more than 100 deep"),
        (lambda: nested(10_000), "nested too deeply"),
        (looped, "holds itself"),
    ],
)
def test_a_value_past_a_limit_is_refused_and_the_next_is_not(make, why):
    serializer = Serializer([Box])
    with pytest.raises(EncodingError, match=why):
        serializer.write(Box(make()))
    assert serializer.write(Box(nested(90)))[1] == Box(nested(90))


@pytest.mark.parametrize(
    "data",
    [Decimal(1), {1: 2}, b"x", {1}, [float("nan")], reduce(lambda it, _: [it], range(200), [])],
    ids=lambda it: str(it)[:10],
)
def test_a_conversion_must_give_json_data(data):
    class Opaque:
        pass

    codec = Codec().convert(Opaque, dump=lambda _: data, load=lambda _: Opaque())
    with pytest.raises(EncodingError, match=r"is not JSON data|nested more than 100 deep"):
        Serializer([], codec).write(Opaque())


def test_an_upcaster_that_raises_is_named_even_inside_a_list():
    @stored(version=2, upcasters={1: lambda old: old["cents"]})
    @frozen
    class Line:
        price: int

    with pytest.raises(UnreadableError, match=r"Line's caster from 1 raised KeyError\('cents'\)"):
        Serializer([Line]).read([{"$type": "Line", "price": 1}])
