"""Running one input through the saga, and taking on its new state and its effects.

`decide` and `prepare` change nothing that is stored, so if they raise, the input is not applied at
all. `enact` cannot fail.
"""

from collections.abc import Sequence
from functools import lru_cache, partial

from msgspec import Raw
from msgspec.structs import replace
from returns.result import Failure

from ..model.effects import Transition
from ..model.features import Attention
from ..model.storage import stored_name
from .change import Change, Prepared, observe, stored_entry, update
from .children import CANCELLED, at_the_end, result_of, with_spawns
from .departures import ALONG_WITH_AN_INPUT
from .effects import take_on
from .faults import failure_text
from .instance import EMPTY, InstanceState, Requirements
from .journal import ABSENT, UNREAD, Applied, Outgoing
from .lanes import withdraw, without_waits
from .messages import Message
from .reading import origin, state_of, value_of, with_events
from .registry import CompiledSaga
from .subscriptions import resubscribed, topics_of

_shared_requirements = lru_cache(maxsize=1024)(Requirements)


def decide(change: Change, compiled: CompiledSaga, message: Message) -> Transition:
    """The saga's answer to an input."""
    saga = compiled.saga
    if not change.instance.requirements.version:
        return saga.on_start(message.value, message.metadata, True)
    state = change.instance.state
    if state is UNREAD:
        state = state_of(change, compiled)
    value = message.value
    if (unknown := change.instance.unknown_fields) is not None:
        value = value_of(change, message.event, message.logged, unknown)
    react = saga.late.react if saga.late and change.instance.progress.ended else saga.on_input
    if saga.memory and saga.memory.events(state).missing:
        answer = partial(react, state, value, message.metadata, True)
        return with_events(change, compiled, state, answer)
    return react(state, value, message.metadata, True)


def prepare(
    change: Change,
    compiled: CompiledSaga,
    transition: Transition,
    cause: Message,
    timer: str | None = None,
    kind: type[Applied] = Applied,
) -> Prepared:
    """`timer` is the one whose firing is the cause."""
    saga = compiled.saga
    before = change.instance
    state = transition.state
    unknown = before.unknown_fields
    summary = None
    if saga.memory:
        saved = saga.memory.detach(state)
        text = compiled.shared_text(saved)
    else:
        if saga.summaries and kind is Applied and before.state is not UNREAD and not unknown:
            summary = saga.summaries.summarise(before.state, cause.value, state)
        saved = summary or state
        text = compiled.serializer.write(saved, copy=False)[0]
    if unknown:
        unknown.inherit(None if saga.memory else before.state, saved)
        text = compiled.serializer.restored(saved, unknown)
    step = saga.step_of(state)
    published: list[Message] = []
    withdrawn: list[Outgoing] = []
    effects, commands, progress, command_types, has_links = take_on(
        change, compiled, transition, cause, timer, kind, published, withdrawn
    )
    position = before.version + 1
    subscriptions: Sequence[str] = ()
    if progress.subscriptions or has_links:
        progress, subscriptions = resubscribed(change, saga, progress, effects)
    if has_links:
        spawns = [effect.spawn for effect in effects if effect.spawn]
        progress, messages = with_spawns(change, progress, spawns, cause.metadata)
        published += messages
    failure = None
    has_result = saga.result or progress.parent or progress.children
    if has_result and progress.ended and not before.progress.ended:
        result = result_of(change, compiled, state)
        if isinstance(result, Failure):
            progress = replace(progress, failed=True)
            if not progress.cancelled:
                as_text = partial(failure_text, result.failure())
                failure = with_events(change, compiled, state, as_text)
        if progress.parent or progress.children:
            progress, messages = at_the_end(change, progress, result, cause.metadata)
            published += messages
    if saga.summaries:
        snapshot = progress.snapshot if summary else position
        progress = replace(progress, snapshot=snapshot, summarised=summary is not None)
    attention = None
    if supervision := saga.supervision:
        attention = supervision.attention(state)
        if supervision.is_winding_down(state) != progress.winding_down:
            progress = replace(progress, winding_down=not progress.winding_down)
            if progress.winding_down and before.progress.lanes:
                progress = without_waits(progress, before.progress.lanes)

    taken = transition.branch
    branch = (taken.position, taken.label) if taken and taken.step else None
    entry = kind(change.now, ABSENT, None, cause.call, effects, Raw(text), step, timer, branch)
    if summary or position == progress.run_start:
        entry = replace(entry, run=0 if summary else progress.run, summary=summary is not None)
    if failure is not None:
        entry = replace(entry, failure=failure)
    if len(progress.departures) >= ALONG_WITH_AN_INPUT:
        entry = replace(entry, departures=progress.departures)
        progress = replace(progress, departures=())
    needed = before.requirements
    requirements = _shared_requirements(
        compiled.version,
        needed.fingerprint if needed.version == compiled.version else compiled.fingerprint,
        needed.edition if needed.edition > change.saga.edition else change.saga.edition,
        stored_name(type(saved)),
        (progress.timer_names or tuple(progress.timers)) if progress.timers else (),
        command_types,
        topics_of(progress) if progress.subscriptions else (),
    )
    if unknown:
        progress = replace(progress, has_unknown_fields=True)
    if unknown or progress.ended:
        state, unknown = UNREAD, None
    after = InstanceState(
        before.id,
        position,
        step or "",
        text,
        progress,
        requirements,
        before.needs,
        before.held,
        state,
        unknown,
        before.earlier if summary else None,
    )
    stored = stored_entry(position, entry, cause.event, cause.logged, commands)
    return Prepared(
        after, stored, transition, cause, attention, published, withdrawn, subscriptions
    )


def end(change: Change) -> None:
    """End it in whatever state it is, without timers or children. Its commands still leave."""
    progress = change.instance.progress
    cancelled = progress.cancelled or not progress.ended
    progress = replace(progress, ended=True, cancelled=cancelled, timers=EMPTY, has_early=False)
    if progress.subscriptions:
        version = change.instance.requirements.version
        saga = change.saga.or_latest(version).saga
        progress, change.subscriptions = resubscribed(change, saga, progress, ())
    if progress.children or (progress.parent and not progress.reported):
        progress, messages = at_the_end(change, progress, CANCELLED, origin(change))
        change.replies = [*change.replies, *messages]
    needed = replace(change.instance.requirements, topics=topics_of(progress))
    change.instance = replace(change.instance, progress=progress, requirements=needed)


def enact(change: Change, compiled: CompiledSaga, prepared: Prepared) -> None:
    change.instance = prepared.instance
    change.entries.append(prepared.entry)
    change.applied += (prepared,)
    if prepared.published:
        change.replies = [*change.replies, *prepared.published]
    if prepared.subscriptions:
        change.subscriptions = [*change.subscriptions, *prepared.subscriptions]
    if prepared.withdrawn:
        withdraw(change, prepared.withdrawn, prepared.entry.position)
    progress = prepared.instance.progress
    if prepared.attention or progress.attention or progress.doubt:
        _note_attention(change, compiled, prepared.attention)


def _note_attention(change: Change, compiled: CompiledSaga, attention: Attention | None) -> None:
    progress = change.instance.progress
    if attention is None or not attention.parks:
        doubt = attention.reason if attention else None
        update(change, doubt=doubt, attention=None, actions=(), reconcile_at=None)
        return
    if attention.reason != progress.attention:
        if not (progress.attention and progress.other_doubts):  # Those others are no younger.
            update(change, uncertain_since=change.now, under_way_at=0)
        observe(change, "parked", f"step {change.instance.step!r}", error="it needs a decision")
    update(
        change, doubt=None, attention=attention.reason, actions=attention.actions, reconcile_at=None
    )
    supervision = compiled.saga.supervision
    if supervision and supervision.reconciler:
        key = attention.uncertainties[0].idempotency_key
        others = len(attention.uncertainties) - 1
        if (key, others) != (progress.uncertain_key, progress.other_doubts):
            update(change, uncertain_key=key, other_doubts=others, reconciled=0)
        plan_reconciling(change)


def plan_reconciling(change: Change) -> None:
    """The reconciler is first asked about each call at once, and then as retries are made."""
    progress = change.instance.progress
    asked = progress.reconciled // (progress.other_doubts + 1)
    retry = change.saga.retry
    at = None
    if asked < retry.attempts:
        at = retry.next_attempt(change.now, asked, change.instance.id) if asked else change.now
    update(change, reconcile_at=at)
