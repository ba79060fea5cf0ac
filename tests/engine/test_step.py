"""The engine takes values and gives values."""

from datetime import UTC, datetime
from typing import get_args

import pytest
from returns.result import Failure, Success

from occurrent_saga import (
    STAY,
    Admin,
    FailedNoEffect,
    Retry,
    Runner,
    Succeeded,
    engine,
    flow,
    on,
    transaction,
)
from occurrent_saga.engine.step import _RULES
from tests.runtime.support import Do, Opened, Told, boom, puppet

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def arrived(registry, event, id="e"):
    return engine.EventArrived(engine.encode(registry.events, event, id, NOW))


def test_every_input_of_the_union_has_its_rule():
    assert set(get_args(engine.Input)) == set(_RULES)


def test_the_same_values_give_the_same_change_and_stay_as_they_are():
    registry = engine.Registry([puppet().build()], {Do: print})
    saga = registry["puppet"]
    opened = engine.step(
        saga, engine.InstanceState("k"), arrived(registry, Opened("k")), 1
    ).instance
    before = engine.dump_instance(opened)
    told = arrived(registry, Told("k", send=("x",)))
    first, second = (
        engine.step(saga, it, told, 2) for it in (opened, engine.load_instance(before))
    )
    assert engine.dump_instance(opened) == before != engine.dump_instance(first.instance)
    assert engine.dump_instance(first.instance) == engine.dump_instance(second.instance)
    assert [it.text for it in first.entries] == [it.text for it in second.entries]
    with pytest.raises(AttributeError):
        opened.version = 5


def test_it_asks_for_history_even_if_the_reaction_swallows_every_error():
    def careless(_, received):
        try:
            return [Do("k", str(received.count(Told)))]
        except BaseException:
            return []

    opening = flow("f").correlate_all(lambda e: e.key).starts_on(Opened)
    registry = engine.Registry([opening.step("s", on(Told, careless, then=STAY)).build()])
    saga = registry["f"]
    opened = engine.step(saga, engine.InstanceState("k"), arrived(registry, Opened("k")), 1)
    cold, told = (
        engine.load_instance(engine.dump_instance(opened.instance)),
        arrived(registry, Told("k")),
    )
    assert engine.step(saga, cold, told, 2) == engine.NeedHistory(first=1, last=1)
    (entry,) = opened.entries
    history = {1: engine.read_entry(1, entry.text, entry.event)}
    assert '"what":"2"' in engine.step(saga, cold, told, 2, history).entries[0].text


def situations():
    """A runner with an instance in each kind of trouble."""

    def step(outcome):
        return lambda entity, _: outcome() if entity == outcome.__name__ else Success(entity)

    def refuse():
        return Failure("no")

    def undo(entity, _):
        return {"undo refused": refuse, "undo lost": boom}.get(entity, list)()

    run = (
        transaction("t")
        .step("no undo", lambda it, _: Success(it), when=lambda it: it == "no undo")
        .step("a", step(boom), undo=undo)
        .step("b", lambda it, _: boom() if it == "b" else Success(it), idempotent=True, undo=undo)
        .step("c", lambda *_: refuse())
    )
    sagas = [run.build(), puppet(poison={"poison"}).build()]
    runner = Runner(sagas, handlers={Do: boom}, retry=Retry(attempts=1))
    for entity in ("boom", "b", "undo refused", "undo lost", "no undo", "fails"):
        runner.begin("t", entity, id=entity)
    runner.publish_all(
        [
            Opened("command", send=("x",)),
            Opened("input", send=("poison",)),
            Told("early"),
            Opened("early"),
            Opened("fine"),
            Opened("done", end=True),
        ]
    )
    runner.run_pending()
    return runner


@pytest.mark.parametrize("key", [(it.saga, it.id) for it in situations().instances()], ids=str)
def test_what_it_allows_is_granted_and_a_skip_or_cancel_that_it_does_not_is_refused(key):
    allowed = [action.name for action in situations().actions(*key)]
    for name in ("retry", "skip", "cancel", "succeeded", "no-effect"):
        runner = situations()
        admin, version = Admin(runner, actor="ops"), runner.instance(*key).version
        if decision := {"succeeded": Succeeded(), "no-effect": FailedNoEffect()}.get(name):
            answer = admin.resolve(*key, decision, at_version=version)
        else:
            answer = getattr(admin, name)(*key)
        if name in allowed or key[1] != "no undo":
            assert isinstance(answer, Success) == (name in allowed), name


def test_the_journal_names_the_branch_that_was_taken():
    guarded = on(Told, then=STAY, only_if=lambda told, _: told.end)
    opening = flow("f").correlate_all(lambda e: e.key).starts_on(Opened)
    runner = Runner([opening.step("s", guarded, on(Told, then=STAY)).build()])
    runner.publish_all([Opened("k"), Told("k"), Told("k", end=True)])
    assert [it.branch for it in runner.history("f", "k")] == [None, (1, "Told"), (0, "Told")]
