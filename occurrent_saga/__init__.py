"""Sagas as immutable values of pure functions, with a small durable runner."""

from .dsl.branches import END, NEXT, STAY, goto, on, timeout, when
from .dsl.conditions import all_of, any_of, event
from .dsl.core import saga
from .dsl.flow import FlowState, flow
from .dsl.received import Received
from .dsl.run import Phase, Run, RunStep, StepSucceeded, StepUndone, UndoStep
from .dsl.stateless import stateless
from .dsl.transaction import UndoContext, transaction
from .model.diagram import Diagram, diagram
from .model.effects import CancelTimeout, Effect, Issue, StartTimeout, StartTimeoutAt, Transition
from .model.errors import (
    ConflictError,
    DefinitionError,
    EncodingError,
    ParkedError,
    ReactionError,
    ReleaseError,
    SagaError,
    StoreError,
    UnreadableError,
)
from .model.handlers import Context, DuplicateRequest, Handler, Reply, Retry
from .model.inputs import (
    Begun,
    CancelRequested,
    CommandFailed,
    Decision,
    Direction,
    Envelope,
    FailedNoEffect,
    Metadata,
    Resolved,
    RetryRequested,
    Signal,
    Succeeded,
    Timeout,
    Uncertainty,
    Unresolved,
)
from .model.outline import BranchOutline, Outline, StepOutline
from .model.saga import Saga
from .model.storage import Codec, stored
from .runtime.admin import Admin
from .runtime.async_runner import AsyncRunner
from .runtime.clock import Clock, ManualClock
from .runtime.messages import Disposition
from .runtime.migration import MigrationReport, Snapshot
from .runtime.observe import Observation
from .runtime.reader import Reader
from .runtime.release import Finding, Report, check_release
from .runtime.runner import Runner
from .runtime.views import (
    Audit,
    Delivery,
    Instance,
    Receipt,
    Record,
    Stats,
    Status,
    Tally,
    Totals,
    Trouble,
)
from .runtime.wheel import TimerWheel
from .stores import MemoryStore, SqliteStore, Store

__all__ = [
    "END",
    "NEXT",
    "STAY",
    "Admin",
    "AsyncRunner",
    "Audit",
    "Begun",
    "BranchOutline",
    "CancelRequested",
    "CancelTimeout",
    "Clock",
    "Codec",
    "CommandFailed",
    "ConflictError",
    "Context",
    "Decision",
    "DefinitionError",
    "Delivery",
    "Diagram",
    "Direction",
    "Disposition",
    "DuplicateRequest",
    "Effect",
    "EncodingError",
    "Envelope",
    "FailedNoEffect",
    "Finding",
    "FlowState",
    "Handler",
    "Instance",
    "Issue",
    "ManualClock",
    "MemoryStore",
    "Metadata",
    "MigrationReport",
    "Observation",
    "Outline",
    "ParkedError",
    "Phase",
    "ReactionError",
    "Reader",
    "Receipt",
    "Received",
    "Record",
    "ReleaseError",
    "Reply",
    "Report",
    "Resolved",
    "Retry",
    "RetryRequested",
    "Run",
    "RunStep",
    "Runner",
    "Saga",
    "SagaError",
    "Signal",
    "Snapshot",
    "SqliteStore",
    "StartTimeout",
    "StartTimeoutAt",
    "Stats",
    "Status",
    "StepOutline",
    "StepSucceeded",
    "StepUndone",
    "Store",
    "StoreError",
    "Succeeded",
    "Tally",
    "Timeout",
    "TimerWheel",
    "Totals",
    "Transition",
    "Trouble",
    "Uncertainty",
    "UndoContext",
    "UndoStep",
    "UnreadableError",
    "Unresolved",
    "all_of",
    "any_of",
    "check_release",
    "diagram",
    "event",
    "flow",
    "goto",
    "on",
    "saga",
    "stateless",
    "stored",
    "timeout",
    "transaction",
    "when",
]
