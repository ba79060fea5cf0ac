"""The runner against a plain model.

Its faults are crashes and errors before and after any call to its store, interrupts, events from a
publisher without definitions, and instances that take new events during each of their calls.
A second model has lanes, `Withdraw`, `Publish`, `RetryAfter` and late inputs.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count, groupby

import pytest
from attrs import define, evolve, field, frozen
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from occurrent_saga import (
    Admin,
    Disposition,
    Issue,
    ManualClock,
    Publish,
    Retry,
    RetryAfter,
    Runner,
    Status,
    StoreError,
    Withdraw,
    stateless,
)
from occurrent_saga.stores import Query
from tests.runtime.alarm import INTERRUPTS, Alarm
from tests.runtime.faulty import Crash, Faulty
from tests.runtime.scripted import Command, Cue, Script, withdrawn
from tests.runtime.support import MINUTE, SECOND, Count, Do, Opened, Told, puppet

RETRY = Retry(attempts=10**6, first=0 * MINUTE)


@frozen
class Arrival:
    event: Told
    time: datetime | None
    arrived: datetime
    in_doubt: bool = False

    @property
    def happened(self):
        return self.time or self.arrived


@define
class Model:
    """One instance, as the rules describe it."""

    doubts: bool
    """Whether the saga has no `hold_early`. Otherwise that is zero."""
    inputs: int = 0
    ended: bool = False
    unapplied: int = 0
    timers: dict = field(factory=dict)
    early: list = field(factory=list)
    waiting: list = field(factory=list)
    commands: list = field(factory=list)

    def receive(self, arrival, now):
        event = arrival.event
        if self.ended:
            self.unapplied += 1
            return
        if self.waiting or arrival.in_doubt:
            return self.waiting.append(arrival)
        self.fire(min(arrival.happened, arrival.arrived))
        if not self.inputs and not isinstance(event, Opened):
            return self.early.append(arrival)
        if "poison" in event.send:
            return self.waiting.append(arrival)
        self.inputs, self.ended = self.inputs + 1, event.end
        self.commands += event.send
        self.timers = {name: due for name, due in self.timers.items() if name not in event.cancel}
        self.timers |= {name: now + after for name, after in event.arm}
        self.timers = {} if self.ended else self.timers
        early, self.early = self.early, []
        for each in sorted(early, key=lambda it: it.happened):
            if not event.end and each.time and each.time > arrival.happened:
                self.receive(each, now)
            elif not event.end and self.is_in_doubt(each, arrival):
                self.receive(evolve(each, in_doubt=True), now)
            else:
                self.unapplied += 1

    def is_in_doubt(self, early, start):
        is_earlier = early.time and start.time and start.time - early.time >= 2 * SECOND
        return self.doubts and not is_earlier and start.arrived - early.arrived <= 5 * MINUTE

    def fire(self, until):
        for name, due in sorted(self.timers.items(), key=lambda it: it[1]):
            if due <= until and not self.waiting:
                self.commands.append(name)
                del self.timers[name]

    def skip(self, now):
        (first, *rest), self.waiting = self.waiting, []
        self.unapplied += first.in_doubt
        for each in rest:
            self.receive(each, now)

    def retry(self, now):
        (first, *rest), self.waiting = self.waiting, []
        self.receive(evolve(first, in_doubt=False), now)
        if self.waiting:
            self.waiting = [first, *rest]
            return
        for each in rest:
            self.receive(each, now)


keys, timers = st.sampled_from("ab"), st.sampled_from("AB")
minutes = st.integers(0, 3).map(MINUTE.__mul__)
ages = st.none() | st.integers(-1, 4)
faults = st.one_of(
    st.none(),
    st.tuples(st.integers(0, 14), st.sampled_from([Crash, StoreError])),
    st.tuples(st.sampled_from(range(1, 20)).map(lambda n: n / 20), st.sampled_from(INTERRUPTS)),
)
events = st.builds(
    lambda cls, *fields: cls(*fields),
    st.sampled_from([Opened, Told, Told]),
    keys,
    st.lists(st.sampled_from([*"xyzxyzxyz", "poison"]), max_size=2).map(tuple),
    st.lists(st.tuples(timers, minutes), max_size=2).map(tuple),
    st.lists(timers, max_size=1).map(tuple),
    st.sampled_from([False] * 9 + [True]),
)


class Processes(RuleBasedStateMachine):
    """`rival` and `stranger` stand for other processes. The second has no definitions."""

    retry = RETRY

    def __init__(self, open_store, alarm, seen):
        super().__init__()
        self.open_store, self.clock = open_store, ManualClock(datetime(2030, 1, 1, tzinfo=UTC))
        self.alarm, self.seen = alarm, seen
        self.stores = []

    def start(self):
        self.stores = [Faulty(self.open_store()) for _ in range(2)]
        own, other = self.stores
        self.runner = Runner(
            self.sagas,
            handlers={Command: self.handle},
            store=own,
            clock=self.clock,
            retry=self.retry,
        )
        self.rival = Runner(self.sagas, store=other, clock=self.clock, dispatch=False)
        self.stranger = Runner([], store=other, clock=self.clock, dispatch=False)

    def attempt(self, name, action, fault):
        """Do it with the fault, if any. False if that cut it short."""
        if fault and fault[1] in INTERRUPTS:
            is_whole = self.alarm.call(name, action, *fault)
            self.seen["interrupted"] += not is_whole
            return is_whole
        store = self.stores[name == "stranger"]
        store.fuse, store.error = fault or (-1, Crash)
        with suppress(Crash, StoreError):
            action()
            store.fuse = -1
            return True
        if store.error is Crash:
            self.restart()
        return False

    @rule()
    def restart(self):
        self.teardown()
        self.start()

    def teardown(self):
        for store in self.stores:
            store.die()


class RunnerAndModel(Processes):
    def __init__(self, *args):
        super().__init__(*args)
        self.models, self.calls = {}, defaultdict(list)
        self.ids, self.failures, self.succeeded = set(), [], set()
        self.kept, self.heat, self.new_ids = [], [], count(100)

    @initialize(doubts=st.booleans())
    def define(self, doubts):
        builder = puppet(poison={"poison"})
        self.sagas = [(builder if doubts else builder.hold_early(0 * MINUTE)).build()]
        self.models = defaultdict(lambda: Model(doubts))
        self.start()

    def handle(self, command, context):
        self.calls[command.key].append((command.what, context.idempotency_key))
        with self.alarm.elsewhere():
            if self.heat:
                event, now = Told(command.key, send=("hot",)), self.clock.now()
                getattr(self, self.heat.pop()).publish(event, id=next(self.new_ids))
                self.kept.append(Arrival(event, None, now))
                self.seen["hot"] += 1
        if self.failures and self.failures.pop():
            raise ConnectionError
        self.succeeded.add(context.idempotency_key)

    @rule(
        event=events,
        id=st.integers(0, 40),
        age=ages,
        publisher=st.sampled_from(["runner", "runner", "runner", "stranger"]),
        fault=faults,
    )
    def publish(self, event, id, age, publisher, fault):
        now = self.clock.now()
        time = None if age is None else now - age * MINUTE
        receipts = []

        def publish():
            receipts.append(getattr(self, publisher).publish(event, id=id, time=time))

        if not self.attempt(publisher, publish, fault):
            publish()
        elif id not in self.ids:
            assert not receipts[-1].duplicate
        if id in self.ids:
            assert receipts[-1].duplicate
            return
        self.ids.add(id)
        if publisher == "stranger" or self.kept:
            assert receipts[-1]["puppet"] in (Disposition.WAITING, Disposition.DUPLICATE)
            self.kept.append(Arrival(event, time, now))
            assert self.runner.stats().waiting == {"puppet": len(self.kept)}
            self.seen["kept"] += 1
        else:
            self.models[event.key].receive(Arrival(event, time, now), now)

    @precondition(lambda self: len(self.models) < 4)
    @rule(arrivals=st.lists(st.tuples(events, ages), min_size=2, max_size=3), fault=faults)
    def overtake(self, arrivals, fault):
        """A new instance's start comes after others of its events."""
        self.run([], [], None)
        key = f"late-{len(self.models)}"
        classes = [*[Told] * (len(arrivals) - 1), Opened]
        for cls, (event, age) in zip(classes, arrivals, strict=True):
            event = cls(key, event.send, event.arm, event.cancel, event.end)
            self.publish(event, next(self.new_ids), age, "runner", fault)

    @rule(by=st.integers(-1, 5))
    def jump(self, by):
        self.clock.advance(by * MINUTE)

    @rule(
        failures=st.lists(st.booleans(), max_size=3),
        heat=st.lists(st.sampled_from(["rival", "rival", "stranger"]), max_size=12),
        fault=faults,
    )
    def run(self, failures, heat, fault):
        self.failures, self.heat = failures, [*heat]
        left = len(heat)
        if not self.attempt("run", self.runner.run_pending, fault):
            self.runner.run_pending()
        while left != (left := len(self.heat)):  # A run may end as another process commits.
            self.runner.run_pending()
        kept, self.kept = self.kept, []
        for each in kept:
            self.models[each.event.key].receive(each, each.arrived)
        for key, model in self.models.items():
            model.fire(self.clock.now())
            calls = [call for call, _ in groupby(self.calls[key])]
            assert [what for what, _ in calls] == model.commands
            assert len({key for _, key in calls} & self.succeeded) == len(calls)
        stats = self.runner.stats()
        assert stats.waiting == {}
        assert stats.held.get("puppet", 0) == sum(len(it.early) for it in self.models.values())
        assert stats.unapplied.get("puppet", 0) == sum(it.unapplied for it in self.models.values())

    @precondition(lambda self: any(model.waiting for model in self.models.values()))
    @rule(action=st.sampled_from(["skip", "retry"]), fault=faults)
    def unpark(self, action, fault):
        key, model = next((key, model) for key, model in self.models.items() if model.waiting)
        version = self.runner.instance("puppet", key).version

        def ask():
            request = getattr(Admin(self.runner, actor="ops"), action)
            return request("puppet", key, at_version=version)

        if not self.attempt("admin", ask, fault):
            ask()
        self.seen[f"{action} in doubt"] += model.waiting[0].in_doubt
        getattr(model, action)(self.clock.now())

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


@pytest.mark.timeout(300, method="thread")
def test_the_runner_agrees_with_the_model(new_store):
    # An interrupt never falls twice in the same place, so a failure cannot be shrunk.
    quick = settings(max_examples=30, stateful_step_count=40, phases=[Phase.generate])
    seen = Counter()
    with Alarm() as alarm:
        run_state_machine_as_test(lambda: RunnerAndModel(new_store(), alarm, seen), settings=quick)
    assert set(+seen) == {"hot", "kept", "interrupted", "skip in doubt", "retry in doubt"}


@frozen
class Relayed:
    what: str


RELAY = stateless("relay").on(Relayed, lambda event: Do("relay", event.what)).build()
LANES = [None, "a", "b"]
lanes = st.sampled_from(LANES)
steps = st.one_of(
    st.tuples(st.just("issue"), lanes),
    st.tuples(st.just("issue"), lanes),
    st.tuples(st.just("withdraw"), st.none() | st.integers(0, 5)),
    st.tuples(st.just("publish"), st.none()),
)


class CommandsAndModel(Processes):
    """One instance, whose model is the commands that each lane has yet to send."""

    retry = Retry(attempts=10**6, first=SECOND)

    @initialize(answers_late=st.booleans())
    def define(self, answers_late):
        self.script, self.answers_late = Script(), answers_late
        builder = self.script.builder()
        builder = builder.on_late(Cue, self.script.answer) if answers_late else builder
        self.sagas = [builder.build(), RELAY]
        self.unsent = {lane: [] for lane in LANES}
        self.lane_of, self.outages, self.keys = {}, {}, {}
        self.sent, self.expected = defaultdict(list), defaultdict(list)
        self.withdrawn, self.raised, self.published = [], set(), []
        self.ended = self.had_fault = False
        self.unanswered = 0
        self.start()

    def handle(self, command, context):
        what = command.what
        with self.alarm.elsewhere():
            self.keys.setdefault(what, set()).add(context.idempotency_key)
            lane = self.lane_of.get(what, what)
            outage = self.outages.get(lane)
            if outage is None:
                self.sent[lane].append(what)
            elif outage == "raises":
                self.raised.add(what)
            self.seen[outage or "sent"] += 1
        if outage == "raises":
            raise ConnectionError
        return RetryAfter(MINUTE) if outage else None

    def effect(self, kind, argument, name):
        """Apply one effect to the model, and give it."""
        if kind == "issue":
            self.lane_of[name] = argument
            self.unsent[argument].append(name)
            return Issue(Do("k", name), lane=argument)
        if kind == "publish":
            self.published.append(name)
            self.expected[name].append(name)
            return Publish(Relayed(name))
        named = [what for queue in self.unsent.values() for what in queue]
        if argument is not None:
            named = named[argument : argument + 1]
        self.withdrawn += named
        for what in named:
            self.unsent[self.lane_of[what]].remove(what)
        return Withdraw(Do if argument is None else Do("k", named[0] if named else "none"))

    @rule(
        steps=st.lists(steps, min_size=1, max_size=5),
        end=st.sampled_from([False] * 5 + [True]),
        publisher=st.sampled_from(["runner", "rival"]),
        fault=faults,
    )
    def publish(self, steps, end, publisher, fault):
        id = len(self.script.effects)
        if self.ended:
            self.seen["late" if self.answers_late else "unanswered"] += 1
        if self.ended and not self.answers_late:
            self.unanswered += 1
            effects = [Issue(Do("k", "never"))]
        else:
            effects = [self.effect(*step, f"{id}.{n}") for n, step in enumerate(steps)]
        self.ended |= end
        cue = self.script.cue(*effects, end=end)

        def publish():
            getattr(self, publisher).publish(cue, id=id)

        if not self.attempt(publisher, publish, fault):
            publish()

    @precondition(lambda self: self.script.effects)
    @rule(outages=st.dictionaries(lanes, st.sampled_from(["raises", "busy"])), fault=faults)
    def run(self, outages, fault):
        self.outages = outages
        self.had_fault |= fault is not None
        self.clock.advance(10**4 * MINUTE)
        if not self.attempt("run", self.runner.run_pending, fault):
            self.runner.run_pending()
        for lane, queue in self.unsent.items():
            if queue and lane not in outages:
                self.expected[lane] += queue
                queue.clear()
        sent = {lane: [what for what, _ in groupby(calls)] for lane, calls in self.sent.items()}
        assert sent == self.expected
        assert all(len(keys) == 1 for keys in self.keys.values())
        assert [
            it.event.what for it in self.runner.events() if it.source == "saga"
        ] == self.published

        recorded = withdrawn(self.runner)
        assert sorted(what for what, _ in recorded) == sorted(self.withdrawn)
        for what, uncertain in recorded:
            assert uncertain == (what in self.raised) or (uncertain and self.had_fault)
            self.seen["uncertain" if uncertain else "withdrawn"] += 1
        instance = self.runner.instance("s", "k")
        assert instance.status is (Status.COMPLETED if self.ended else Status.ACTIVE)
        assert instance.unsent == sum(map(len, self.unsent.values()))
        assert instance.lanes == {name: len(it) for name, it in self.unsent.items() if name and it}
        assert self.runner.store.count(Query(statuses=("lane",))) == len(instance.lanes)
        assert self.runner.stats().unapplied.get("s", 0) == self.unanswered


@pytest.mark.timeout(300, method="thread")
def test_commands_agree_with_the_model(new_store):
    quick = settings(max_examples=15, stateful_step_count=25, phases=[Phase.generate])
    seen = Counter()
    with Alarm() as alarm:
        run_state_machine_as_test(
            lambda: CommandsAndModel(new_store(), alarm, seen), settings=quick
        )
    assert set(+seen) >= {"sent", "raises", "busy", "withdrawn", "uncertain", "late", "unanswered"}
