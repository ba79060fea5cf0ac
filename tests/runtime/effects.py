"""A saga that gives whatever effects a test names, for keys, children and restarts."""

from datetime import timedelta

from attrs import frozen
from returns.result import Failure, Success

from occurrent_saga import (
    CancelRequested,
    ChildEnded,
    Issue,
    Spawn,
    StartTimeout,
    Subscribe,
    Unsubscribe,
    saga,
)
from tests.runtime.support import Do


@frozen
class Asked:
    """Each of `does` is a verb and its arguments, such as "hold k" or "spawn node c1 end"."""

    id: str
    does: tuple[str, ...] = ()


@frozen
class Began(Asked):
    pass


@frozen
class Paid:
    key: str
    amount: int = 1
    does: tuple[str, ...] = ()


@frozen
class Suspended:
    key: str
    does: tuple[str, ...] = ()


@frozen
class Seen:
    id: str = ""
    seen: tuple[str, ...] = ()
    ended: bool = False


def effect(id, does):
    match does.split():
        case ["send", what, *lane]:
            return Issue(Do(id, what), lane=lane[0] if lane else None)
        case ["hold", key]:
            return Subscribe(Paid, key)
        case ["drop", key]:
            return Unsubscribe(Paid, key)
        case ["follow", key]:
            return Subscribe(Suspended, key)
        case ["leave", key]:
            return Unsubscribe(Suspended, key)
        case ["arm", minutes]:
            return StartTimeout("end", timedelta(minutes=int(minutes)))
        case ["spawn" | "detach" as verb, name, child, *rest]:
            start = Began(child, tuple(filter(None, " ".join(rest).split(";"))))
            return Spawn(name, start, detached=verb == "detach")
    raise ValueError(f"cannot {does}")


def note(event):
    match event:
        case Paid():
            return f"paid {event.amount}"
        case Suspended():
            return "suspended"
        case ChildEnded(_, id, Success(value)):
            return f"{id} gave {value}"
        case ChildEnded(_, id, Failure(why)):
            return f"{id} failed: {why}"
    return "asked"


def node(name="node", version=1, children=True, cancels=False):
    def evolve(state, event):
        seen = state.seen if type(event) is Began else (*state.seen, note(event))
        return Seen(state.id or event.id, seen, "end" in getattr(event, "does", ()))

    def react(state, event):
        return [effect(state.id, does) for does in event.does if does != "end"]

    builder = (
        saga(name, state=Seen, initial=Seen(), commands=Do, version=version)
        .correlate(Asked, lambda event: event.id)
        .correlate_by(Paid, lambda event: event.key)
        .correlate_by(Suspended, lambda event: event.key, many=True)
        .starts_on(Began)
        .evolve(Asked | Paid | Suspended, evolve)
        .react(Asked | Paid | Suspended, react)
        .evolve_on_timeout("end", lambda state, _: Seen(state.id, (*state.seen, "timeout"), True))
        .is_terminal(lambda state: state.ended)
    )
    if cancels:
        builder = builder.evolve(CancelRequested, lambda state, _: Seen(state.id, state.seen, True))
        builder = builder.react(CancelRequested, lambda state, _: [Issue(Do(state.id, "undo"))])
    return builder.evolve(ChildEnded, evolve) if children else builder


def seen(runner, id, name="node"):
    return list(runner.instance(name, id).state.seen)
