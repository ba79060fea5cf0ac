from datetime import datetime
from decimal import Decimal

import pydantic
import pytest
from attrs import field, frozen, validators

from occurrent_saga import Runner, UnreadableError, stateless
from occurrent_saga.codec import Serializer
from tests.stores.test_round_trips import Colour, holder


class Priced(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)


@frozen
class Counted:
    count: int = field(converter=int, validator=validators.gt(0))
    prices: tuple[Priced, ...] = ()


@pytest.mark.parametrize("data", [{"count": 0}, {"count": 1, "prices": [{"cents": -1}]}])
def test_data_from_another_program_must_pass_the_validators(data):
    runner = Runner([stateless("s").on(Counted, lambda _: None).build()])
    assert runner.decode("Counted", {"count": 1, "prices": [{"cents": 1}]}).prices[0].cents == 1
    with pytest.raises(UnreadableError, match="is not valid"):
        runner.decode("Counted", data)


@pytest.mark.parametrize("form", [Colour, Decimal, datetime])
def test_an_error_in_reading_does_not_quote_the_value(form):
    with pytest.raises(
        UnreadableError, match=f"^Holder.it cannot be read: it is not a valid {form.__name__}.$"
    ):
        Serializer([holder(form)]).read({"$type": "Holder", "it": "secret"})
