"""Where choices come from. The lowest choice is always the simplest."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeAlias, TypeVar

from attrs import frozen
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st

T = TypeVar("T")
Draw: TypeAlias = Callable[[st.SearchStrategy[Any]], Any]


@frozen
class Dice:
    below: Callable[[int], int]
    draw: Draw

    def among(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]


def plain(first: int, draw: Draw) -> Dice:
    """Dice that make one given choice, and then always the simplest."""
    choices = iter([first])
    return Dice(lambda bound: next(choices, 0) % bound, draw)


class Sampler:
    """Dice for use outside a Hypothesis test. Each strategy is sampled once, which is faster."""

    def __init__(self, seed: int) -> None:
        self._seed, self._examples = seed, dict[object, list[Any]]()
        self.dice: Dice = Dice(
            Random(seed).randrange, lambda it: self.dice.among(self.examples(it))
        )
        self.simplest = plain(0, lambda strategy: self.examples(strategy)[0])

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
