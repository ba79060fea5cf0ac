"""Whole runs as a Hypothesis strategy.

Hypothesis draws one number for each move, which seeds that move's choices. Left to make every
choice itself, it gives many short runs that are much alike. It shrinks a run by dropping numbers,
and by lowering them to those that stand for plain moves.
"""

from random import Random

from hypothesis import strategies as st

from ...model.saga import Saga
from ...model.storage import Codec
from ..script import Fault, Trace
from .choices import ChoiceSource, Sampler, simplest_after
from .input_model import InputModel, Replies, Strategies
from .report import failure
from .walk import Walk

_SEEDS = st.integers(0, 2**32)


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
    model = InputModel(saga, strategies, replies, codec, Sampler(0))

    @st.composite
    def run(draw: st.DrawFn) -> Trace:
        walk = Walk(model, model.prepared)
        steering = draw(st.sampled_from([0, 4, 6, 7, 8, 8]))
        while len(walk.script) < max_moves and ((seed := draw(_SEEDS)) % 20 or not walk.script):
            choices = (
                simplest_after(seed - 1, draw)
                if seed < 20
                else ChoiceSource(Random(seed).randrange, draw)
            )
            if (move := walk.choose(choices, Random(~seed).randrange(8) < steering)) is None:
                break
            try:
                walk.take(move)
            except Fault as fault:
                raise failure(saga, walk.script, fault) from fault.__cause__
        return walk.trace()

    return run().filter(lambda trace: trace.inputs)
