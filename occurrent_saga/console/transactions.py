"""Reading a transaction's run from its stored data, with none of its definitions."""

from typing import Any

from attrs import evolve, frozen

from .. import Action, Decision, FailedNoEffect, Instance, Issue, Reader, Record, Succeeded
from ..dsl.fan_out import ItemName, item_key
from ..engine.consequences import UNRECORDED_DECISIONS
from ..operations.editions import outlines
from .values import type_of

DECISIONS: dict[str, Decision] = {
    "succeeded": Succeeded(),
    "no-effect": FailedNoEffect(),
    "call-again": FailedNoEffect(call_again=True),
}
RUN = "saga.Run"
SUMMARY = "saga.FanOutSummary"
"""What is stored in place of a run during an `each`. It has the run's `step` and `phase`."""
VERBS = {
    "saga.RunStep": "run",
    "saga.RunItem": "run",
    "saga.UndoStep": "undo",
    "saga.UndoItem": "undo",
}
"""For a run's commands, by their stored names."""


def run_of(instance: Instance) -> dict[str, Any]:
    """A transaction's state or its summary, or an empty dict for any other saga."""
    return instance.state if type_of(instance.state) in (RUN, SUMMARY) else {}


def is_undoing(run: dict[str, Any]) -> bool:
    return run.get("reason") is not None or bool(run.get("undoing"))


def is_winding_down(instance: Instance) -> bool:
    """Whether a run is cancelled or has failed. One from format 1 has that only in its state."""
    run = run_of(instance)
    return instance.winding_down or is_undoing(run) or bool(run.get("cancelled"))


def calls_again(record: Record, run: dict[str, Any]) -> bool:
    """Whether a decision's entry issued the uncertain call or undo again. `run` is from before."""
    verbs = {VERBS.get(type_of(command)) for command in record.commands}
    had_no_effect = type_of(record.input["decision"]) == "saga.FailedNoEffect"
    return had_no_effect and ("undo" if is_undoing(run) else "run") in verbs


def call_name(step: str, item: ItemName | None) -> str:
    if item is None:
        return step
    return f"{'call' if isinstance(item, str) else 'item'} {item} of {step}"


@frozen(kw_only=True)
class FanOutProgress:
    """How far an `each` or a `parallel` step has come with its calls, or with their undos."""

    total: int
    succeeded: int
    open: int
    """How many are queued, under way or unknown."""
    unknown: tuple[ItemName, ...]
    undoing: bool

    def __str__(self) -> str:
        unknown = len(self.unknown)
        counts = {"queued or under way": self.open - unknown, "unknown": unknown}
        done = f"{self.succeeded:,} of {self.total:,} {'undone' if self.undoing else 'done'}"
        return ", ".join([done, *(f"{count:,} {how}" for how, count in counts.items() if count)])


def progress_of(state: Any) -> FanOutProgress | None:
    """None unless the state is that of a run in a fan-out."""
    if type_of(state) == SUMMARY:
        return FanOutProgress(
            total=state["items"],
            succeeded=state["succeeded"],
            open=state["open"],
            unknown=tuple(state["unknown"]),
            undoing=is_undoing(state),
        )
    if type_of(state) != RUN or not (fan_out := state.get("fan_out")):
        return None
    items = fan_out["items"]
    return FanOutProgress(
        total=len(items),
        succeeded=sum(map(len, fan_out["outcomes"])),
        open=len(fan_out["open"]),
        unknown=tuple(items[it["position"]]["name"] for it in fan_out["open"] if it["doubt"]),
        undoing=is_undoing(state),
    )


@frozen(kw_only=True)
class UncertainCall:
    """A call whose outcome a run is waiting to learn."""

    step: str
    undo: bool
    key: str
    item: ItemName | None = None
    by_hand: bool = False
    """It has no undo, so no call was made under `key`. An operator must reverse it."""

    @property
    def name(self) -> str:
        return call_name(self.step, self.item)


def uncertain_calls(instance: Instance) -> list[UncertainCall]:
    """The calls that await a decision. A fan-out can have several, even while others go on."""
    run = run_of(instance)
    if not run or instance.troubles:
        return []
    undo = is_undoing(run)
    if progress := progress_of(run):
        return [
            UncertainCall(step=run["step"], undo=undo, key=item_key(run["key"], item), item=item)
            for item in progress.unknown
        ]
    is_unknown = run["phase"] == "unknown"
    return [UncertainCall(step=run["step"], undo=undo, key=run["key"])] if is_unknown else []


def calls_to_decide(reader: Reader, instance: Instance) -> list[UncertainCall]:
    """An instance's uncertain calls, with `by_hand` set on each that has no undo."""
    calls = uncertain_calls(instance)
    if not (calls and calls[0].undo):
        return calls
    allowed = reader.actions(instance.saga, instance.id) if calls[0].item is None else []
    if recorded := recorded_decisions(allowed):
        return [evolve(calls[0], by_hand=all(it.name != "no-effect" for it in recorded))]
    outline = outlines(reader.store)[instance.saga, instance.saga_version]
    steps = [step for step in outline.steps if step.name == instance.step]
    return [evolve(it, by_hand=not all(step.has_undo(it.item) for step in steps)) for it in calls]


def recorded_decisions(allowed: list[Action]) -> list[Action]:
    """Those that the saga itself gave when it parked the run."""
    return [it for it in allowed if it.name in DECISIONS and it not in UNRECORDED_DECISIONS]


def keys_to_check(
    reader: Reader, instance: Instance, calls: list[UncertainCall], limit: int
) -> list[tuple[str, str]]:
    """The first calls that an operator must look up, each with the key that it was made under."""
    found = []
    to_reverse: list[ItemName | None] = []
    for call in calls[:limit]:
        if not call.by_hand:
            found.append((f"the undo of {call.name}" if call.undo else call.name, call.key))
        elif call.item is None and (items := run_of(instance)["finished"][-1].get("items")):
            to_reverse += [item["name"] for item in items[:limit]]
        else:
            to_reverse.append(call.item)
    keys = _forward_keys(reader, instance, set(to_reverse)) if to_reverse else {}
    return found + [
        (f"{call_name(calls[0].step, item)}, to reverse", keys.get(item, "(see the timeline)"))
        for item in to_reverse
    ]


def _forward_keys(
    reader: Reader, instance: Instance, items: set[ItemName | None]
) -> dict[ItemName | None, str]:
    """The idempotency key of each item's call in the present step. A renamed step gives none."""
    keys = {}
    for record in reader.timeline(instance.saga, instance.id):
        for effect in record.effects:
            match effect:
                case Issue({"$type": "saga.RunStep" | "saga.RunItem", "step": instance.step}):
                    keys[effect.command.get("item")] = effect.request_id or ""
        if items <= keys.keys():
            break
    return keys
