"""The order workload on `eventsourcing`, in its fastest form: cached, with no outbox or timer."""

from collections import Counter
from datetime import datetime, timedelta
from time import perf_counter
from typing import Any
from uuid import UUID, uuid5

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event
from eventsourcing.system import ProcessApplication, SingleThreadedRunner, System
from psycopg.conninfo import conninfo_to_dict

from .places import place

calls = Counter[str]()


class Order(Aggregate):
    @event("Placed")
    def __init__(self, amount: int) -> None:
        self.amount = amount

    @event("Paid")
    def pay(self) -> None:
        pass


class Fulfillment(Aggregate):
    @event("Reserved")
    def __init__(self, order_id: UUID, amount: int, deadline: datetime) -> None:
        self.order_id, self.deadline = order_id, deadline

    @staticmethod
    def create_id(order_id: UUID) -> UUID:
        return uuid5(order_id, "fulfillment")

    @event("Shipped")
    def ship(self, order_id: UUID) -> None:
        self.deadline = None


class Orders(Application[UUID]):
    log_section_size = 500


class Fulfillments(ProcessApplication[UUID]):
    pull_section_size = log_section_size = 500

    def policy(self, event: Any, processing: Any) -> None:
        if isinstance(event, Order.Placed):
            deadline = event.timestamp + timedelta(minutes=30)
            processing.collect_events(Fulfillment(event.originator_id, event.amount, deadline))
            calls["reserve"] += 1
        else:
            fulfillment = self.repository.get(Fulfillment.create_id(event.originator_id))
            fulfillment.ship(event.originator_id)
            processing.collect_events(fulfillment)
            calls["ship"] += 1


def _settings(kind: str, where: str) -> dict[str, str]:
    settings = {
        "AGGREGATE_CACHE_MAXSIZE": "10000",
        "AGGREGATE_CACHE_FASTFORWARD": "n",
        "DEEPCOPY_FROM_AGGREGATE_CACHE": "n",
    }
    if kind != "memory":
        settings["PERSISTENCE_MODULE"] = f"eventsourcing.{kind}"
    if kind == "sqlite":
        settings |= {f"{app}_SQLITE_DBNAME": where + app for app in ("ORDERS", "FULFILLMENTS")}
    if kind == "postgres":
        given = {"password": "", **conninfo_to_dict(where)}
        settings |= {f"POSTGRES_{name.upper()}": str(value) for name, value in given.items()}
    return settings


def order(kind: str, n: int, window: int) -> float:
    system = System(pipes=[[Orders, Fulfillments]])
    with place(kind) as where, SingleThreadedRunner(system, env=_settings(kind, where)) as runner:
        orders = runner.get(Orders)
        began = perf_counter()
        for _ in range(n // window):
            orders.save(*(batch := [Order(100) for _ in range(window)]))
            for each in batch:
                each.pay()
            orders.save(*batch)
        seconds = perf_counter() - began
        assert runner.get(Fulfillments).recorder.max_notification_id() == 2 * n
    assert calls == {"reserve": n, "ship": n}
    return n / seconds
