"""Spans and metrics, made from what a runner tells its observer.

Nothing about a trace is kept in memory. A span's parent is in the stored headers of its input,
which timers, commands and replies inherit, or else is derived from the instance's name and id.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import ClassVar
from weakref import WeakSet

from ..engine.observations import Observation
from ..model.errors import SagaError
from ..model.extras import needs_extra
from ..model.handlers import Context
from ..model.ids import digest
from ..model.moments import to_micros
from ..operations.reader import Reader
from ..operations.views import Stats, Status
from ..runtime.async_runner import AsyncRunner
from ..runtime.observe import log

with needs_extra("opentelemetry"):
    from opentelemetry import context as otel_context
    from opentelemetry import metrics, propagate, trace

__all__ = ["Telemetry", "trace_headers"]

_SCOPE = "occurrent_saga"
_CALLS = ("dispatched", "failed", "refused", "postponed")
_INPUTS = (
    "started",
    "applied",
    "timer_fired",
    "held",
    "unapplied",
    "waiting",
    "ignored",
    "late",
    "rejected",
)
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 300, 3600)
_GAUGES = {
    "saga.instances": ("{instance}", "Instances that are active, or parked for an operator."),
    "saga.backlog": ("{instance}", "Instances with commands to send."),
    "saga.overdue": ("{instance}", "Instances with a timer past its time."),
    "saga.waiting": ("{event}", "Events kept for a worker that has the saga."),
    "saga.held": ("{event}", "Events that wait for their instance's start, or a subscriber."),
    "saga.unapplied": ("{event}", "Early or late events that were never applied."),
}
"""The unit and description of each gauge."""


def trace_headers() -> dict[str, str]:
    """Headers for `publish` or `begin` that put all that follows in the current trace."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


class Telemetry:
    """An observer that makes spans and metrics. The providers default to the global ones.

    Each observation about an instance is a span named `<saga> <kind> <name>`. A call's span lasts
    until its outcome is stored, and the others are instants. Failed calls and parkings have the
    error status. The attributes are saga.name, saga.id, saga.kind, saga.subject, saga.input.id,
    saga.correlation_id, saga.attempt and error.type.

    An input with a `traceparent` header is in that trace, and links to its instance's own. Other
    inputs, parkings and audits are in the instance's own trace, whose id is derived from the saga
    and the instance's id, and which has no root span. `sample` is the share of those that is
    recorded, under a parent-based sampler.

    These metrics are labelled with saga.name, saga.kind, saga.subject and error.type:

    - saga.events counts events that were published, and duplicates.
    - saga.inputs counts events and timers that were given to instances.
    - saga.calls counts the calls of handlers.
    - saga.changes counts completions, parkings, withdrawals, operators' actions, and instances that
      were left for a newer release.
    - saga.call.duration is a histogram of the seconds from a call to storing its outcome.
    - saga.timer.lateness is a histogram of the seconds from a timer's due time to its firing.

    `watch` adds gauges.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        sample: float = 1.0,
    ) -> None:
        if not 0 <= sample <= 1:
            raise ValueError("sample must be from 0 to 1.")
        self._sample = sample
        self._tracer = trace.get_tracer(_SCOPE, tracer_provider=tracer_provider)
        self._meter_provider = meter_provider
        meter = metrics.get_meter(_SCOPE, meter_provider=meter_provider)
        count = meter.create_counter
        self._events = count("saga.events", "{event}", "Events published, or seen again.")
        self._inputs = count("saga.inputs", "{input}", "Events and timers given to instances.")
        self._calls = count("saga.calls", "{call}", "Calls of handlers.")
        self._changes = count(
            "saga.changes", "{change}", "Completions, withdrawals, parkings and audits."
        )
        time = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_SECONDS)
        self._lateness = time("saga.timer.lateness", "s", "From a timer's due time to its firing.")
        self._duration = time("saga.call.duration", "s", "From a call to storing its outcome.")

    def __call__(self, observation: Observation) -> None:
        labels = {"saga.kind": observation.kind, "saga.subject": observation.name}
        if observation.saga is None:
            return self._events.add(1, labels)
        labels["saga.name"] = observation.saga
        if observation.error:
            labels["error.type"] = observation.error
        if observation.kind in _CALLS:
            self._calls.add(1, labels)
        else:
            (self._inputs if observation.kind in _INPUTS else self._changes).add(1, labels)
        if observation.started:
            self._duration.record(_between(observation.started, observation.at), labels)
        if observation.kind == "timer_fired" and observation.metadata.time:
            self._lateness.record(_between(observation.metadata.time, observation.at), labels)
        if observation.saga_id is not None:  # An event whose key nobody holds has no instance.
            self._span(observation, observation.saga, observation.saga_id, labels)

    def _span(
        self, observation: Observation, saga: str, saga_id: str, labels: Mapping[str, str]
    ) -> None:
        own = self._own_trace(saga, saga_id)
        metadata = observation.metadata
        parent = _parent(metadata.headers, own)
        details = {
            "saga.id": saga_id,
            "saga.input.id": metadata.id,
            "saga.correlation_id": metadata.correlation_id,
            "saga.attempt": observation.attempt,
        }
        began = observation.started or observation.at
        span = self._tracer.start_span(
            f"{saga} {observation.kind} {observation.name}",
            parent,
            attributes={**labels, **{name: it for name, it in details.items() if it}},
            links=()
            if trace.get_current_span(parent) is own
            else [trace.Link(own.get_span_context())],
            start_time=to_micros(began) * 1000,
        )
        if observation.error:
            span.set_status(trace.StatusCode.ERROR, observation.error)
        span.end(to_micros(max(began, observation.at)) * 1000)

    def _own_trace(self, saga: str, saga_id: str) -> trace.Span:
        """The parent span of an instance's own trace.

        Its id and its sampling decision derive from the instance's name, so every process agrees.
        """
        id = int(digest("trace", saga, saga_id), 16)
        flags = trace.TraceFlags(id % 2**64 < self._sample * 2**64)
        return trace.NonRecordingSpan(trace.SpanContext(id, id >> 64, True, flags))

    @contextmanager
    def within(self, context: Context) -> Iterator[None]:
        """Put the spans that a handler makes in its command's trace."""
        own = self._own_trace(context.saga, context.saga_id)
        token = otel_context.attach(_parent(context.headers, own))
        try:
            yield
        finally:
            otel_context.detach(token)

    def watch(self, reader: Reader | AsyncRunner) -> None:
        """Export the counts of a runner's or a `Reader`'s store as gauges, by saga.name.

        They are saga.instances (by saga.status: active or parked), saga.backlog, saga.overdue,
        saga.waiting, saga.held and saga.unapplied, as in `Stats`.

        The counts of several stores are added, so watch each database only once. A store that
        cannot be read is left out, with a warning.
        """
        gauges = _Gauges.of(self._meter_provider)
        gauges.add(reader.sync if isinstance(reader, AsyncRunner) else reader)


class _Gauges:
    """The gauges of one meter provider.

    A provider keeps only the first callback of a gauge, so every `watch` call must share it.
    """

    _all: ClassVar[WeakSet["_Gauges"]] = WeakSet()

    @classmethod
    def of(cls, provider: metrics.MeterProvider | None) -> "_Gauges":
        """The gauges of a provider. None means the global one, which may be set later."""
        default = metrics.get_meter_provider()
        for gauges in cls._all:
            if (gauges._provider or default) is (provider or default):
                return gauges
        return cls(provider)

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        self._readers: dict[int, Reader] = {}
        """By the id of the store, so that one which is watched twice is counted once."""
        self._provider = provider
        self._unread: dict[str, list[metrics.Observation]] = {}
        self._sagas: set[str] = set()
        """Every saga counted so far. Each goes on reporting zero, so that its alerts end."""
        self._all.add(self)
        meter = metrics.get_meter(_SCOPE, meter_provider=provider)
        for name, (unit, description) in _GAUGES.items():
            meter.create_observable_gauge(name, [partial(self._read, name)], unit, description)

    def add(self, reader: Reader) -> None:
        self._readers[id(reader.store)] = reader

    def _read(self, name: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        if name not in self._unread:  # One count serves all the gauges.
            self._unread = self._measure(list(self._stats()))
        return self._unread.pop(name)

    def _stats(self) -> Iterator[Stats]:
        for reader in list(self._readers.values()):
            try:
                yield reader.stats()
            except SagaError as error:
                log.warning("The gauges leave out a store that cannot be read: %r", error)

    def _measure(self, stores: list[Stats]) -> dict[str, list[metrics.Observation]]:
        instances = Counter[tuple[str, Status]]()
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for stats in stores:
            totals["saga.backlog"].update(stats.backlog)
            totals["saga.overdue"].update(stats.overdue)
            totals["saga.waiting"].update(stats.waiting)
            totals["saga.held"].update(stats.held)
            totals["saga.unapplied"].update(stats.unapplied)
            for tally in stats.tallies:
                instances[tally.saga, tally.status] += tally.count
        counted = set[str]().union(*totals.values())
        self._sagas |= counted
        # A zero would be false of the sagas of a store that could not be read.
        all_were_read = len(stores) == len(self._readers)
        sagas = sorted(self._sagas if all_were_read else counted)
        point = metrics.Observation
        points = {
            name: [point(totals[name][saga], {"saga.name": saga}) for saga in sagas]
            for name in _GAUGES
            if name != "saga.instances"
        }
        points["saga.instances"] = [
            point(instances[saga, status], {"saga.name": saga, "saga.status": status.value})
            for saga in sagas
            for status in (Status.ACTIVE, Status.PARKED)
        ]
        return points


def _parent(headers: Mapping[str, str], otherwise: trace.Span) -> otel_context.Context:
    # From an empty context: the span that is current in this thread may be about anything.
    carried = propagate.extract(
        {name.lower(): it for name, it in headers.items()}, otel_context.Context()
    )
    if trace.get_current_span(carried).get_span_context().is_valid:
        return carried
    return trace.set_span_in_context(otherwise, carried)


def _between(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0)
