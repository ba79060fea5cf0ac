"""Whole runs as a Hypothesis strategy."""

from hypothesis import strategies as st

from ...model.saga import Saga
from ...model.storage import Codec
from ..script import Fault, Trace
from .dice import HypothesisDice, SeededDice
from .report import failure
from .walk import Walk
from .world import Replies, Strategies, World


def traces(
    saga: Saga,
    *,
    strategies: Strategies | None = None,
    replies: Replies | None = None,
    max_moves: int = 40,
    codec: Codec | None = None,
) -> st.SearchStrategy[Trace]:
    """Runs of one instance. One that would park the instance fails the test that draws it.

    `strategies` says how to make values of a type, and `replies` which events answer a command.
    """
    if max_moves < 1:
        raise ValueError("max_moves must be 1 or more.")
    world = World(saga, strategies, replies, codec, SeededDice(0))

    @st.composite
    def run(draw: st.DrawFn) -> Trace:
        dice, walk = HypothesisDice(draw), Walk(world, world.engine)
        steering = dice.among([4, 3, 2, 0])
        while len(walk.script) < max_moves and (not walk.saga_id or dice.below(20)):
            if (move := walk.choose(dice, dice.below(4) < steering)) is None:
                break
            script = [*walk.script, move]
            try:
                walk.take(move)
            except Fault as fault:
                raise failure(saga, script, fault) from fault.__cause__
        return walk.trace()

    return run().filter(lambda trace: trace.inputs)
