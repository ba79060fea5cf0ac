"""The places that an instance can be in, and the way that it took between them."""

from collections import Counter
from itertools import pairwise
from typing import Any, Literal, TypeAlias

from attrs import frozen

from ... import BranchOutline, Instance, Outline, Record, Status, StepOutline
from ..timeline import input_name, run_of
from ..values import name_of

Look: TypeAlias = Literal["ahead", "past", "here", "stuck", "undone", "failed", "end"]
_MOST = 12


@frozen
class Exit:
    """A way out of a place, to the place of that number. One with no `target` stays."""

    label: str
    target: int | None
    taken: int


@frozen
class Place:
    name: str
    look: Look
    note: str = ""
    exits: tuple[Exit, ...] = ()


@frozen
class Link:
    """A way between two places that needs no label."""

    source: int
    target: int
    look: Literal["open", "taken", "undo"]


Route: TypeAlias = tuple[list[Place], list[Link]]


def route(instance: Instance, outline: Outline | None, timeline: list[Record]) -> Route:
    moves = [it for it in timeline if it.kind in ("applied", "migrated")]
    if not timeline or (outline and outline.kind == "stateless"):
        return [], []
    if outline and run_of(instance):
        return _transaction(instance, outline.steps, [it.state for it in moves])
    if outline and outline.kind == "flow":
        return _flow(instance, outline.steps, moves)
    return _observed(instance, moves)


def _present(instance: Instance) -> tuple[Look, str]:
    if instance.status is Status.COMPLETED:
        return "past", "ended here"
    return ("stuck", "parked") if instance.status is Status.PARKED else ("here", "now")


def _transaction(instance: Instance, steps: tuple[StepOutline, ...], runs: list[Any]) -> Route:
    run, end = run_of(instance), len(steps)
    numbers = {step.name: at for at, step in enumerate(steps)} | {None: end}
    path = [(numbers[it["step"]], it["reason"] is not None) for it in runs if it["step"] in numbers]
    called, undone = ({at for at, back in path if back is side} for side in (False, True))
    furthest = max(called, default=0)

    def fate(at: int, step: StepOutline) -> tuple[Look, str]:
        if step.name == run["step"]:
            doing = "undo" if run["reason"] is not None else ""
            if run["phase"] == "unknown":
                return "stuck", f"{doing} unknown".strip()
            return ("here", "undoing") if doing and not instance.troubles else _present(instance)
        if at in undone:
            return "undone", "undone"
        if at == furthest and run["reason"] is not None:
            return "failed", "cancelled" if run["reason"] == "cancelled" else "failed"
        if at in called:
            return "past", "done"
        return "ahead", "skipped" if at < furthest else ""

    places = [Place(step.name, *fate(at, step)) for at, step in enumerate(steps)]
    endings: dict[str, Look] = {"completed": "end", "failed": "failed"}
    ending = endings.get(run["phase"])
    places.append(Place(run["phase"], ending) if ending else Place("end", "ahead"))
    links = {(at, at + 1): Link(at, at + 1, "open") for at in range(end)}
    for (source, _), (target, back) in pairwise([(0, False), *path]):
        if source != target:
            links[source, target] = Link(source, target, "undo" if back else "taken")
    return places, list(links.values())


def _flow(instance: Instance, steps: tuple[StepOutline, ...], moves: list[Record]) -> Route:
    numbers = {step.name: at for at, step in enumerate(steps)} | {None: len(steps)}
    branches = {step.name: step.branches for step in steps}
    taken = Counter(_branch(branches.get(it.step_before or "", ()), it) for it in moves)
    visited = {it.step for it in moves}

    def place(step: StepOutline) -> Place:
        exits = tuple(
            Exit(
                it.label,
                None if it.then == "stay" else numbers[it.target],
                taken[it],
            )
            for it in step.branches
        )
        if step.name == instance.step:
            return Place(step.name, *_present(instance), exits)
        return Place(step.name, "past" if step.name in visited else "ahead", "", exits)

    return [*map(place, steps), Place("end", "end" if None in visited else "ahead")], []


def _branch(branches: tuple[BranchOutline, ...], move: Record) -> BranchOutline | None:
    """The one that the journal names. A release may since have moved it within its step."""
    if move.branch is None:
        return None
    position, label = move.branch
    alike = [branch for branch in branches if branch.label == label]
    return min(alike, key=lambda branch: abs(branch.position - position), default=None)


def _observed(instance: Instance, moves: list[Record]) -> Route:
    """A saga with no steps declares no places, so the kinds of state that it was in stand in."""
    names = [name_of(it.state) or _word(it.state) for it in moves]
    if len(set(names)) > _MOST:
        names = [name_of(it.state) or "running" for it in moves]
    numbers = {name: at for at, name in enumerate(dict.fromkeys(names))}
    ways = Counter(
        (source, input_name(move.input), target)
        for (source, target), move in zip(pairwise(names), moves[1:], strict=True)
    )

    def place(name: str) -> Place:
        exits = tuple(
            Exit(label, None if target == name else numbers[target], times)
            for (source, label, target), times in ways.items()
            if source == name
        )
        look, note = _present(instance) if name == names[-1] else ("past", "")
        return Place(name, look, note, exits[:_MOST])

    return list(map(place, numbers)), []


def _word(state: Any) -> str:
    """A state that is a string or an enum's member names itself."""
    word = state.get("$value") if isinstance(state, dict) else state
    return word if isinstance(word, str) and word else "running"
