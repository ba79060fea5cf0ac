"""A Mermaid flowchart, drawn from a saga's outline."""

import re
from collections.abc import Iterator
from itertools import pairwise

from attrs import frozen

from .outline import BranchOutline, Outline, StepOutline
from .saga import Saga


@frozen(repr=False)
class Diagram:
    """`str()` gives the Mermaid text. A notebook, such as JupyterLab 4.1, shows the picture."""

    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self.text}\n```"


def diagram(saga: Saga | Outline) -> Diagram:
    """Draw a saga, or an `Outline`, as a Mermaid flowchart.

    In a flow, a solid arrow is an `on` or `when` branch, and a dotted one is a timeout that leaves
    the step or an `on_late`. A loop is the step's `STAY` branches, and "(again)" is a `goto` to the
    same step. "if ..." and "where ..." mark guards. A flag beside the chart lists the events that
    are found by key, may be rejected, or restart an instance.

    In a transaction, thick arrows are the path on which every step succeeds, and dotted ones show
    what is undone. `UNKNOWN` is not drawn.

    A core or stateless saga shows only its inputs, and the commands in `commands=`.
    """
    outline = saga.outline if isinstance(saga, Saga) else saga
    if not isinstance(outline, Outline):
        raise TypeError(f"A {type(saga).__name__} is not a saga. Call .build() on it.")
    draw = {"flow": _flow, "core": _hub, "stateless": _hub, "transaction": _transaction}
    lines = list(draw[outline.kind](outline))
    if noted := notes(outline):
        lines.append(f"notes>{_quoted(*noted)}]")
    return Diagram("\n    ".join(["flowchart TD", *lines]))


def notes(outline: Outline) -> list[str]:
    """What holds for a saga in any step, as lines of text."""
    starts = [start.label for start in outline.starts]
    return [
        *(f"{topic} is found by key" for topic in outline.topics),
        *(f"{name} may be rejected" for name in outline.rejects),
        *(f"{name} restarts it after the end" for name in starts if outline.restartable),
    ]


def _flow(outline: Outline) -> Iterator[str]:
    nodes = {step.name: f"s{number}" for number, step in enumerate(outline.steps)}
    late = [f"late {branch.label}" for branch in outline.branches if branch.kind == "late"]
    yield _START
    yield from (f"{node}({_quoted(name)})" for name, node in nodes.items())
    if any(branch.then == "end" for step in outline.steps for branch in step.branches) or late:
        yield 'done((("end")))'
    if late:
        yield _edge("done", "done", *late, dots=True)
    yield _edge("start", "s0", *map(branch_label, outline.starts))
    for step in outline.steps:
        # A step's loops share one arrow, which keeps a busy step readable.
        loops = [it for it in step.branches if it.then == "stay" or it.target == step.name]
        if labels := [branch_label(it) + (" (again)" if it.target else "") for it in loops]:
            yield _edge(nodes[step.name], nodes[step.name], *labels)
        for branch in step.branches:
            if branch not in loops:
                target = nodes[branch.target] if branch.target else "done"
                yield _edge(
                    nodes[step.name], target, branch_label(branch), dots=branch.kind == "timeout"
                )


def _hub(outline: Outline) -> Iterator[str]:
    """A core or stateless saga. Functions decide its course, so only inputs and commands show."""
    starts = outline.starts if outline.kind == "core" else ()
    hub = f"s0({_quoted(outline.name)})"
    yield from [_START, hub, _edge("start", "s0", *map(branch_label, starts))] if starts else [hub]
    for number, branch in enumerate(outline.branches):
        if word := {"timeout": "timer", "late": "late"}.get(branch.kind):
            yield f"i{number}([{_quoted(f'{word} {branch.label}')}]) -.-> s0"
        elif all(branch.label != start.label for start in starts):
            yield f"i{number}([{_quoted(branch.label)}]) --> s0"
    for number, name in enumerate(outline.commands):
        yield f"s0 --> c{number}[/{_quoted(name)}/]"


def _transaction(outline: Outline) -> Iterator[str]:
    yield _START
    yield 'completed((("completed")))'
    yield 'failed((("failed")))'
    back = "failed"
    for number, step in enumerate(outline.steps):
        details = step_details(step) + ["if it applies"] * step.conditional
        yield f"s{number}({_quoted(step.name, *(f'({detail})' for detail in details))})"
        # A fan-out that fails first undoes those of its own calls that succeeded.
        is_fan_out = step.kind in ("each", "parallel")
        deadlines = [branch.label for branch in step.branches if branch.kind == "timeout"]
        yield _edge(
            f"s{number}", f"u{number}" if is_fan_out else back, "fails", *deadlines, dots=True
        )
        if is_fan_out or (step.kind == "command" and step is not outline.steps[-1]):
            yield f"u{number}[{_quoted(*_undos(step))}] -.-> {back}"
            back = f"u{number}"
    path = ["start", *(f"s{number}" for number in range(len(outline.steps))), "completed"]
    yield from (f"{source} ==> {target}" for source, target in pairwise(path))


def step_details(step: StepOutline) -> list[str]:
    """What a transaction's step does, unless it is one call with side effects."""
    match step.kind:
        case "query":
            return ["query"]
        case "each":
            return ["for each item"]
        case "parallel":
            return [f"call {name}" for name in step.calls]
    return [f"waits for {branch.label}" for branch in step.branches if branch.kind == "on"]


def _undos(step: StepOutline) -> list[str]:
    whole = f"each item of {step.name}" if step.kind == "each" else step.name
    has_undo = {name: name in step.undos for name in step.calls} or {whole: step.undoable}
    return [f"{'undo' if has else 'an operator undoes'} {name}" for name, has in has_undo.items()]


_START = 'start(("start"))'


def branch_label(branch: BranchOutline) -> str:
    """The library's own inputs, such as `ChildEnded`, go by the names of their classes."""
    label = re.sub(r"(?<![\w.])saga\.", "", branch.label)
    return f"{label} if ..." if branch.guarded else label


def _edge(source: str, target: str, *lines: str, dots: bool = False) -> str:
    return f"{source} {'-.->' if dots else '-->'}|{_quoted(*lines)}| {target}"


def _quoted(*lines: str) -> str:
    """Whatever Mermaid, Markdown or HTML could act on is written as a character code."""
    text = "<br>".join(_SPECIAL.sub(lambda it: f"#{ord(it[0])};", line) for line in lines)
    # After the word "style", Mermaid takes a code that follows a colon for a colour.
    return '"' + re.sub(r":(?=\S*#)", "#58;", text) + '"'


_SPECIAL = re.compile(
    r"""[^\w\ ,.():-]
    | (?<![^\W_])_ | _(?![^\W_])  # Emphasis.
    | ^[ -] | ^\d(?=\d*[.)])      # A list.
    | :(?!\d) | (?<=www)\.        # An icon or a link.
    | (?<=direction)\             # A statement, even inside quotes.
    """,
    re.VERBOSE,
)
