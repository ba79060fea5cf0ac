"""Shutdown always ends, and no event loop's fate casts doubt on a call that never began."""

import asyncio
import subprocess
import sys
import threading

import pytest
from returns.result import Success

from occurrent_saga import AsyncRunner, MemoryStore, Phase, Reader, Runner, Status, transaction
from tests.runtime.support import Do, Opened, eventually, puppet

PRELUDE = """
import asyncio, contextlib, threading
from occurrent_saga import AsyncRunner, Runner
from tests.runtime.support import Do, Opened, puppet

called = threading.Event()
def hang(*_):
    called.set()
    threading.Event().wait()
async def hang_async(*_):
    called.set()
    await asyncio.Event().wait()
"""
PLAIN = """
runner = Runner([puppet().build()], handlers={Do: %s}).start()
runner.publish(Opened("k", send=("x",)))
called.wait()
with contextlib.suppress(TimeoutError), %s:
    runner.stop(timeout=0.1)
    print("stop did not give up")
"""
ASYNC = """
async def main():
    async with AsyncRunner([puppet().build()], handlers={Do: %s}) as runner:
        await runner.start()
        await runner.publish(Opened("k", send=("x",)))
        await asyncio.to_thread(called.wait)
        await runner.stop(timeout=0.1)
        print("stop did not give up")
with contextlib.suppress(TimeoutError):
    asyncio.run(main())
"""


@pytest.mark.parametrize(
    "program",
    [
        PLAIN % ("hang", "contextlib.nullcontext()"),
        PLAIN % ("hang", "runner"),
        PLAIN % ("hang_async", "runner"),
        PLAIN % ("lambda *given: asyncio.to_thread(hang, *given)", "runner"),
        ASYNC % "hang",
        ASYNC % "hang_async",
    ],
    ids=[
        "left open",
        "closed",
        "closed, async handler",
        "to_thread",
        "asyncio",
        "asyncio, async handler",
    ],
)
def test_a_program_exits_after_stop_has_given_up(program):
    command = [sys.executable, "-c", PRELUDE + program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "") and "Traceback" not in done.stderr


def test_closing_finalises_async_generators():
    open_ones, finalised = [], []

    async def rows():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            finalised.append(True)

    async def handle(*_):
        open_ones.append(rows())
        await anext(open_ones[0])

    with Runner([puppet().build()], handlers={Do: handle}) as runner:
        runner.publish(Opened("k", send=("x",)))
        runner.run_pending()
    assert finalised


def charging(charge):
    return transaction("t").step("charge", charge).build()


def test_a_call_from_another_loop_moves_no_handler_there():
    loops = set()

    async def charge(entity, _):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0.001)
        return Success(entity)

    async def main():
        async with AsyncRunner([charging(charge)]) as runner:
            ids = await runner.begin_all("t", range(100))
            await runner.start()
            await asyncio.to_thread(lambda: asyncio.run(runner.publish(Opened("elsewhere"))))
            assert [(await runner.result("t", id)).unwrap() for id in ids] == list(range(100))
            assert loops == {asyncio.get_running_loop()}

    asyncio.run(main())


@pytest.mark.parametrize("how", ["asyncio.run", "closed", "stopped"])
def test_when_its_loop_ends_only_the_calls_that_began_are_in_doubt(how):
    began, store, running = set(), MemoryStore(), threading.Event()

    async def charge(entity, context):
        began.add(context.saga_id)
        running.set()
        await asyncio.sleep(0.01)
        return Success(entity)

    runner = AsyncRunner([charging(charge)], store=store)

    async def main():
        await runner.begin_all("t", range(200))
        await runner.start()
        await asyncio.to_thread(running.wait)

    if how == "asyncio.run":
        asyncio.run(main())
    else:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(main())
        if how == "closed":
            loop.close()
    if how != "stopped":
        eventually(lambda: not runner.running)
    runner.sync.close()
    in_doubt = {it.id for it in Reader(store).instances(status=Status.PARKED)}
    assert in_doubt <= began and len(began) < 200
    with Runner([charging(lambda it, _: Success(it))], store=store) as successor:
        successor.run_pending()
        phases = [it.state.phase for it in successor.instances() if it.id not in in_doubt]
    assert set(phases) == {Phase.COMPLETED}
