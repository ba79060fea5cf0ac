"""Whatever interrupts a call leaves an input applied whole or not at all, and the runner usable."""

import signal
from contextlib import contextmanager, suppress
from functools import partial
from random import Random

import pytest

from occurrent_saga import Admin, Reply, Status
from tests.runtime.support import HOUR, Count, Opened, Told, puppet


class JobTimeout(Exception):
    pass


def time_out(*_):
    raise JobTimeout


@contextmanager
def raising_on(number, handler=time_out):
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


def strike(*_):
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    "handler", [time_out, lambda number, frame: time_out(), partial(time_out, 1)]
)
@pytest.mark.parametrize("where", ["filter", "reaction", "observer"])
def test_it_reaches_the_caller_and_blames_no_saga(start, where, handler):
    armed = [True]

    def maybe(place, answer):
        return lambda *_: (place == where and armed and strike()) or answer

    saga = puppet().only_if(maybe("filter", True)).on_start(maybe("reaction", []))
    runner = start(saga.build(), observer=maybe("observer", None))
    with raising_on(signal.SIGUSR1, handler), pytest.raises(JobTimeout):
        runner.publish(Opened("k"), id="1")
    armed.clear()
    runner.publish(Opened("k"), id="1")
    assert [(it.status, it.state) for it in runner.instances()] == [(Status.ACTIVE, Count(1))]


def test_in_a_handler_it_uses_no_attempt(runner, sent):
    sent.script["x"] = strike
    runner.publish(Opened("k", send=("x",)))
    with raising_on(signal.SIGUSR1), pytest.raises(JobTimeout):
        runner.run_pending()
    sent.script.clear()
    assert runner.run_pending() is None
    assert [context.attempt for context in sent.contexts] == [1, 1]


@pytest.mark.timeout(300, method="thread")
def test_at_random_moments_it_loses_and_repeats_no_input(runner, sent, clock):
    random, admin, armed = Random(1), Admin(runner, actor="ops"), []
    sent.script["ask"] = lambda command, _: Reply(Told(command.key))

    def interrupted(call):
        with suppress(JobTimeout):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5.5, -2.7))
                call()
            finally:
                armed.clear()
        armed.clear()
        call()

    with raising_on(signal.SIGALRM, lambda *_: armed and time_out()):
        for key in map(str, range(150)):
            opened = Opened(key, send=("ask",), arm=(("A", HOUR),))
            interrupted(partial(runner.publish, opened, id=key))
            interrupted(runner.run_pending)
            interrupted(partial(runner.instance, "puppet", key))
            interrupted(partial(admin.cancel, "puppet", key))
        signal.setitimer(signal.ITIMER_REAL, 0)
    assert [(it.status, it.state) for it in runner.instances()] == [
        (Status.COMPLETED, Count(2))
    ] * 150
    assert len(set(sent.keys)) == 150
    runner.close()
