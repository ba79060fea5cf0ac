"""A saga that does as each event tells it, so that a test can script any situation."""

import time
from datetime import datetime, timedelta

from attrs import frozen

from occurrent_saga import CancelTimeout, Issue, StartTimeout, StartTimeoutAt, saga

SECOND, MINUTE, HOUR, DAY = (timedelta(**{it: 1}) for it in ("seconds", "minutes", "hours", "days"))


@frozen
class Told:
    key: str
    send: tuple[str, ...] = ()
    arm: tuple[tuple[str, timedelta | datetime], ...] = ()
    cancel: tuple[str, ...] = ()
    end: bool = False


@frozen
class Opened(Told):
    pass


@frozen
class Do:
    key: str
    what: str


@frozen
class Count:
    inputs: int = 0
    ended: bool = False


def puppet(name="puppet", poison=(), version=1):
    """An event that would send something in `poison` makes the reaction raise; so does a timer."""

    def react(_, told):
        if set(told.send) & set(poison):
            raise ValueError("poisoned")
        return [
            *(Issue(Do(told.key, what)) for what in told.send),
            *(CancelTimeout(timer) for timer in told.cancel),
            *(
                StartTimeoutAt(timer, when)
                if isinstance(when, datetime)
                else StartTimeout(timer, when)
                for timer, when in told.arm
            ),
        ]

    def ring(_, timer):
        if timer.name in poison:
            raise ValueError("poisoned")
        return [Issue(Do(timer.saga_id, timer.name))]

    return (
        saga(name, state=Count, initial=Count(), commands=Do, version=version)
        .correlate_all(lambda told: told.key)
        .starts_on(Opened)
        .evolve(Told, lambda count, told: Count(count.inputs + 1, told.end))
        .react(Told, react)
        .react_on_timeout("A", ring)
        .react_on_timeout("B", ring)
        .is_terminal(lambda count: count.ended)
    )


class Sent(list):
    """A handler that lists what it was given, and first runs `script[what]` if there is one."""

    def __init__(self, **script):
        self.script, self.contexts = script, []

    def __call__(self, command, context):
        self.append(command.what)
        self.contexts.append(context)
        return self.script[command.what](command, context) if command.what in self.script else None

    @property
    def keys(self):
        return [context.idempotency_key for context in self.contexts]


def boom(*_):
    raise ConnectionError("secret detail")


def drain(runner, clock):
    """Jump from deadline to deadline until nothing is left."""
    while wake := runner.run_pending():
        clock.set(wake)


def eventually(test):
    deadline = time.monotonic() + 60
    while not test():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
