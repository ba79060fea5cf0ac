"""Sagas as immutable values of pure functions, with a small durable runner."""

from .dsl.branches import END, NEXT, STAY, goto, on, timeout, when
from .dsl.conditions import all_of, any_of, event
from .dsl.core import saga
from .dsl.flow import FlowState, flow
from .dsl.received import Received
from .dsl.run import Phase, Run, RunStep, StepSucceeded, StepUndone, UndoStep
from .dsl.stateless import stateless
from .dsl.transaction import UndoContext, transaction
from .engine.inputs import Snapshot
from .engine.messages import Disposition
from .engine.observations import Observation
from .model.diagram import Diagram, diagram
from .model.effects import (
    CancelTimeout,
    Effect,
    Issue,
    Publish,
    StartTimeout,
    StartTimeoutAt,
    Transition,
    Withdraw,
)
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
from .model.features import Action
from .model.handlers import Context, DuplicateRequest, Handler, Rate, Reply, Retry, RetryAfter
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
from .operations.admin import Admin, MigrationReport
from .operations.reader import Reader
from .operations.release import Finding, Report, check_release
from .operations.views import (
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
from .runtime.async_runner import AsyncRunner
from .runtime.clock import Clock, ManualClock
from .runtime.runner import Runner
from .runtime.wheel import TimerWheel
from .stores import MemoryStore, SqliteStore, Store

__all__ = [
    "END",
    "NEXT",
    "STAY",
    "Action",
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
    "Publish",
    "Rate",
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
    "RetryAfter",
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
    "Withdraw",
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
