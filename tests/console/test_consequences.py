"""For any instance and any action that it offers, what is announced is what then happens.

The announcements are read as an operator reads them: from the sentence.
"""

import re
from collections import Counter
from datetime import UTC, datetime
from itertools import count

from attrs import frozen
from hypothesis import example, given, settings
from hypothesis import strategies as st
from returns.result import Failure, Success

from occurrent_saga import (
    Admin,
    CancelRequested,
    Handler,
    Issue,
    ManualClock,
    Outcome,
    Reader,
    Retry,
    RetryAfter,
    Runner,
    StartTimeout,
    Withdraw,
    call,
    saga,
    transaction,
)
from occurrent_saga.console.actions import ActionRequest, offers, perform
from occurrent_saga.console.transactions import calls_to_decide
from occurrent_saga.operations.commands import commands_of
from tests.runtime.support import HOUR, MINUTE

ANSWERS = st.lists(st.sampled_from(["fine"] * 3 + ["refuse", "raise", "later"]), max_size=8)


class World:
    """One instance, whose calls are answered from a script until it is healed."""

    def __init__(self, answers):
        self.answers = list(answers)
        self.is_healed = False
        self.calls = []
        self.clock = ManualClock(datetime(2030, 1, 1, tzinfo=UTC))

    def open(self, definition, handlers=None):
        retry = Retry(attempts=2, first=MINUTE)
        self.runner = Runner([definition], handlers=handlers, clock=self.clock, retry=retry)

    def answer(self, name, value=None):
        self.calls.append(name)
        answer = self.answers.pop(0) if self.answers and not self.is_healed else "fine"
        if answer == "raise":
            raise TimeoutError
        return {"refuse": Failure("no"), "later": RetryAfter(HOUR)}.get(answer, Success(value))

    @property
    def instance(self):
        return Reader(self.runner.store).instance("s", "k")

    def take(self, action, item=None):
        shown = self.instance
        request = ActionRequest(
            action=action,
            saga="s",
            id="k",
            version=shown.version,
            etag=shown.etag,
            item=None if item is None else str(item),
        )
        perform(self.runner, Admin(self.runner, actor="ops", apply_inputs=False), request)

    def heal(self):
        self.is_healed = True
        self.calls.clear()

    def drain(self):
        while wake := self.runner.run_pending(timers=False):
            self.clock.set(wake)
            if not (self.instance and self.instance.retry_at):
                break


def each_offer(build):
    """Each action, in a world of its own that has been healed."""
    first = build()
    with first.runner:
        first.heal()
        offered = offers(first.runner, first.instance)
        without_code = offers(Reader(first.runner.store), first.instance)
    assert [it.action.name for it in offered] == [it.action.name for it in without_code]
    for offer in offered:
        world = build()
        with world.runner:
            assert "saga." not in offer.action.consequence
            world.heal()
            yield world, offer


def names_in(text):
    found = (re.fullmatch(r"(.*?)(?: \((\d+) times\))?", part) for part in text.split("; "))
    return [match[1] for match in found for _ in range(int(match[2] or 1))]


def announced_calls(consequence):
    """None if it makes no promise about them."""
    if "No call follows." in consequence:
        return []
    found = re.search(r"this follows: (.*?)\.( |$)", consequence)
    return found and names_in(found[1])


# Transactions


@frozen
class Confirmed:
    key: str


STEP = st.tuples(
    st.sampled_from(["step", "step", "query", "each", "parallel", "wait"]),
    st.booleans(),  # Whether it has an undo.
    st.booleans(),  # Whether it is idempotent.
)


def run_of(steps, answers, calls, cancelled):
    world = World(answers)

    def does(name):
        return lambda value, _: world.answer(name, value)

    def options(name, has_undo, idempotent):
        undo = does(f"the undo of {name}") if has_undo else None
        return {"undo": undo, "idempotent": idempotent, "undo_idempotent": idempotent}

    builder = transaction("s")
    for number, (kind, has_undo, idempotent) in enumerate(steps):
        name = f"s{number}"
        fn, chosen = does(f"step {name}"), options(f"step {name}", has_undo, idempotent)
        if kind == "step":
            builder = builder.step(name, fn, **chosen)
        elif kind == "query":
            builder = builder.query(name, fn)
        elif kind == "each":
            builder = builder.each(name, fn, items=lambda _: [1, 2, 3], limit=2, **chosen)
        elif kind == "parallel":
            both = {"a": True, "b": has_undo}
            builder = builder.parallel(
                name,
                *(
                    call(it, does(words), **options(words, undoable, idempotent))
                    for it, undoable in both.items()
                    for words in [f"call {it} of {name}"]
                ),
            )
        elif number == len(steps) - 1:
            builder = builder.wait_for(name, Confirmed, by=lambda it: it.key, key=str)
    world.open(builder.step("last", does("step last")).build())
    world.runner.begin("s", 1, id="k")
    if calls:
        world.runner.run_pending(limit=calls)
    if cancelled and "cancel" in [it.name for it in world.runner.actions("s", "k")]:
        world.take("cancel")
        world.runner.run_pending(limit=1)
    return world


def play_out(world):
    """To the end, saying at each stop that the call took effect. Stops count as calls."""
    for _ in range(50):
        world.drain()
        doubts = calls_to_decide(Reader(world.runner.store), world.instance)
        if not doubts:
            return
        doubt = doubts[0]
        is_call = isinstance(doubt.item, str)
        words = f"call {doubt.item} of {doubt.step}" if is_call else f"step {doubt.step}"
        words = f"the undo of {words}" if doubt.undo and not doubt.by_hand else words
        world.calls.append(
            f"a stop for you to reverse {words}, which has no undo"
            if doubt.by_hand
            else f"a stop for you to say whether {words} took effect"
        )
        world.take("succeeded", doubt.item)
    raise AssertionError("It never ends.")


def by_step(calls):
    """The calls of one fan-out go side by side, so only the order of the steps counts."""
    steps = [re.search(r"s\d|last", name)[0] for name in calls]
    return Counter(calls), list(dict.fromkeys(steps))


@settings(max_examples=80)
@example([("step", True, False)] * 2, ["fine", "raise"], 12, False)
@example([("step", True, False)] * 2, ["fine", "raise"], 12, True)
@example([("each", True, False)], ["raise"], 12, False)
@example([("each", True, False)], ["raise"], 12, True)
@example([("each", True, False)], ["raise", "refuse"], 12, False)
@example([("parallel", True, False)], ["raise", "refuse"], 12, False)
@given(st.lists(STEP, min_size=1, max_size=4), ANSWERS, st.integers(0, 12), st.booleans())
def test_a_run_does_what_each_action_announces(steps, answers, calls, cancelled):
    for world, offer in each_offer(lambda: run_of(steps, answers, calls, cancelled)):
        action = offer.action
        before = world.instance
        world.take(action.name, offer.item)
        if action.name == "retry" or "again." in action.consequence:
            world.runner.run_pending(timers=False)
            assert any(before.step in name for name in world.calls)
        play_out(world)
        if (announced := announced_calls(action.consequence)) is not None:
            assert by_step(world.calls) == by_step(announced)
        if action.name == "cancel":
            assert announced is not None and world.instance.outcome is Outcome.CANCELLED
        elif action.name == "call-again":
            assert world.instance.outcome in (Outcome.SUCCEEDED, None)  # It may wait for an event.
            assert not any("undo" in name for name in world.calls)
        elif "as failed" in action.consequence:
            assert announced is not None
            assert world.instance.outcome in (Outcome.FAILED, Outcome.CANCELLED)
        elif "as done, and goes on" in action.consequence:
            assert not any("undo" in name or before.step in name for name in world.calls)
        elif "as reversed" in action.consequence and offer.item is None:
            assert not any(before.step in name for name in world.calls)


# Sagas that take events


@frozen
class Told:
    number: int
    effects: tuple[str, ...]


@frozen
class Opened(Told):
    pass


@frozen
class Pay:
    number: int


@frozen
class Mail:
    number: int


EFFECTS = st.lists(
    st.sampled_from(
        ["pay", "mail", "mail aside", "withdraw", "arm", "arm poison", "poison", "end"]
    ),
    max_size=3,
).map(tuple)
MOVES = st.lists(EFFECTS | st.sampled_from(["work", "work", "wait"]), max_size=6)


def saga_of(start, moves, answers, winds_down, answers_late):
    world = World(answers)
    numbers = count()

    def react(_, told):
        if "poison" in told.effects and not world.is_healed:
            raise ValueError
        effects = {
            "pay": Issue(Pay(told.number)),
            "mail": Issue(Mail(told.number)),
            "mail aside": Issue(Mail(told.number), lane="aside"),
            "withdraw": Withdraw(Mail),
            "arm": StartTimeout("fine", 3 * HOUR),
            "arm poison": StartTimeout("poison", MINUTE),
        }
        return [effects[name] for name in told.effects if name in effects]

    def send(command, _):
        return world.answer(type(command).__name__)

    builder = (
        saga("s", state=bool, initial=False, commands=Pay | Mail)
        .correlate_all(lambda _: "k")
        .starts_on(Opened)
        .evolve(Told, lambda _, told: "end" in told.effects)
        .react(Told, react)
        .react_on_timeout("fine", lambda *_: [])
        .react_on_timeout("poison", lambda *_: [] if world.is_healed else 1 / 0)
        .is_terminal(bool)
    )
    if winds_down:
        builder = builder.evolve(CancelRequested, lambda *_: True)
        builder = builder.react(CancelRequested, lambda *_: [Issue(Mail(-1))])
    if answers_late:
        builder = builder.on_late(Told, lambda _, told: [Issue(Pay(told.number))])
    world.open(builder.build(), {Pay: Handler(send, once=True), Mail: send})
    world.runner.publish(Opened(next(numbers), start))
    for move in moves:
        if move == "wait":
            world.clock.advance(2 * MINUTE)
        if move in ("work", "wait"):
            world.runner.run_pending(limit=2)
        else:
            world.runner.publish(Told(next(numbers), move))
    return world


def dropped(consequence, noun):
    found = re.search(rf"Drops \d+ {noun}s?: (.*?)\.( |$)", consequence)
    return names_in(found[1]) if found else []


def fates(world):
    issued = commands_of(world.runner, "s", "k").issued(1, 10_000)
    return {(it.version, it.number): (it.command["$type"], it.status) for it in issued}


def considered(world):
    """The events that the saga has been given, or that were recorded as late."""
    records = world.runner.timeline("s", "k")
    kinds = ("applied", "late")
    return [it.input for it in records if it.kind in kinds and isinstance(it.input, Told)]


@settings(max_examples=150)
@given(EFFECTS, MOVES, ANSWERS, st.booleans(), st.booleans())
def test_a_saga_does_what_each_action_announces(start, moves, answers, winds_down, answers_late):
    for world, offer in each_offer(
        lambda: saga_of(start, moves, answers, winds_down, answers_late)
    ):
        name, said = offer.action.name, offer.action.consequence
        before, fates_before, heard = world.instance, fates(world), considered(world)
        records = list(world.runner.timeline("s", "k"))
        about = records[offer.action.version - 1] if offer.action.version else None
        world.take(name)
        at_once = world.instance
        world.drain()
        changed = {at: it for at, it in fates(world).items() if it != fates_before.get(at)}
        newly_heard = considered(world)[len(heard) :]

        def with_fate(fate, changed=changed):
            return [(at[0], kind) for at, (kind, status) in changed.items() if status == fate]

        if name == "cancel":
            lost = dropped(said, "unsent command")
            assert Counter(lost) == Counter(kind for _, kind in with_fate("dropped"))
            assert bool(world.instance.reason) == ("stays parked" in said)
            while world.instance.reason:
                world.take("retry")
                world.drain()
            if "Only then" not in said:
                assert Counter(world.calls) == Counter(announced_calls(said) or [])
            if "CancelRequested" not in said:
                assert dropped(said, "timer") == list(before.timers) and not at_once.timers
                assert len(dropped(said, "waiting input")) == before.waiting - len(newly_heard)
        elif found := re.match(r"Drops command (\w+).* for good", said):
            assert with_fate("skipped") == [(about.version, found[1])]
        elif said.startswith("Drops input"):
            assert about.input not in newly_heard
            kept = re.search(r"keeps the (\d+) input", said)
            assert (at_once.waiting if at_once else 0) == (int(kept[1]) if kept else 0)
            assert ("unstarted" in said) == (world.instance is None)
        elif found := re.match(r"Drops timer (\w+)", said):
            assert f"{before.timers[found[1]]:%Y-%m-%d %H:%M:%S}" in said
            assert before.timers.keys() - at_once.timers.keys() == {found[1]}
            assert ("for ever" in said) == (not at_once.timers)
        elif found := re.match(r"(?:Tries|Sends) command (\w+)", said):
            assert (about.version, found[1]) in with_fate("sent") + with_fate("withdrawn")
        elif found := re.match(r"Drops command (\w+).*withdrawn", said):
            assert (about.version, found[1]) in with_fate("withdrawn")
        elif found := re.match(r"Calls (.*) without waiting", said):
            assert at_once.retry_at is None and set(names_in(found[1])) <= set(world.calls)
        elif said.startswith("Tries input"):
            assert newly_heard[0] == about.input
        else:
            assert said.startswith("Tries timer poison")
            world.runner.run_pending()
            assert "poison" in [
                getattr(it.input, "name", "") for it in world.runner.history("s", "k")
            ]
