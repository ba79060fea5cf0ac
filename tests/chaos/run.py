"""The chaos run. Orders come in rounds, and in the middle of each round one fault strikes.

All the while, one instance is hot, a publisher without definitions places some of the orders, and a
fifth process is interrupted in its calls.
"""

import asyncio
import signal
import sys
from asyncio.subprocess import PIPE
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import cycle
from random import Random
from time import monotonic

import nats
from msgspec import json

from occurrent_saga import Admin, Disposition, Runner, Status, StoreError
from occurrent_saga.stores.postgres import PostgresStore
from tests.servers.brokers import nats_server
from tests.servers.postgres import Postgres

from .audit import checkout_problems, order_problems, tally_problems
from .shop import HOT, LEASE, SUBJECT, Counted, DayOpened, Paid, Placed, World

WORKERS, ROUND = 4, 400
PATIENCE = timedelta(seconds=3)
STALLED = 120
"""Seconds without a call after which the run has failed."""


def run(orders, folder, seed=0, say=lambda _: None):
    """Gives the problems that were found, and counts of what happened."""
    with Postgres() as postgres, nats_server(folder) as nats_url:
        return asyncio.run(Chaos(postgres, nats_url, folder, Random(seed), say).run(orders))


class Chaos:
    def __init__(self, postgres, nats_url, folder, random, say):
        self.postgres, self.nats_url, self.folder = postgres, nats_url, folder
        self.random, self.say = random, say
        self.world, self.workers, self.counts = World(folder / "calls"), [], Counter()
        self.sent = set()
        self.clerk = None

    async def run(self, orders):
        client = await nats.connect(self.nats_url)
        try:
            self.stream = client.jetstream(timeout=STALLED)
            await self.stream.add_stream(name="shop", subjects=[SUBJECT])
            await asyncio.gather(*(self.hire() for _ in range(WORKERS)))
            self.clerk = await self.spawn("clerk", self.world.path, str(self.random.random()))
            assert await self.clerk.stdout.readline() == b"ready\n", self.logs()
            store = PostgresStore(self.postgres.dsn)
            with Runner([], store=store, dispatch=False) as self.stranger:
                await self.publish_as_stranger(DayOpened(orders), "DayOpened")
                await self.trade(orders)
            await self.dismiss_clerk()
            async with self.world.runner(self.postgres.dsn) as runner:
                await self.until(lambda: self.is_quiet(runner))
                # Only now is it certain that no call in doubt is still to come.
                for worker in self.workers:
                    worker.terminate()
                assert [await it.wait() for it in self.workers] == [0] * WORKERS, self.logs()
                doubts = await asyncio.to_thread(self.reconcile, runner.sync)
                return list(self.audit(runner.sync, orders, doubts)), self.counts
        finally:
            for worker in filter(None, [*self.workers, self.clerk]):
                if worker.returncode is None:
                    worker.kill()
                    await worker.wait()
            await client.close()

    async def trade(self, orders):
        faults = [self.kill, self.freeze, self.restart, self.crash]
        size = min(ROUND, -(-orders // len(faults)))
        async with asyncio.TaskGroup() as self.tasks:
            for first, fault in zip(range(0, orders, size), cycle(faults)):
                numbers = range(first, min(first + size, orders))
                self.tasks.create_task(self.place(numbers))
                await self.until(self.has_begun(first + self.random.randrange(len(numbers))))
                await fault()
                self.counts[f"fault: {fault.__name__}"] += 1
                self.say(f"{numbers.stop:,} orders, {fault.__name__}")

    async def place(self, numbers):
        """Of five orders, three are paid at once, one right at its deadline, and one never."""
        for number in numbers:
            deadline = datetime.now(UTC) + PATIENCE
            if number % 20 == 4:
                await self.publish_as_stranger(Placed(number, deadline), f"Placed-{number}")
            else:
                await self.send("Placed", number, deadline=deadline)
            if number % 5 < 3:
                await self.send("Paid", number)
            elif number % 5 == 3:
                race = PATIENCE.total_seconds() + self.random.uniform(-0.2, 0.2)
                self.tasks.create_task(self.send("Paid", number, after=race))
            if number % 3:
                await self.send("Counted", number)
            else:
                self.clerk.stdin.write(f"{number}\n".encode())
                self.sent.add(f"Counted-{number}")

    async def publish_as_stranger(self, event, id):
        while id not in self.sent:
            try:
                receipt = await asyncio.to_thread(self.stranger.publish, event, id=id)
            except StoreError:
                await asyncio.sleep(0.05)
            else:
                dispositions = {it.disposition for it in receipt.deliveries}
                assert dispositions in ({Disposition.WAITING}, {Disposition.DUPLICATE}), receipt
                self.counts["fault: stranger"] += 1
                self.sent.add(id)

    async def send(self, name, number, after=0, **more):
        await asyncio.sleep(after)
        id, body = f"{name}-{number}", json.encode({"number": number, **more})
        await self.stream.publish(SUBJECT, body, headers={"type": name, "Nats-Msg-Id": id})
        self.sent.add(id)

    async def spawn(self, module, *arguments):
        command = sys.executable, "-m", f"tests.chaos.{module}", self.postgres.dsn, *arguments
        with (self.folder / "workers.log").open("ab") as log:
            return await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=log
            )

    async def hire(self):
        worker = await self.spawn("shop", self.nats_url, self.world.path)
        self.workers.append(worker)
        assert await worker.stdout.readline() == b"ready\n", self.logs()

    async def dismiss_clerk(self):
        self.clerk.stdin.close()
        output, _ = await asyncio.wait_for(self.clerk.communicate(), STALLED)
        assert self.clerk.returncode == 0, self.logs()
        self.counts["fault: interrupt"] = int(output.split()[-1])

    async def kill(self):
        worker = self.workers.pop(self.random.randrange(WORKERS))
        worker.kill()
        await worker.wait()
        await self.hire()

    async def freeze(self):
        worker = self.random.choice(self.workers)
        worker.send_signal(signal.SIGSTOP)
        await asyncio.sleep(2 * LEASE.total_seconds())
        worker.send_signal(signal.SIGCONT)

    async def restart(self):
        await asyncio.to_thread(self.postgres.restart, "fast")

    async def crash(self):
        await asyncio.to_thread(self.postgres.restart, "immediate")

    def has_begun(self, number):
        async def check():
            return any(what == "hold" for what, _ in self.world.catch_up().get(number, ()))

        return check

    async def is_quiet(self, runner):
        consumer = await self.stream.consumer_info("shop", "shop")
        if consumer.num_pending or consumer.num_ack_pending:
            return False
        # In the order in which work flows, so that none slips between two looks.
        if (await runner.stats()).waiting:
            return False
        for saga in ("tally", "till", "order", "checkout"):
            for waiting in ({"status": Status.ACTIVE}, {"backlog": True}):
                if await runner.instances(saga, limit=1, **waiting):
                    return False
        return True

    async def until(self, check):
        size, moved = 0, monotonic()
        while not await check():
            if size != (size := self.world.path.stat().st_size):
                moved = monotonic()
            assert monotonic() - moved < STALLED, f"The work has stalled.\n{self.logs()}"
            assert all(it.returncode is None for it in self.workers), self.logs()
            assert not self.clerk.returncode, self.logs()
            await asyncio.sleep(0.02)

    def logs(self):
        return (self.folder / "workers.log").read_text()[-4000:]

    def reconcile(self, runner):
        doubts = {it.id for it in runner.instances("checkout", status=Status.PARKED)}
        for id in doubts:
            Admin(runner, actor="chaos").reconcile("checkout", id).unwrap()
        while runner.run_pending():
            pass
        return doubts

    def audit(self, runner, orders, doubts):
        events, calls = list(runner.events()), self.world.catch_up()
        if sorted(it.id for it in events) != sorted(self.sent):
            yield f"The log has {len(events)} events, and {len(self.sent)} were sent."
        deadlines = {
            it.event.number: it.event.deadline for it in events if type(it.event) is Placed
        }
        paid = {it.event.number: it.time for it in events if type(it.event) is Paid}
        phases = {it.id: it.state.phase for it in runner.instances("checkout")}
        for it in runner.instances():
            if it.status is not Status.COMPLETED or it.unsent:
                yield f"Unfinished: {it}"
        inputs = [it.input for it in runner.history("tally", "day")]
        counted = [it.number for it in inputs if type(it) is Counted]
        yield from tally_problems(calls.get(HOT, []), counted, orders)
        self.counts["fault: hot instance"] = len(counted)
        for number in range(orders):
            made, id = calls.get(number, []), str(number)
            for problem in (
                *order_problems(made, deadlines.get(number), paid.get(number)),
                *checkout_problems(made, number, phases.get(id), id in doubts),
            ):
                yield f"Number {number}: {problem}."
            self.counts.update(f"call: {what}" for what, _ in set(made))
            self.counts["calls repeated under their key"] += len(made) - len(set(made))
        self.counts["checkouts in doubt, then reconciled"] = len(doubts)
