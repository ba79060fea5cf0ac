"""Choosing a move by trying it first, without calling any reaction.

`explore` aims at guards that few events meet. `traces` cannot go on from earlier runs, as `explore`
does, so it steers each run towards states that are new to it.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from ...model.effects import Transition
from ...model.events import Key
from ...model.inputs import Metadata, Timeout
from ..checks import detached
from ..moves import event_of
from ..script import Fault, Impossible
from .choices import ChoiceSource
from .features import features_of
from .input_model import InputModel, is_named
from .options import Options
from .walk import Walk

_TRIES_PER_AIM = 100


def steer(walk: Walk, choices: ChoiceSource) -> Any:
    """The next move, if possible one that takes this run somewhere new. None if there is none."""
    options = Options(walk)
    awaited = options.awaited
    if walk.states and awaited:
        first = choices.below(len(awaited))
        for turn in range(max(10, 2 * len(awaited))):
            option = awaited[(first + turn) % len(awaited)]
            move = option.make(choices)
            if move is not None and _leads_on(walk, option.key, move):
                return move
    return options.choose(choices)


def aim(
    walk: Walk,
    key: Key,
    choices: ChoiceSource,
    wanted: Callable[[Transition], bool],
    names: tuple[str, ...] = ("object",),
) -> Any:
    """An event of these types that gives an instance a wanted transition, if one turns up."""
    options = [
        option
        for option in Options(walk).awaited
        if option.key == key and option.event and is_named(option.event, names)
    ]
    for _ in range(_TRIES_PER_AIM if options else 0):
        move = choices.among(options).make(choices)
        if (transition := _dry_run(walk, key, move)) and wanted(transition):
            return move
    return None


def _leads_on(walk: Walk, key: Key | None, move: object) -> bool:
    """Whether a move gives a state that is new to this run, and not its last."""
    if key is None or (transition := _dry_run(walk, key, move)) is None:
        return True
    saga = walk.model.system.sagas[key[0]]
    state = transition.state
    is_new = not walk.visited.issuperset(features_of(walk.model, saga, state))
    return is_new and not saga.is_terminal(state)


def _dry_run(walk: Walk, key: Key, move: object) -> Transition | None:
    """The transition that a move would give, without calling any reaction.

    None if the move is not an event or a timeout for a live instance, or if the saga raises.
    """
    saga = walk.model.system.sagas[key[0]]
    input = event_of(move)
    if isinstance(input, (Timeout, *saga.events)) and not walk.has_ended(key):
        with suppress(Exception):
            state = detached(saga, walk.states[key])
            metadata = Metadata(time=walk.simulation.now)
            transition = saga.on_input(state, deepcopy(input), metadata, False)
            saga.is_terminal(transition.state)
            return transition
    return None


def warm_up(model: InputModel, choices: ChoiceSource, max_moves: int) -> None:
    """Make some runs that are not checked, for the model to learn from.

    Several sagas get more, and go on after a fault: those runs have events that cannot come.
    """
    is_system = len(model.system.sagas) > 1
    for number in range(100 if is_system else 10):
        walk = Walk(model, model.system)
        try:
            while len(walk.script) < min(max_moves, 20):
                move = steer(walk, choices) if number % 2 else Options(walk).choose(choices)
                if move is None:
                    break
                walk.take(move)
        except (Fault, Impossible):
            if not is_system:
                return
        finally:
            model.learn(walk.applied)
