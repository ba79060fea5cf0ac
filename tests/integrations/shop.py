"""A runner of the orders example, its messages, and a store that can be down."""

from collections import Counter
from datetime import timedelta

from attrs import frozen

from examples.orders import CancelOrder, OrderCommand, ShipOrder, by_flow
from occurrent_saga import AsyncRunner, MemoryStore, StoreError
from tests.integrations.buses import eventually

HOUR = timedelta(hours=1)


@frozen
class Pinged:
    text: str


class FlakyStore(MemoryStore):
    down, refusals, commits = False, 0, 0

    def commit(self, batch):
        if self.down:
            self.refusals += 1
            raise StoreError("The store is down.")
        self.commits += bool(batch.events)
        super().commit(batch)


class Shop(AsyncRunner):
    def __init__(self, sent=None, **options):
        self.sent = [] if sent is None else sent
        handlers = {OrderCommand: lambda command, _: self.sent.append(command)}
        super().__init__([by_flow], handlers=handlers, **options)

    async def logged(self, count):
        async def all_there():
            events = await self.events()
            return events if len(events) >= count else None

        return await eventually(all_there)

    def endings(self):
        return Counter(type(it) for it in self.sent if isinstance(it, ShipOrder | CancelOrder))

    async def ended(self, count):
        await eventually(lambda: self.endings().total() >= count)
        return self.endings()


def placed(id):
    return {"$type": "OrderPlaced", "order_id": str(id), "amount": 1}


def paid(id):
    return {"$type": "PaymentReserved", "order_id": str(id)}


async def put_all(bus, bodies):
    for body in bodies:
        await bus.put(body)
