from datetime import timedelta

from attrs import frozen

from occurrent_saga import flow

MINUTE = timedelta(minutes=1)


@frozen
class Event:
    key: str = "k"
    n: int = 0


@frozen
class Opened(Event):
    pass


@frozen
class A(Event):
    pass


@frozen
class SpecialA(A):
    pass


@frozen
class B(Event):
    pass


@frozen
class C(Event):
    pass


@frozen
class Say:
    what: object = None


def opened(**options):
    return flow("f", **options).correlate_all(lambda e: e.key).starts_on(Opened)


def run(saga, *inputs):
    """The last transition, of an instance that Opened started."""
    transition = saga.start(Opened())
    for each in inputs:
        transition = saga.handle(transition.state, each)
    return transition
