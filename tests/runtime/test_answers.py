"""A handler's answer is never dropped, and nothing leaks from one call to another."""

import asyncio
import sqlite3
from collections import deque
from contextlib import closing
from contextvars import ContextVar
from datetime import timedelta
from typing import NamedTuple

import pytest
from returns.io import IO, IOFailure, IOSuccess
from returns.maybe import Some
from returns.result import Failure, Success

from occurrent_saga import (
    Admin,
    AsyncRunner,
    CommandFailed,
    EncodingError,
    Envelope,
    Handler,
    Issue,
    Publish,
    Reply,
    RetryAfter,
    Runner,
    Status,
    stateless,
    transaction,
)
from tests.runtime.support import DAY, MINUTE, Count, Do, Opened, Told, eventually, puppet


@pytest.mark.parametrize("wrap", [Success, Some, IOSuccess, IO, lambda x: IOSuccess(Success(x))])
def test_a_success_means_what_is_in_it(runner, sent, wrap):
    sent.script["reply"] = lambda *_: wrap(Reply(Told("k", send=("refuse",))))
    sent.script["refuse"] = lambda *_: wrap(Failure("no"))
    runner.publish(Opened("k", send=("reply",)))
    runner.run_pending()
    instance = runner.instance("puppet", "k")
    assert (instance.state, instance.reason) == (Count(2), "Do: no")


def test_an_io_failure_is_a_failure(runner, sent):
    sent.script["x"] = lambda *_: IOFailure("no")
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    assert runner.instance("puppet", "k").reason == "Do: no"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda e: e,
        Success,
        Some,
        Envelope,
        lambda e: [e],
        lambda e: (Reply(e), Reply(e)),
        lambda e: {"events": deque([e])},
        lambda e: {"k": e}.values(),
        lambda e: map(Reply, [e]),
        lambda e: Reply([e]),
        lambda e: Reply((e,)),
        lambda e: Reply(Envelope([e])),
        lambda e: Reply(Reply(e)),
    ],
)
def test_an_event_outside_a_reply_parks_even_a_saga_that_takes_failures(start, sent, wrap):
    sent.script["x"] = lambda *_: wrap(Told("k"))
    runner = start(puppet().react(CommandFailed, lambda *_: []).build())
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    assert "Return Reply(event)" in runner.instance("puppet", "k").reason
    sent.script["x"] = lambda *_: Reply(Told("k"))
    assert Admin(runner, actor="ops").retry("puppet", "k").unwrap().status is Status.ACTIVE
    runner.run_pending()
    assert runner.instance("puppet", "k").state == Count(2)


def test_so_does_an_event_that_only_another_process_takes(start):
    start()
    runner = start(
        stateless("relay").on(Count, lambda _: Do("k", "x")).build(),
        handlers={Do: lambda *_: Told("k")},
    )
    runner.publish(Count())
    runner.run_pending()
    assert "Return Reply(event)" in next(runner.instances("relay")).reason


@pytest.mark.parametrize("answer", [{"ok": True}, 200, [1, 2], Do("k", "x"), Success(None)])
def test_any_other_answer_counts_as_sent(runner, sent, answer):
    sent.script["x"] = lambda *_: answer
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    instance = runner.instance("puppet", "k")
    assert (instance.status, instance.unsent) == (Status.ACTIVE, 0)


def test_a_cursor_or_a_list_that_holds_itself_counts_as_sent(runner, sent):
    looped = []
    looped.append(looped)
    with closing(sqlite3.connect(":memory:")) as database:
        sent.script["cursor"] = lambda *_: database.execute("SELECT 1")
        sent.script["looped"] = lambda *_: looped
        runner.publish(Opened("k", send=("cursor", "looped")))
        runner.run_pending()
    assert runner.instance("puppet", "k").unsent == 0


@pytest.mark.parametrize("id", [None, "1"])
@pytest.mark.parametrize("collect", [list, tuple, set, deque, iter, lambda all: (e for e in all)])
def test_publish_refuses_several_events(runner, collect, id):
    with pytest.raises(EncodingError, match="publish_all"):
        runner.publish(collect([Opened("k")]), id=id)
    assert list(runner.events()) == []


class Point(NamedTuple):
    x: int


def test_a_named_tuple_is_one_event_and_so_is_a_dict_that_a_saga_takes(start, sent):
    with pytest.raises(EncodingError, match="publish_all"):
        start().publish({"k": Opened("k")})
    saga = stateless("s").on(Point, lambda _: Do("k", "x")).on(dict, lambda _: Do("k", "y"))
    sent.script["x"] = lambda *_: Reply({"n": 1})
    runner = start(saga.build())
    runner.publish(Point(1))
    runner.publish({"n": 2})
    runner.run_pending()
    assert sorted(sent) == ["x", "y", "y"]


@pytest.mark.parametrize("answer", [Opened("k"), Success(Opened("k")), [Reply(Opened("k"))]])
def test_an_undos_bare_event_parks(start, answer):
    undone = (
        transaction("t")
        .step("a", lambda it, _: Success(it), undo=lambda *_: answer)
        .step("b", lambda *_: Failure("no"))
    )
    runner = start(undone.build(), puppet().build())
    runner.begin("t", 1, id="r")
    runner.run_pending()
    assert "Return Reply(event)" in runner.instance("t", "r").reason


def test_an_undos_reply_is_published(start):
    undone = (
        transaction("t")
        .step("a", lambda it, _: Success(it), undo=lambda *_: Success(Reply(Opened("k"))))
        .step("b", lambda *_: Failure("no"))
    )
    runner = start(undone.build(), puppet().build())
    runner.begin("t", 1, id="r")
    runner.run_pending()
    assert (runner.result("t", "r"), runner.instance("puppet", "k").state) == (
        Failure("no"),
        Count(1),
    )


@pytest.mark.parametrize("answer", [Reply(Told("k", send=("next",))), Failure("no")])
def test_a_commands_own_header_goes_nowhere_else(start, sent, answer):
    secret = Issue(Do("k", "charge"), headers={"authorization": "s3cret"})
    charging = puppet().on_start(lambda *_: [secret])
    charging = charging.react(CommandFailed, lambda *_: [Issue(Do("k", "next"))])
    sent.script["charge"] = lambda *_: answer
    runner = start(charging.build())
    runner.publish(Opened("k"), headers={"traceparent": "t"})
    runner.run_pending()
    assert [context.headers for context in sent.contexts] == [
        {"traceparent": "t", "authorization": "s3cret"},
        {"traceparent": "t"},
    ]
    assert all(envelope.headers == {"traceparent": "t"} for envelope in runner.events())
    assert "s3cret" not in repr(runner.history("puppet", "k"))


TENANT = ContextVar("tenant", default="nobody")


def drive_own_loop(options, events, seen):
    with Runner(**options) as runner:
        runner.publish_all(events)
        runner.run_pending()


def drive_thread(options, events, seen):
    with Runner(**options).start() as runner:
        runner.publish_all(events)
        eventually(lambda: len(seen) == len(events))


def drive_asyncio(method):
    def drive(options, events, seen):
        async def main():
            async with AsyncRunner(**options) as runner:
                await runner.publish_all(events)
                await getattr(runner, method)()
                await asyncio.to_thread(eventually, lambda: len(seen) == len(events))

        asyncio.run(main())

    return drive


@pytest.mark.parametrize("limit", [None, DAY, timedelta.max])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "drive", [drive_own_loop, drive_thread, drive_asyncio("start"), drive_asyncio("run_pending")]
)
def test_each_call_has_its_own_copy_of_the_callers_context(drive, is_async, limit):
    seen = []

    def handle(command, _):
        seen.append(TENANT.get())
        TENANT.set(command.key)

    async def handle_async(*arguments):
        handle(*arguments)

    handlers = {Do: Handler(handle_async if is_async else handle, time_limit=limit)}
    options = {"sagas": [puppet().build()], "handlers": handlers, "concurrency": 1}
    token = TENANT.set("caller")
    drive(options, [Opened(key, send=("x",)) for key in "abc"], seen)
    assert (seen, TENANT.get()) == (["caller"] * 3, "caller")
    TENANT.reset(token)


@pytest.mark.parametrize(
    "answer", [Reply(RetryAfter(MINUTE)), [RetryAfter(MINUTE)], RetryAfter, Publish(Told("k"))]
)
def test_a_misplaced_retry_or_publish_parks(runner, sent, answer):
    sent.script["x"] = lambda *_: answer
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    assert "RetryAfter(delay) or None" in runner.instance("puppet", "k").reason
