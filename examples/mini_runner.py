"""A runner of your own, on the engine's `step`: durable, on SQLite, in one thread.

It ignores duplicates, fires timers, retries, parks, withdraws, answers late events, and never
repeats a `once` call. It serves all lanes, one call at a time.

It leaves out what needs more than one process or thread: claims, batches, time limits,
`concurrency`, `rate` and the release check. Nor does it cut short an endless chain of `Publish`,
answer a `Spawn` of a saga that it lacks, or follow keys.
"""

import sqlite3
from uuid import uuid4

from msgspec import json

from occurrent_saga import DuplicateRequest, engine


class MiniRunner:
    def __init__(self, path, sagas, handlers, clock, retry=None):
        self.registry = engine.Registry(sagas, handlers, retry=retry)
        self.clock = clock
        self.db = sqlite3.connect(path)
        self.db.executescript("""
            CREATE TABLE IF NOT EXISTS seen (source, id, PRIMARY KEY (source, id));
            CREATE TABLE IF NOT EXISTS instances (
                saga, id, text, due, ready, PRIMARY KEY (saga, id));
            CREATE TABLE IF NOT EXISTS journal (
                saga, id, position, text, event, PRIMARY KEY (saga, id, position));
        """)

    def publish(self, event):
        with self.db:
            self.deliver(engine.encode(self.registry.events, event, uuid4().hex, self.clock.now()))

    def deliver(self, message):
        if self.db.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", message.event.key).rowcount:
            for saga in self.registry.sagas.values():
                for route in engine.route(saga, message):
                    self.apply(route.key, route.input)

    def run_pending(self):
        while True:
            if key := self.earliest("due"):
                self.commit(key, engine.TimerDue(self.now()))
            elif key := self.earliest("ready"):
                if call := self.commit(key, engine.Proceed()).call:
                    self.commit(key, self.make(call))
            else:
                return

    def earliest(self, column):
        sql = f"SELECT saga, id FROM instances WHERE {column} <= ? ORDER BY {column} LIMIT 1"
        return self.db.execute(sql, [self.now()]).fetchone()

    def make(self, call):
        if call.needs_intent:
            self.commit(call.key, engine.CallStarting(call))
        started = self.now()
        try:
            answer = call.handler.fn(call.command, call.context())
        except DuplicateRequest:
            answer = None
        except Exception as error:
            return engine.raised(call, error, started)
        events, takes = self.registry.events, self.registry.takes
        return engine.returned(call, answer, events, takes, started, self.clock.now())

    def commit(self, key, input):
        with self.db:
            return self.apply(key, input)

    def apply(self, key, input):
        saga, instance, history = self.registry[key[0]], self.instance(*key), {}
        change = engine.step(saga, instance, input, self.now())
        while isinstance(change, engine.NeedHistory):
            history |= self.history(key, change.first)
            change = engine.step(saga, instance, input, self.now(), history)
        if isinstance(change, engine.Refusal):
            raise ValueError(change.reason)
        instance = change.instance
        ready = instance.ready_at
        row = *key, engine.dump_instance(instance), instance.due, ready
        self.db.execute("REPLACE INTO instances VALUES (?, ?, ?, ?, ?)", row)
        for entry in change.entries:
            event = json.encode(entry.event if entry.logged else None)
            row = *key, entry.position, entry.text, event
            self.db.execute("INSERT INTO journal VALUES (?, ?, ?, ?, ?)", row)
        for reply in change.replies:
            self.deliver(reply)
        return change

    def instance(self, saga, id):
        sql = "SELECT text FROM instances WHERE saga = ? AND id = ?"
        row = self.db.execute(sql, [saga, id]).fetchone()
        return engine.load_instance(row[0]) if row else engine.InstanceState(id)

    def history(self, key, first):
        sql = "SELECT position, text, event FROM journal WHERE (saga, id) = (?, ?) AND position>=?"
        return {
            at: engine.read_entry(at, text, json.decode(event, type=engine.Event | None))
            for at, text, event in self.db.execute(sql, [*key, first])
        }

    def now(self):
        return engine.to_micros(self.clock.now())
