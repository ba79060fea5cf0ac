"""Making a script that shows a fault as short and as plain as it can be."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any

from returns.result import Success

from ...codec.records import is_record
from ...model.inputs import Begun
from ..values import changed, leaves
from .maker import usual
from .world import World


def shrink(
    world: World, script: list[Any], shows: Callable[[list[Any]], list[Any] | None]
) -> list[Any]:
    """`shows` gives the part of a script up to the same fault, or None if it has none."""
    while True:
        candidates = (*_shorter(script), *_plainer(world, script))
        smaller = (shows(each) for each in candidates if _size(each) < _size(script))
        if (found := next(filter(None, smaller), None)) is None:
            return script
        script = found


def _size(script: list[Any]) -> tuple[int, int]:
    def oddness(value: object) -> int:
        if isinstance(value, list | tuple):
            return sum(1 + oddness(item) for item in value)
        plain = usual(type(value))
        return plain.index(value) if value in plain else 10 + len(repr(value))

    values = (it.unwrap() if isinstance(it, Success) else it for it in script)
    return len(script), sum(oddness(leaf) for value in values for _, leaf in leaves(value))


def _shorter(script: list[Any]) -> Iterator[list[Any]]:
    length = len(script)
    for size in range(length - 1, 0, -1):
        yield from (script[:at] + script[at + size :] for at in range(length - size + 1))
    for pair in combinations(range(length), 2):
        yield [move for at, move in enumerate(script) if at not in pair]


def _plainer(world: World, script: list[Any]) -> Iterator[list[Any]]:
    for move in script:
        if isinstance(move, Success) and isinstance(script[0], Begun):
            unchanged = Success(script[0].entity)
            if type(move.unwrap()) is type(unchanged.unwrap()):
                yield [unchanged if each == move else each for each in script]
        for specimen in world.specimens.get(type(move), [])[:1]:
            if (plainest := world.fitted(specimen, {})) is not None:
                yield [plainest if each == move else each for each in script]
        for path, value in _free_fields(world, move):
            for plain in _plain(value):
                # All at once, for a fault that needs the values to match, and then one by one.
                yield [_replaced(world, each, value, plain) for each in script]
                yield [_with(world, it, {path: plain}) if it == move else it for it in script]


def _plain(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return [
            type(value)([*value[:at], *instead, *value[at + 1 :]])
            for at, item in enumerate(value)
            for instead in ([], *([it] for it in _plain(item)))
        ]
    halved = [type(value)(value // 2)] if type(value) is int else []
    return [*usual(type(value)), *halved]


def _free_fields(world: World, move: Any) -> list[tuple[Any, Any]]:
    """Those that were made up, and that no strategy of the user's has a say in."""
    free = []
    for path, value in leaves(move) if type(move) in (*world.events, Begun) else ():
        owners = [move]
        for name in path:
            owners.append(getattr(owners[-1], name))
        owners += value if type(value) in (list, tuple) else ()
        if path != ("saga_id",) and not any(type(it) in world.strategies for it in owners):
            free.append((path, value))
    # A strategy for a NewType or a container cannot be told from the value that it gave.
    plain = all(is_record(it) or usual(it) for it in world.strategies)
    return free if plain else []


def _replaced(world: World, move: Any, old: Any, new: Any) -> Any:
    same = [path for path, it in _free_fields(world, move) if type(it) is type(old) and it == old]
    return _with(world, move, dict.fromkeys(same, new)) if same else move


def _with(world: World, move: Any, changes: dict[Any, Any]) -> Any:
    with suppress(Exception):
        made = changed(move, changes) if type(move) is Begun else world.fitted(move, changes)
        return move if made is None else made
    return move
