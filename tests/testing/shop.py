"""Sagas that withdraw, publish, use lanes and answer late inputs."""

from datetime import timedelta

from attrs import field, frozen

from occurrent_saga import (
    END,
    STAY,
    CommandFailed,
    Issue,
    Publish,
    Withdraw,
    flow,
    on,
    saga,
    timeout,
)

HOUR = timedelta(hours=1)


@frozen
class Placed:
    id: str


@frozen
class Paid:
    id: str


@frozen
class Expired:
    id: str
    token: str = field(default="hunter2", repr=False)


@frozen
class Ticked:
    id: str


@frozen
class Charge:
    id: str


@frozen
class Refund:
    id: str


@frozen
class Notify:
    id: str


def unpaid(name="order"):
    return (
        flow(name, commands=Charge | Refund | Notify)
        .correlate_all(lambda e: e.id)
        .starts_on(Placed, lambda e: [Issue(Charge(e.id), lane="money")])
        .step(
            "paying",
            on(Paid, then=END),
            timeout(
                lambda r: [Withdraw(Charge), Publish(Expired(r.initiating(Placed).id))],
                after=HOUR,
                then=END,
            ),
        )
    )


def refund(event, received):
    return [Refund(received.initiating(Placed).id)] if received.count(Paid) == 1 else []


order = (
    unpaid()
    .on_late(Paid, refund)
    .on_late(CommandFailed, lambda failure, _: [Notify(failure.command.id)])
    .build()
)

by_core = (
    saga("core", state=int, initial=0)
    .correlate_all(lambda e: e.id)
    .starts_on(Placed)
    .evolve(Placed, lambda state, e: 7)
    .is_terminal(lambda state: state == 7)
    .on_late(Paid, lambda state, e: [Refund(f"{e.id} {state}")])
    .build()
)


def ticking(reaction=lambda e, _: [Notify(e.id)], name="ticking"):
    return (
        flow(name)
        .correlate_all(lambda e: e.id)
        .starts_on(Placed, lambda e: [Charge(e.id), Publish(Ticked(e.id))])
        .step(
            "open",
            on(Ticked, reaction, then=STAY),
            timeout(lambda r: [Publish(Ticked(r.initiating(Placed).id))], after=HOUR, then=END),
        )
        .on_late(Ticked, lambda e, _: [Refund(e.id)])
        .build()
    )
