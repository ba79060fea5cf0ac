"""Sagas with one bug each, and what `explore` must say about it."""

import random
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from itertools import count
from uuid import UUID, uuid4

from attrs import define, evolve, field, frozen

from occurrent_saga import (
    END,
    NEXT,
    STAY,
    CancelTimeout,
    CommandFailed,
    Issue,
    Phase,
    StartTimeout,
    UndoStep,
    event,
    flow,
    goto,
    on,
    saga,
    stateless,
    timeout,
    transaction,
    when,
)

HOUR = timedelta(hours=1)


class Speed(Enum):
    NORMAL = 1
    EXPRESS = 2


@frozen
class Placed:
    order: str
    amount: Decimal
    quantity: int
    speed: Speed


@frozen
class Paid:
    order: str
    amount: Decimal


@dataclass(frozen=True)
class Packed:
    order: str
    at: datetime


@dataclass(frozen=True)
class Cancelled:
    reason: str
    order: str


@frozen
class Approved:
    order: str
    by: str
    level: int


@define
class Listed:
    order: str
    items: list[str]


@frozen
class Charge:
    amount: Decimal


@frozen
class Ship:
    note: str = ""


@frozen
class Refund:
    pass


@frozen
class Order:
    cancelled: bool = False
    paid: bool = False
    stage: int = 0


@define
class Basket:
    items: list[str] = field(factory=list)


def core(state=Order):
    begun = saga("order", state=state | None).correlate_all(lambda e: e.order).starts_on(Placed)
    return begun.evolve(Placed, lambda old, _: old or state())


def steps():
    return flow("order").correlate_all(lambda e: e.order).starts_on(Placed)


def packing(reaction):
    return steps().step("packing", on(Packed, reaction, then=END))


def never_ships_after_cancel(trace):
    kinds = [type(each) for each in trace.inputs]
    later = trace.transitions[kinds.index(Cancelled) :] if Cancelled in kinds else ()
    return not any(Ship() in each.commands for each in later)


def charges_once(trace):
    assert sum(isinstance(each, Charge) for each in trace.commands) <= 1


def never_refunds(trace):
    return Refund() not in trace.commands


def never_ships_and_refunds(trace):
    return not {Ship(), Refund()} <= set(trace.commands)


def undoes_the_charge(trace):
    kept = trace.state.phase is Phase.UNKNOWN and "no undo" in trace.state.doubt
    return not kept or any(isinstance(each, UndoStep) for each in trace.commands[3:])


def add_in_place(basket, e):
    basket.items.append(e.reason)
    return basket


def clear_in_place(basket, _):
    basket.items.clear()
    return []


def sort_in_place(e, _):
    e.items.sort()
    return []


def never_called(*_):
    raise SystemExit("A real step was called.")


def six_steps():
    builder = steps().anytime(on(Cancelled, then=END))
    for number, branch in enumerate(
        [
            on(Paid, then=NEXT, only_if=lambda e, r: e.amount == r.initiating(Placed).amount),
            on(Approved, then=NEXT, only_if=lambda e, _: e.by == "supervisor"),
            on(Packed, then=NEXT),
            on(Approved, then=NEXT, only_if=lambda e, _: e.level > 7_500_000),
            on(Listed, then=NEXT, only_if=lambda e, _: len(e.items) > 1),
            on(Paid, lambda *_: [Refund()], then=END),
        ]
    ):
        builder = builder.step(f"step-{number}", branch, timeout(after=HOUR, then=END))
    return builder


def eight_stages():
    """A combination lock: any wrong event ends it."""
    code = [Paid, Packed, Packed, Approved, Paid, Listed, Cancelled, Packed]

    def turn(state, e):
        return Order(stage=state.stage + 1 if type(e) is code[state.stage] else -1)

    events = Paid | Packed | Approved | Listed | Cancelled
    return (
        core()
        .evolve(events, turn)
        .react(events, lambda state, _: [Issue(Refund())] * (state.stage == 8))
        .is_terminal(lambda state: state.stage in (-1, 8))
    )


def passwords():
    words = ["gold", "silver", "bronze", "iron", "tin", "lead"]

    def approve(state, e):
        return Order(stage=state.stage + (e.by == words[state.stage]))

    return (
        core()
        .evolve(Approved, approve)
        .evolve(Paid | Packed | Cancelled, lambda *_: Order(stage=-1))
        .react(Approved, lambda state, _: [Issue(Refund())] * (state.stage == 6))
        .is_terminal(lambda state: state.stage in (-1, 6))
    )


serial = count()

# name: (builder, invariant, what the message says, the fewest moves that show it)
BUGS = {
    "ship after cancel": (
        core()
        .evolve(Cancelled, lambda state, _: evolve(state, cancelled=True))
        .evolve(Paid, lambda state, _: evolve(state, paid=True))
        .react(Packed, lambda state, _: [Issue(Ship())] * state.paid),
        never_ships_after_cancel,
        "never_ships_after_cancel does not hold",
        4,
    ),
    "double charge": (
        steps().step("paying", on(Paid, lambda e, _: [Charge(e.amount)], then=STAY)),
        charges_once,
        "charges_once does not hold",
        3,
    ),
    "repeated start": (
        core().react(Placed, lambda _, e: [Issue(Charge(e.amount))]),
        charges_once,
        "charges_once does not hold",
        2,
    ),
    "misspelt timer": (
        core()
        .on_start(lambda *_: [StartTimeout("paymnet", HOUR)])
        .react_on_timeout("payment", lambda *_: []),
        None,
        "Timer 'paymnet' has no handler",
        2,
    ),
    "misspelt cancel": (
        core().react(Paid, lambda *_: [CancelTimeout("paymnet")]),
        None,
        "It cancels 'paymnet'",
        2,
    ),
    "timer left armed": (
        core()
        .on_start(lambda *_: [StartTimeout("payment", HOUR)])
        .react(Paid, lambda *_: [Issue(Ship())])
        .react_on_timeout("payment", lambda *_: [Issue(Refund())]),
        never_ships_and_refunds,
        "never_ships_and_refunds does not hold",
        3,
    ),
    "clock read": (
        packing(lambda e, _: [Ship()] if e.at < datetime.now(UTC) else []),
        None,
        "called datetime.now()",
        2,
    ),
    "date read": (
        packing(lambda *_: [Ship(str(date.today()))]),  # noqa: DTZ011
        None,
        "called date.today()",
        2,
    ),
    "random id": (packing(lambda *_: [Ship(str(uuid4()))]), None, "called urandom()", 2),
    "rare randomness": (
        packing(lambda *_: [Ship()] * (random.random() < 1e-9)),
        None,
        "called Random.random()",
        2,
    ),
    "global counter": (
        packing(lambda *_: [Ship(str(next(serial)))]),
        None,
        "gave a different result",
        2,
    ),
    "mutated state": (core(Basket).evolve(Cancelled, add_in_place), None, "its state in place", 2),
    "mutated event": (
        steps().step("listing", on(Listed, sort_in_place, then=END)),
        None,
        "its input in place",
        2,
    ),
    "state made by a reaction": (
        core(Basket)
        .evolve(Cancelled, lambda _, e: Basket([e.reason]))
        .react(Cancelled, clear_in_place),
        None,
        "replay does not give the live state",
        2,
    ),
    "unstorable state": (
        core().evolve(Paid, lambda state, e: Order(stage=e.amount)),
        None,
        "Order.stage cannot be stored",
        2,
    ),
    "unstorable command": (
        packing(lambda e, _: [Ship(UUID(int=0))]),
        None,
        "Ship.note cannot be stored",
        2,
    ),
    "division by zero": (
        stateless("unit").on(Placed, lambda e: Charge(e.amount / e.quantity)),
        None,
        "quantity=0",
        1,
    ),
    "forgotten return": (
        packing(lambda e, r: [Ship()] if r.initiating(Placed).speed is Speed.NORMAL else None),
        None,
        "gave None",
        2,
    ),
    "event taken for granted": (
        steps().step(
            "paying",
            on(Paid, then=STAY),
            timeout(lambda r: [Charge(r.last(Paid).amount)], after=HOUR, then=END),
        ),
        None,
        "AttributeError",
        2,
    ),
    "deadline with no zone": (
        steps()
        .step("packing", on(Packed, then=NEXT))
        .step("sent", timeout(at=lambda r: r.last(Packed).at.replace(tzinfo=None), then=END)),
        None,
        "no time zone",
        2,
    ),
    "correlation by a missing field": (
        steps().correlate(Paid, lambda e: e.order_id).step("paying", on(Paid, then=END)),
        None,
        "order_id",
        1,
    ),
    "one boundary value": (
        packing(lambda _, r: [Refund()] * (r.initiating(Placed).amount == Decimal("999.95"))),
        never_refunds,
        "Decimal('999.95')",
        2,
    ),
    "third retry": (
        steps().step(
            "paying",
            on(Cancelled, lambda _, r: [Refund()] * (r.count(Cancelled) > 2), then=goto("paying")),
            on(Paid, then=END),
        ),
        never_refunds,
        "never_refunds does not hold",
        4,
    ),
    "tenth approval": (
        steps().step(
            "approving",
            when(event(Approved, 10), lambda _: [Refund()], then=END),
            on(Cancelled, then=END),
        ),
        never_refunds,
        "never_refunds does not hold",
        11,
    ),
    "failed command": (
        steps()
        .step("paying", on(Paid, lambda e, _: [Ship()], then=NEXT))
        .step("sent", on(CommandFailed, lambda e, _: [Charge(e.command.amount)], then=END)),
        None,
        "CommandFailed(command=Ship(note='')",
        3,
    ),
    "missing undo": (
        transaction("pay", entity=Order)
        .step("reserve", never_called, undo=never_called)
        .step("charge", never_called)
        .step("ship", never_called),
        undoes_the_charge,
        "undoes_the_charge does not hold",
        4,
    ),
    "six steps deep": (six_steps(), never_refunds, "never_refunds does not hold", 7),
    "six guarded stages": (passwords(), never_refunds, "never_refunds does not hold", 7),
    "eight stages deep": (eight_stages(), never_refunds, "never_refunds does not hold", 9),
}
