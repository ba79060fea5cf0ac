"""The graph of an instance's steps or states, with the path that it has taken."""

from collections import Counter
from itertools import pairwise
from typing import Any, Literal, TypeAlias

from attrs import frozen

from ... import BranchOutline, Instance, Outcome, Outline, Record, Status, StepOutline
from ...model.diagram import branch_label, step_details
from ..timeline import input_name, status_label
from ..transactions import is_undoing, progress_of, run_of
from ..values import name_of

Look: TypeAlias = Literal["ahead", "past", "here", "stuck", "undone", "failed", "end"]
_MAX_SHOWN = 12


@frozen
class Exit:
    """A row of a place. With the index of another as its `target`, it is a labelled edge."""

    label: str
    target: int | None = None
    taken: int = 0
    note: str = ""


@frozen
class Place:
    """A node of the graph: a step, a kind of state, or the end."""

    name: str
    look: Look
    note: str = ""
    exits: tuple[Exit, ...] = ()


@frozen
class Link:
    """An unlabelled edge between two places, by their indexes."""

    source: int
    target: int
    look: Literal["open", "taken", "undo"]


Route: TypeAlias = tuple[list[Place], list[Link]]


def route(instance: Instance, outline: Outline | None, timeline: list[Record]) -> Route:
    """An instance's graph, with the path of its present run marked."""
    moves = [it for it in timeline if it.kind in ("applied", "migrated") and it.run == instance.run]
    if not timeline or (outline and outline.kind == "stateless"):
        return [], []
    if outline and run_of(instance):
        return _transaction(instance, outline.steps, moves, is_whole=timeline[0].version == 1)
    if outline and outline.kind == "flow":
        return _flow(instance, outline.steps, moves)
    return _observed(instance, moves)


def _present(instance: Instance) -> tuple[Look, str]:
    if instance.status is Status.COMPLETED:
        if instance.outcome in (Outcome.CANCELLED, Outcome.FAILED):
            return "failed", status_label(instance)
        return "past", "ended here"
    return ("stuck", "parked") if instance.status is Status.PARKED else ("here", "now")


def _transaction(
    instance: Instance, steps: tuple[StepOutline, ...], moves: list[Record], *, is_whole: bool
) -> Route:
    """Unless the timeline `is_whole`, nothing is said of the steps that it does not show."""
    run = run_of(instance)
    end = len(steps)
    numbers = {step.name: at for at, step in enumerate(steps)} | {None: end}
    path = [
        (numbers[move.state["step"]], is_undoing(move.state))
        for move in moves
        if move.state and move.state["step"] in numbers
    ]
    called, undone = ({at for at, back in path if back is side} for side in (False, True))
    furthest = max(called, default=0 if is_whole else -1)

    def appearance(at: int, step: StepOutline) -> tuple[Look, str]:
        if step.name == run["step"]:
            doing = "undo" if is_undoing(run) else ""
            if run["phase"] == "unknown" and doing and not step.has_undo():
                return "stuck", "no undo"
            if run["phase"] == "unknown":
                return "stuck", f"{doing} unknown".strip()
            return ("here", "undoing") if doing and not instance.troubles else _present(instance)
        # The fan-out that failed undoes its own items too.
        if at in undone and not (at == furthest and step.kind in ("each", "parallel")):
            return "undone", "undone"
        if at == furthest and is_undoing(run):
            return "failed", "cancelled" if run.get("cancelled", instance.cancelled) else "failed"
        if at in called:
            return "past", "done"
        return "ahead", "skipped" if is_whole and at < furthest else ""

    places = [
        Place(step.name, *appearance(at, step), _rows(step, run)) for at, step in enumerate(steps)
    ]
    endings: dict[str, Look] = {"completed": "end", "failed": "failed"}
    ending = endings.get(run["phase"])
    places.append(Place(status_label(instance), ending) if ending else Place("end", "ahead"))
    links = {(at, at + 1): Link(at, at + 1, "open") for at in range(end)}
    for (source, _), (target, back) in pairwise([(0, False), *path] if is_whole else path):
        if source != target:
            links[source, target] = Link(source, target, "undo" if back else "taken")
    return places, list(links.values())


def _rows(step: StepOutline, run: dict[str, Any]) -> tuple[Exit, ...]:
    """What a fan-out calls, or what a wait is for."""
    if step.kind == "parallel":
        rows = zip(step.calls, step_details(step), strict=True)
        return tuple(
            Exit(label, note="" if call in step.undos else "no undo") for call, label in rows
        )[:_MAX_SHOWN]
    progress = progress_of(run) if step.name == run["step"] else None
    note = f"{progress.succeeded:,}/{progress.total:,}" if progress else ""
    labels = [] if step.kind == "query" else step_details(step)
    labels += [f"fails {branch.label}" for branch in step.branches if branch.kind == "timeout"]
    return tuple(Exit(label, note=note) for label in labels)


def _flow(instance: Instance, steps: tuple[StepOutline, ...], moves: list[Record]) -> Route:
    numbers = {step.name: at for at, step in enumerate(steps)} | {None: len(steps)}
    branches = {step.name: step.branches for step in steps}
    taken = Counter(_branch(branches.get(move.step_before or "", ()), move) for move in moves)
    visited = {it.step for it in moves}

    def place(step: StepOutline) -> Place:
        exits = tuple(
            Exit(
                label=branch_label(branch),
                target=None if branch.then == "stay" else numbers[branch.target],
                taken=taken[branch],
                note="stays" if branch.then == "stay" else "",
            )
            for branch in step.branches
        )
        if step.name == instance.step:
            return Place(step.name, *_present(instance), exits)
        return Place(step.name, "past" if step.name in visited else "ahead", "", exits)

    end = Place("end", "end" if None in visited else "ahead")
    if None in visited and instance.outcome in (Outcome.CANCELLED, Outcome.FAILED):
        end = Place("end", *_present(instance))
    return [*map(place, steps), end], []


def _branch(branches: tuple[BranchOutline, ...], move: Record) -> BranchOutline | None:
    """The branch that a journal entry took.

    It is found by label and then by position, as a release may have reordered the branches.
    """
    if move.branch is None:
        return None
    position, label = move.branch
    alike = [branch for branch in branches if branch.label == label]
    return min(alike, key=lambda branch: abs(branch.position - position), default=None)


def _observed(instance: Instance, moves: list[Record]) -> Route:
    """The route of a saga with no steps. Its places are the kinds of state that it has been in."""
    names = [name_of(it.state) or _word(it.state) for it in moves]
    if len(set(names)) > _MAX_SHOWN:
        names = [name_of(it.state) or "running" for it in moves]
    numbers = {name: at for at, name in enumerate(dict.fromkeys(names))}
    ways = Counter(
        (source, input_name(move.input), target)
        for (source, target), move in zip(pairwise(names), moves[1:], strict=True)
    )

    def place(name: str) -> Place:
        exits = tuple(
            Exit(
                label=label,
                target=None if target == name else numbers[target],
                taken=times,
                note="stays" if target == source else "",
            )
            for (source, label, target), times in ways.items()
            if source == name
        )
        look, note = _present(instance) if name == names[-1] else ("past", "")
        return Place(name, look, note, exits[:_MAX_SHOWN])

    return list(map(place, numbers)), []


def _word(state: Any) -> str:
    """The label of a state that is not a record: its text, if it is a string or an enum member."""
    word = state.get("$value") if isinstance(state, dict) else state
    return word if isinstance(word, str) and word else "running"
