import asyncio
import threading
from datetime import timedelta

import pytest

from occurrent_saga import Admin, AsyncRunner, EncodingError, Reply, Retry, Status
from tests.runtime.support import Count, Do, Opened, Told, puppet


@pytest.fixture
def run(open_store, clock):
    def run(test, handler=lambda *_: None, **options):
        async def main():
            store, sagas = open_store(), [puppet().build()]
            async with AsyncRunner(
                sagas, handlers={Do: handler}, store=store, clock=clock, **options
            ) as runner:
                return await test(runner)

        return asyncio.run(main())

    return run


def test_async_handlers_run_together_on_the_callers_loop(run):
    everyone, threads = asyncio.Barrier(3), set()

    async def handle(command, _):
        threads.add(threading.current_thread())
        await everyone.wait()
        return Reply(Told(command.key, end=True))

    async def test(runner):
        await runner.publish_all(Opened(key, send=("x",)) for key in "abc")
        assert await runner.run_pending() is None
        return [instance.status for instance in await runner.instances()]

    assert run(test, handle) == [Status.COMPLETED] * 3
    assert threads == {threading.current_thread()}


def test_a_plain_handler_does_not_block_the_loop(run):
    entered, gate = threading.Event(), threading.Event()

    async def test(runner):
        await runner.start()
        receipt = await runner.publish(Opened("k", send=("x",)))
        await asyncio.to_thread(entered.wait)
        gate.set()
        await runner.wait(receipt)
        return (await runner.instance("puppet", "k")).unsent

    assert run(test, lambda *_: entered.set() or gate.wait()) == 0


def test_concurrent_publishes_share_a_commit_and_a_bad_one_fails_alone(run, monkeypatch):
    async def test(runner):
        store, commits = runner.sync.store, []
        commit = store.commit
        monkeypatch.setattr(store, "commit", lambda it: commits.append(it) or commit(it))
        events = [Opened(None), *(Opened(str(n)) for n in range(200))]
        bad, *good = await asyncio.gather(*map(runner.publish, events), return_exceptions=True)
        assert isinstance(bad, EncodingError) and len(commits) == 1
        assert [it.deliveries[0].saga_id for it in good] == [str(n) for n in range(200)]

    run(test)


def test_a_cancelled_caller_harms_nobody_else(run):
    async def test(runner):
        tasks = [asyncio.create_task(runner.publish(Opened(key))) for key in "abc"]
        await asyncio.sleep(0)
        tasks[0].cancel()
        await asyncio.gather(*tasks[1:])
        assert {"b", "c"} <= {instance.id for instance in await runner.instances()}

    run(test)


def test_a_cancelled_run_pending_still_saves_the_running_call(run):
    entered, gate = asyncio.Event(), asyncio.Event()

    async def handle(*_):
        entered.set()
        await gate.wait()
        return Reply(Told("k"))

    async def interrupted(runner):
        await runner.publish(Opened("k", send=("x",)))
        task = asyncio.create_task(runner.run_pending())
        await entered.wait()
        task.cancel()
        asyncio.get_running_loop().call_later(0.05, gate.set)

    run(interrupted, handle)
    assert run(lambda runner: runner.instance("puppet", "k")).state == Count(2)


def test_an_async_handler_may_publish_and_is_cancelled_at_its_time_limit(run):
    runners, cancelled = [], asyncio.Event()

    async def handle(*_):
        await runners[0].publish(Opened("other"))
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def test(runner):
        runners.append(runner)
        await runner.publish(Opened("k", send=("x",)))
        await runner.run_pending()
        await cancelled.wait()
        assert "time limit" in (await runner.instance("puppet", "k")).reason
        assert await runner.instance("puppet", "other")
        answer = await asyncio.to_thread(Admin(runner, actor="ops").skip, "puppet", "k")
        assert answer.unwrap().status is Status.ACTIVE

    run(test, handle, time_limit=timedelta(seconds=1), retry=Retry(attempts=1))


def test_limit_bounds_the_calls(run):
    calls = []

    async def test(runner):
        await runner.publish_all(Opened(key, send=("x", "y")) for key in "abc")
        for total in (1, 2, 3):
            assert await runner.run_pending(limit=1) and len(calls) == total

    run(test, lambda command, _: calls.append(command))


def test_publish_all_takes_an_async_iterable(run):
    async def events():
        for n in range(1001):
            yield Opened(str(n))

    assert run(lambda runner: runner.publish_all(events())).stored == 1001


def test_a_cancelled_stream_stops_being_read_and_keeps_what_it_gave(run):
    async def test(runner):
        waiting = asyncio.Event()

        async def events():
            yield Opened("k")
            waiting.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(runner.publish_all(events()))
        await waiting.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and await runner.instance("puppet", "k")

    run(test)


def test_a_handler_may_stop_its_runner(run):
    runners = []

    async def test(runner):
        runners.append(await runner.start())
        await runner.wait(await runner.publish(Opened("k", send=("x",))))
        assert not runner.running

    run(test, lambda *_: runners[0].stop())
