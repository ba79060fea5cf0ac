import gc
import weakref
from datetime import datetime
from enum import StrEnum
from typing import Any

import pytest
from attrs import frozen
from returns.result import Success

from occurrent_saga import (
    Admin,
    Disposition,
    EncodingError,
    Runner,
    Status,
    flow,
    goto,
    on,
    transaction,
)
from occurrent_saga.runtime import cache
from tests.runtime.support import DAY, Count, Do, Opened, Told, puppet


@frozen
class Parcel:
    content: Any


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("event", "options", "why"),
    [
        (lambda: Parcel("x" * 17_000_000), {}, "the limit is 16,777,216"),
        (lambda: Parcel(nested(150)), {}, "nested"),
        (lambda: Parcel(nested(5000)), {}, "nested"),
        (lambda: Told("k"), {"id": "x" * 1001}, "1 to 1,000 bytes"),
        (lambda: Told("k"), {"id": ""}, "1 to 1,000 bytes"),
        (lambda: Told("k"), {"source": "a\0b"}, "NUL"),
        (lambda: Told("k"), {"headers": {"a": "x" * 70_000}}, "the limit is 65,536"),
        (lambda: Told("k"), {"headers": {"a": 1}}, "a str to a str"),
        (lambda: Told, {}, "instance of an event class"),
    ],
)
def test_what_is_past_a_limit_is_refused_and_nothing_stored(runner, event, options, why):
    with pytest.raises(EncodingError, match=why):
        runner.publish(event(), **options)
    assert list(runner.events()) == []


def test_a_time_with_no_zone_is_refused(runner):
    with pytest.raises(ValueError, match="no time zone"):
        runner.publish(Told("k"), time=datetime.fromisoformat("2030-01-01"))


def test_an_instance_id_past_the_limit_keeps_its_event(runner):
    assert runner.publish(Opened("k" * 1001))["puppet"] is Disposition.PARKED
    assert "1 to 1,000 bytes" in next(runner.instances()).reason


def test_pruning_removes_history_but_still_knows_duplicates_and_late_starts(runner, sent, clock):
    admin = Admin(runner, actor="ops")
    runner.publish(Opened("old", end=True), id="old")
    runner.publish_all([Opened("live"), Told("early"), Opened("unsent", send=("x",), end=True)])
    clock.advance(31 * DAY)
    runner.publish(Opened("recent", end=True))
    assert admin.prune(30 * DAY).unwrap() == 2
    assert [it.event.key for it in runner.events()] == ["live", "unsent", "recent"]
    assert runner.history("puppet", "old") == []
    assert runner.instance("puppet", "old").status is Status.COMPLETED
    assert runner.publish(Opened("old"), id="old").duplicate
    assert runner.publish(Opened("old"))["puppet"] is Disposition.IGNORED
    assert runner.publish(Opened("early"))["puppet"] is Disposition.STARTED
    runner.run_pending()
    assert sent == ["x"]
    admin.prune(30 * DAY, forget_after=30 * DAY)
    assert runner.publish(Opened("old"), id="old")["puppet"] is Disposition.STARTED


def test_memory_holds_a_bounded_number_of_instances(runner, monkeypatch):
    def held():
        gc.collect()
        return sum(type(each) is Count for each in gc.get_objects())

    monkeypatch.setattr(cache, "_GENERATION_BYTES", 100_000)
    before = held()
    runner.publish_all(Opened(str(n), arm=(("A", DAY),)) for n in range(2000))
    assert 0 < held() - before < 400


def test_a_runner_is_freed_though_its_handler_refers_to_it():
    class Service:
        def __init__(self):
            self.runner = Runner([puppet().build()], handlers={Do: self.send})

        def send(self, *_):
            pass

    service = Service()
    service.runner.publish(Opened("cached", send=("x",)))
    store = weakref.ref(service.runner.store)
    del service
    gc.collect()
    assert store() is None


def test_a_runner_is_freed_though_its_handler_keeps_an_error():
    class Gateway:
        def send(self, *_):
            self.error = ConnectionError()
            raise self.error

    with Runner([puppet().build()], handlers={Do: Gateway().send}) as runner:
        runner.publish(Opened("k", send=("x",)))
        runner.run_pending()
    store = weakref.ref(runner.store)
    del runner
    gc.collect()
    assert store() is None


def test_a_subclass_of_str_is_text_in_names_and_headers(start, sent):
    class Name(str):
        pass

    runner = start(puppet(name=Name("puppet")).build())
    told = Opened("k", send=("x",))
    runner.publish(told, id=Name("e"), headers={Name("tenant"): Name("t")}, correlation_id="")
    runner.run_pending()
    assert [(it.headers, it.correlation_id) for it in sent.contexts] == [({"tenant": "t"}, "e")]


def test_a_str_enum_can_name_a_step(start):
    step = StrEnum("Step", {"PAY": "pay"}).PAY
    waiting = flow("f").correlate_all(lambda e: e.key).starts_on(Opened)
    waiting = waiting.step(step, on(Told, then=goto(step))).build()
    runner = start(transaction("t").step(step, lambda it, _: Success(it)).build(), waiting)
    runner.begin("t", 1, id="r")
    runner.publish_all([Opened("k"), Told("k")])
    runner.run_pending()
    assert [it.status for it in runner.instances()] == [Status.ACTIVE, Status.COMPLETED]
