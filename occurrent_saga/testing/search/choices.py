"""The source of a search's random choices. Choice 0 is always the simplest."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeAlias, TypeVar

from attrs import frozen
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st

T = TypeVar("T")
Draw: TypeAlias = Callable[[st.SearchStrategy[Any]], Any]


@frozen
class ChoiceSource:
    """`below(n)` chooses a number from 0 to n - 1, and `draw` a value of a Hypothesis strategy."""

    below: Callable[[int], int]
    draw: Draw

    def among(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]


def simplest_after(first: int, draw: Draw) -> ChoiceSource:
    """A source whose first choice is `first`, and whose later ones are all 0."""
    choices = iter([first])
    return ChoiceSource(lambda bound: next(choices, 0) % bound, draw)


class Sampler:
    """Choice sources for use outside a Hypothesis test. Each strategy is sampled only once."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._examples = dict[object, list[Any]]()
        self.choices: ChoiceSource = ChoiceSource(
            Random(seed).randrange, lambda strategy: self.choices.among(self.examples(strategy))
        )
        self.simplest = simplest_after(0, lambda strategy: self.examples(strategy)[0])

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
