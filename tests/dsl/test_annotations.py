"""A step's return annotation declares its output, whatever its module imports at run time."""

from __future__ import annotations

from functools import partial, wraps
from typing import TYPE_CHECKING

import pytest
from attrs import frozen
from returns.result import Success

from occurrent_saga import DefinitionError, Runner, transaction
from tests.dsl import support

if TYPE_CHECKING:
    from collections.abc import Awaitable

    from billing_client import Invoice, Refusal
    from returns.result import Result

    from occurrent_saga import Context
    from tests.dsl.support import Say


@frozen
class Order:
    id: str


@frozen
class Receipt:
    id: str


def charge(order: Order, context: Context, fee: int = 0) -> Result[Receipt, str]:
    return Success(Receipt(order.id))


async def charge_async(order: Order, context: Context) -> Result[Receipt, Refusal]:
    return Success(Receipt(order.id))


def charge_later(order: Order, context: Context) -> Awaitable[Result[Receipt, str]]:
    return charge_async(order, context)


class Charger:
    def __call__(self, order: Order, context: Context) -> Result[Receipt, str]:
        return Success(Receipt(order.id))


def outcome(step, **options):
    built = transaction("t", entity=Order).step("charge", step, **options).build()
    with Runner([built]) as runner:
        id = runner.begin(built, Order("o"))
        runner.run_pending()
        return runner.result(built, id, timeout=0)


@pytest.mark.parametrize(
    "step",
    [
        charge,
        charge_async,
        charge_later,
        partial(charge, fee=1),
        Charger(),
        Charger().__call__,
        partial(Charger()),
        wraps(charge)(lambda *given: charge(*given)),
    ],
)
def test_a_step_completes_though_its_other_annotations_cannot_be_resolved(step):
    assert outcome(step) == Success(Receipt("o"))


def test_the_output_may_be_imported_for_type_checking_or_defined_in_a_function():
    @frozen
    class Local:
        pass

    def imported(order: Order, context: Context) -> Result[Say, str]:
        return Success(support.Say())

    def local(order: Order, context: Context) -> Result[Local, str]:
        return Success(Local())

    assert outcome(imported) == Success(support.Say())
    assert outcome(local) == Success(Local())


def test_an_output_that_cannot_be_found_is_a_build_error_until_it_is_named():
    def bill(order: Order, context: Context) -> Result[Invoice, str]:
        return Success(Receipt(order.id))

    with pytest.raises(DefinitionError, match=r"step 'charge' .* Invoice.*output="):
        outcome(bill)
    assert outcome(bill, output=Receipt) == Success(Receipt("o"))
