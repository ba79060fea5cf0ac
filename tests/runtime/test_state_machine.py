"""The runner against a plain model, with crashes before and after any call to its store."""

from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby

from attrs import define, field
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from occurrent_saga import Admin, ManualClock, Retry, Runner, Status, StoreError
from tests.runtime.support import MINUTE, Count, Do, Opened, Told, puppet

RETRY = Retry(attempts=10**6, first=0 * MINUTE)


class Crash(BaseException):
    pass


class Faulty:
    """A store that fails at its `fuse`th edge of a call. After a crash, it stays down."""

    def __init__(self, store):
        self.store, self.fuse, self.error, self.workers = store, -1, Crash, []

    def edge(self):
        if self.fuse == 0:
            self.fuse = 0 if self.error is Crash else -1
            raise self.error()
        self.fuse -= 1

    def __getattr__(self, name):
        def call(*args):
            if name == "holds":
                return self.store.holds(*args)
            self.edge()
            result = getattr(self.store, name)(*args)
            self.workers += [result] if name == "join" else []
            self.edge()
            return result

        return call

    def die(self):
        for worker in self.workers:
            self.store.leave(worker)
        self.store.close()


@define
class Model:
    """One instance, as the rules describe it."""

    inputs: int = 0
    ended: bool = False
    timers: dict = field(factory=dict)
    early: list = field(factory=list)
    waiting: list = field(factory=list)
    commands: list = field(factory=list)

    def receive(self, event, time, arrived, now):
        if self.waiting:
            return self.waiting.append((event, time, arrived))
        self.fire(min(time or arrived, arrived))
        if self.ended:
            return
        if not self.inputs and not isinstance(event, Opened):
            return self.early.append((event, time, arrived))
        if "poison" in event.send:
            return self.waiting.append((event, time, arrived))
        self.inputs, self.ended = self.inputs + 1, event.end
        self.commands += event.send
        self.timers = {name: due for name, due in self.timers.items() if name not in event.cancel}
        self.timers |= {name: now + after for name, after in event.arm}
        self.timers = {} if self.ended else self.timers
        early, self.early = self.early, []
        overtaken = (it for it in early if it[1] and it[1] > (time or arrived))
        for each in sorted(overtaken, key=lambda it: it[1]):
            self.receive(*each, now)

    def fire(self, until):
        for name, due in sorted(self.timers.items(), key=lambda it: it[1]):
            if due <= until and not self.waiting:
                self.commands.append(name)
                del self.timers[name]

    def skip(self, now):
        waiting, self.waiting = self.waiting[1:], []
        for each in waiting:
            self.receive(*each, now)


keys, timers = st.sampled_from("ab"), st.sampled_from("AB")
minutes = st.integers(0, 3).map(MINUTE.__mul__)
faults = st.none() | st.tuples(st.integers(0, 14), st.sampled_from([Crash, StoreError]))
events = st.builds(
    lambda cls, *fields: cls(*fields),
    st.sampled_from([Opened, Told, Told]),
    keys,
    st.lists(st.sampled_from([*"xyzxyzxyz", "poison"]), max_size=2).map(tuple),
    st.lists(st.tuples(timers, minutes), max_size=2).map(tuple),
    st.lists(timers, max_size=1).map(tuple),
    st.sampled_from([False] * 9 + [True]),
)


class RunnerAndModel(RuleBasedStateMachine):
    def __init__(self, open_store):
        super().__init__()
        self.open_store, self.clock = open_store, ManualClock(datetime(2030, 1, 1, tzinfo=UTC))
        self.models, self.calls = defaultdict(Model), defaultdict(list)
        self.ids, self.failures, self.succeeded = set(), [], set()
        self.start()

    def start(self):
        self.store = Faulty(self.open_store())
        sagas, handlers = (
            [puppet(poison={"poison"}).hold_early(0 * MINUTE).build()],
            {Do: self.handle},
        )
        self.runner = Runner(
            sagas, handlers=handlers, store=self.store, clock=self.clock, retry=RETRY
        )

    def handle(self, command, context):
        self.calls[command.key].append((command.what, context.idempotency_key))
        if self.failures and self.failures.pop():
            raise ConnectionError
        self.succeeded.add(context.idempotency_key)

    def attempt(self, action, fault):
        """Do it with the fault, if any. False if that cut it short."""
        self.store.fuse, self.store.error = fault or (-1, Crash)
        with suppress(Crash, StoreError):
            action()
            self.store.fuse = -1
            return True
        if self.store.error is Crash:
            self.restart()
        return False

    @rule()
    def restart(self):
        self.store.die()
        self.start()

    @rule(event=events, id=st.integers(0, 40), age=st.none() | st.integers(-1, 4), fault=faults)
    def publish(self, event, id, age, fault):
        now = self.clock.now()
        time = None if age is None else now - age * MINUTE
        if not self.attempt(lambda: self.runner.publish(event, id=id, time=time), fault):
            self.runner.publish(event, id=id, time=time)
        if id not in self.ids:
            self.ids.add(id)
            self.models[event.key].receive(event, time, now, now)

    @rule(by=st.integers(-1, 5))
    def jump(self, by):
        self.clock.advance(by * MINUTE)

    @rule(failures=st.lists(st.booleans(), max_size=3), fault=faults)
    def run(self, failures, fault):
        self.failures = failures
        if not self.attempt(self.runner.run_pending, fault):
            self.runner.run_pending()
        for key, model in self.models.items():
            model.fire(self.clock.now())
            calls = [call for call, _ in groupby(self.calls[key])]
            assert [what for what, _ in calls] == model.commands
            assert len({key for _, key in calls} & self.succeeded) == len(calls)

    @precondition(lambda self: any(model.waiting for model in self.models.values()))
    @rule(fault=faults)
    def skip(self, fault):
        key = next(key for key, model in self.models.items() if model.waiting)
        version = self.runner.instance("puppet", key).version

        def skip():
            return Admin(self.runner, actor="ops").skip("puppet", key, at_version=version)

        if not self.attempt(skip, fault):
            skip()
        self.models[key].skip(self.clock.now())

    @invariant()
    def agree(self):
        for key, model in self.models.items():
            found = self.runner.instance("puppet", key)
            if not model.inputs:
                assert (found.waiting if found else 0) == len(model.waiting)
                continue
            status = Status.COMPLETED if model.ended else Status.ACTIVE
            assert found.status is (Status.PARKED if model.waiting else status)
            assert found.state == Count(model.inputs, model.ended)
            assert (found.timers, found.waiting) == (model.timers, len(model.waiting))

    def teardown(self):
        self.store.die()


def test_the_runner_agrees_with_the_model(new_store):
    quick = settings(max_examples=40, stateful_step_count=40)
    run_state_machine_as_test(lambda: RunnerAndModel(new_store()), settings=quick)
