"""Whole runs as a Hypothesis strategy.

Hypothesis draws one number for each move, which seeds that move's choices. Left to make every
choice itself, it gives many short runs that are much alike. It shrinks a run by dropping numbers,
and by lowering them to those that stand for plain moves.
"""

from contextlib import suppress
from random import Random

from hypothesis import strategies as st

from ...model.storage import Codec
from ..report import failure
from ..script import Fault, Impossible
from ..system import Sagas, System
from ..trace import Trace
from .choices import ChoiceSource, Draw, Sampler, simplest_after
from .input_model import InputModel, Replies, Strategies
from .options import Options
from .steering import steer, warm_up
from .walk import Walk

_SEEDS = st.integers(0, 2**32)


def traces(
    saga: Sagas,
    *,
    strategies: Strategies | None = None,
    replies: Replies | None = None,
    instances: int = 1,
    repeats: bool = True,
    max_moves: int = 40,
    codec: Codec | None = None,
) -> st.SearchStrategy[Trace]:
    """Runs of a saga, or of a list of them. One that would park an instance fails its test.

    `strategies` says how to make values of a type, and `replies` which events answer a command.

    Fields get small and large numbers, short strings, datetimes near the simulated time, values
    from earlier in the run, and the constants in the saga's code. Values that a constructor refuses
    are left out. A collection mostly has up to 3 items, and at most 26. The fields that make the
    instance's id are set to match, even in events from your own strategies, unless the id is inside
    a dict. A strategy may give envelopes. For a transaction with no `entity=`, give one of entities
    for `Begun`.

    An event in `replies` comes once for each command that was sent, though it may be repeated. It
    takes the command's values for fields of the same name and type. An event that is found by key
    may come before the start. One that is found by id does so only with `hold_early`.

    In a list of sagas, an event that one of them publishes, or the start of a child, is made up
    only if you give it a strategy. For a saga by itself, each `Spawn` ends with `Success` of its
    start or `Failure("cancelled")`, unless you give a strategy for `ChildEnded`. A parent and its
    child hear from each other at once, so to test a success that crosses the parent's end, explore
    the parent by itself.

    A step's or item's output has the type that its function is annotated with. With no annotation,
    an item gives itself back, and a parallel call gives a string.
    """
    if max_moves < 1:
        raise ValueError("max_moves must be 1 or more.")
    system = System(saga, codec)
    sampler = Sampler(0)
    model = InputModel(system, strategies, replies, sampler, instances=instances, repeats=repeats)
    warm_up(model, sampler.choices, max_moves)

    @st.composite
    def run(draw: st.DrawFn) -> Trace:
        walk = Walk(model, system)
        try:
            with suppress(Impossible):
                _extend(walk, draw, max_moves)
            if recovery := walk.recovery():
                walk.take(recovery)
        except Fault as fault:
            raise failure(
                system, walk.script, fault, model.notes_on(walk.script)
            ) from fault.__cause__
        return walk.trace()

    return run().filter(lambda trace: trace.inputs)


def _extend(walk: Walk, draw: Draw, max_moves: int) -> None:
    steering = draw(st.sampled_from([0, 4, 6, 7, 8, 8]))
    while len(walk.script) < max_moves and ((seed := draw(_SEEDS)) % 20 or not walk.states):
        choices = (
            simplest_after(seed - 1, draw)
            if seed < 20
            else ChoiceSource(Random(seed).randrange, draw)
        )
        is_steered = Random(~seed).randrange(8) < steering
        move = steer(walk, choices) if is_steered else Options(walk).choose(choices)
        if move is None:
            return
        walk.take(move)
