"""Sagas as immutable values of pure functions, with a small durable runner.

- Build one with `flow`, `transaction`, `saga` or `stateless`.
- Test it with `scenario` and `explore`, from `occurrent_saga.testing`.
- Run it with a `Runner` or an `AsyncRunner`, on a `SqliteStore` or a `PostgresStore`.
- Repair an instance that is stuck with `Admin`.
"""

from typing import TYPE_CHECKING

from .dsl.branches import END, NEXT, STAY, goto, on, timeout, when
from .dsl.conditions import all_of, any_of, event
from .dsl.flow import flow
from .dsl.machine import FlowState
from .dsl.received import Received
from .engine.inputs import Snapshot
from .engine.messages import Disposition
from .engine.observations import Observation
from .model.effects import (
    CancelTimeout,
    Effect,
    Issue,
    Publish,
    Rejection,
    Spawn,
    StartTimeout,
    StartTimeoutAt,
    Subscribe,
    Transition,
    Unsubscribe,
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
from .model.extras import lazy_exports
from .model.features import Action
from .model.handlers import Context, DuplicateRequest, Handler, Rate, Reply, Retry, RetryAfter
from .model.inputs import (
    Begun,
    CancelRequested,
    ChildEnded,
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
from .operations.held import HeldEvent
from .operations.reader import Reader
from .operations.release import Finding, Report, check_release
from .operations.views import (
    Audit,
    Delivery,
    Instance,
    Outcome,
    Receipt,
    Record,
    Stats,
    Status,
    Tally,
    Totals,
    Trouble,
)
from .runtime.clock import Clock, ManualClock
from .runtime.runner import Runner
from .runtime.wheel import TimerWheel
from .stores import MemoryStore, SqliteStore, Store

# These are slow to import, and many programs need only some. So each is loaded when asked for.
if TYPE_CHECKING:
    from .dsl.calls import UndoContext, call
    from .dsl.core import saga
    from .dsl.run import (
        ItemSucceeded,
        ItemUndone,
        Phase,
        Run,
        RunItem,
        RunStep,
        StepSucceeded,
        StepUndone,
        UndoItem,
        UndoStep,
    )
    from .dsl.stateless import stateless
    from .dsl.transaction import transaction
    from .model.diagram import Diagram, diagram
    from .operations.admin import Admin, MigrationReport
    from .runtime.async_runner import AsyncRunner
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            ".dsl.calls": ("UndoContext", "call"),
            ".dsl.core": ("saga",),
            ".dsl.run": (
                "ItemSucceeded",
                "ItemUndone",
                "Phase",
                "Run",
                "RunItem",
                "RunStep",
                "StepSucceeded",
                "StepUndone",
                "UndoItem",
                "UndoStep",
            ),
            ".dsl.stateless": ("stateless",),
            ".dsl.transaction": ("transaction",),
            ".model.diagram": ("Diagram", "diagram"),
            ".operations.admin": ("Admin", "MigrationReport"),
            ".runtime.async_runner": ("AsyncRunner",),
        },
    )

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
    "ChildEnded",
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
    "HeldEvent",
    "Instance",
    "Issue",
    "ItemSucceeded",
    "ItemUndone",
    "ManualClock",
    "MemoryStore",
    "Metadata",
    "MigrationReport",
    "Observation",
    "Outcome",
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
    "Rejection",
    "ReleaseError",
    "Reply",
    "Report",
    "Resolved",
    "Retry",
    "RetryAfter",
    "RetryRequested",
    "Run",
    "RunItem",
    "RunStep",
    "Runner",
    "Saga",
    "SagaError",
    "Signal",
    "Snapshot",
    "Spawn",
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
    "Subscribe",
    "Succeeded",
    "Tally",
    "Timeout",
    "TimerWheel",
    "Totals",
    "Transition",
    "Trouble",
    "Uncertainty",
    "UndoContext",
    "UndoItem",
    "UndoStep",
    "UnreadableError",
    "Unresolved",
    "Unsubscribe",
    "Withdraw",
    "all_of",
    "any_of",
    "call",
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
