"""Where choices come from. The lowest choice is always the simplest."""

from collections.abc import Sequence
from random import Random
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st

T = TypeVar("T")


class Dice:
    def below(self, bound: int) -> int:
        raise NotImplementedError

    def draw(self, strategy: st.SearchStrategy[T]) -> T:
        raise NotImplementedError

    def among(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]


class HypothesisDice(Dice):
    """Each choice is Hypothesis's own, so that it can shrink them."""

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def below(self, bound: int) -> int:
        return self._draw(st.integers(0, bound - 1)) if bound > 1 else 0

    def draw(self, strategy: st.SearchStrategy[T]) -> T:
        return self._draw(strategy)


class SeededDice(Dice):
    """Many times faster, as it samples each strategy once and reuses the examples."""

    def __init__(self, seed: int) -> None:
        self._seed, self._random = seed, Random(seed)
        self._examples: dict[object, list[Any]] = {}

    def below(self, bound: int) -> int:
        return self._random.randrange(bound)

    def draw(self, strategy: st.SearchStrategy[T]) -> T:
        return self.among(self.examples(strategy))

    def examples(self, strategy: st.SearchStrategy[T]) -> list[T]:
        if strategy not in self._examples:
            found: list[T] = []

            @seed(self._seed)
            @_SAMPLING
            @given(strategy)
            def sample(value: T) -> None:
                found.append(value)

            sample()
            self._examples[strategy] = found
        return self._examples[strategy]


_SAMPLING = settings(
    max_examples=150,
    phases=[Phase.generate],
    database=None,
    deadline=None,
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)
