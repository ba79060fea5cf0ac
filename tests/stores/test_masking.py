"""A hidden field is not shown, however its class is stored."""

from typing import Any, TypedDict

import attrs
import pydantic
import pytest
from attrs import field, frozen
from pydantic import SecretStr

from occurrent_saga import Codec, EncodingError, Reader, Runner, saga, stateless
from occurrent_saga.console.values import inline, leaves, masked


@frozen
class Card:
    number: str = field(repr=False)


@frozen
class Wallet:
    card: Card


class Row(TypedDict):
    card: Card


CARD = Card("4242-secret")
CARDS = Codec().convert(Card, dump=lambda card: {"n": card.number}, load=lambda it: Card(it["n"]))
WALLETS = Codec().convert(Wallet, dump=lambda it: it.card.number, load=lambda it: Wallet(Card(it)))


@pytest.mark.parametrize(
    ("form", "value", "codec"),
    [
        (Card, CARD, None),
        (Card, CARD, CARDS),
        (Any, [CARD], CARDS),
        (list[Card] | None, [CARD], CARDS),
        (dict[Card, int], {CARD: 1}, CARDS),
        (Row, {"card": CARD}, CARDS),
        (Wallet, Wallet(CARD), WALLETS),
    ],
)
def test_stored_data_is_shown_without_its_hidden_fields(form, value, codec):
    event = attrs.make_class("Paid", {"order": field(type=str), "means": field(type=form)})
    builder = saga("s", state=event).correlate_all(lambda e: e.order).starts_on(event)
    with Runner([builder.evolve(event, lambda _, e: e).build()], codec=codec) as runner:
        runner.publish(event("o-1", value))
        reader = Reader(runner.store)
        instance = reader.instance("s", "o-1")
        views = [instance, reader.history("s", "o-1"), next(reader.events())]
        assert runner.decode("Paid", instance.state) == event("o-1", value)
    state = instance.state
    for shown in (masked(state), inline(state), [it.after for it in leaves(state)], *views):
        assert "o-1" in repr(shown)
        assert "secret" not in repr(shown)


def test_a_converted_event_is_masked_whole():
    with Runner([stateless("s").on(Card, lambda _: None).build()], codec=CARDS) as runner:
        runner.publish(CARD)
        assert inline(next(Reader(runner.store).events()).event) == "Card(***)"
        assert next(runner.events()).event == CARD


class Login(pydantic.BaseModel):
    password: SecretStr


@frozen
class PlainLogin:
    password: SecretStr | None


@pytest.mark.parametrize("cls", [Login, PlainLogin])
def test_a_secret_is_refused_with_a_remedy_that_works(cls):
    built, event = stateless("s").on(cls, lambda _: None).build(), cls(password=SecretStr("hush"))
    with Runner([built]) as runner, pytest.raises(EncodingError, match=r"\.password") as refusal:
        runner.publish(event)
    remedy = "Codec().convert(SecretStr, dump=SecretStr.get_secret_value, load=SecretStr)"
    assert remedy in str(refusal.value)
    with Runner([built], codec=eval(remedy)) as runner:
        runner.publish(event)
        assert next(runner.events()).event == event
        assert runner.decode(cls.__name__, runner.encode(event)) == event
        assert "hush" not in inline(next(Reader(runner.store).events()).event)


def test_a_field_with_a_repr_function_is_masked():
    @frozen
    class Login:
        password: str = field(repr=lambda _: "***")

    with Runner([stateless("s").on(Login, lambda _: None).build()]) as runner:
        runner.publish(Login("hunter2"))
        assert "hunter2" not in repr(list(Reader(runner.store).events()))
