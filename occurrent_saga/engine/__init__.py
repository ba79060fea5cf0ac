"""The rules by which sagas run, as one pure function: `step(saga, instance, input, now)`."""

from ..model.events import Event
from ..model.features import (
    Attention,
    Entity,
    EventMemory,
    LateInputs,
    OwnHandlers,
    Routing,
    Supervision,
)
from ..model.moments import to_micros
from .answers import raised, returned
from .change import Change, NeedHistory, Refusal
from .correlation import Route, route
from .inputs import (
    Call,
    CallEnded,
    CallStarting,
    CancelRequest,
    Ending,
    EventArrived,
    EventRejected,
    Input,
    MigrateRequest,
    Proceed,
    ResolveRequest,
    RetryRequest,
    SkipRequest,
    TimerDue,
    Unstorable,
    WorkerDied,
)
from .instance import InstanceState, dump_instance, load_instance
from .journal import JournalEntry, StoredEntry, read_entry
from .messages import Message, encode
from .registry import Registry, SagaVersions
from .requests import allowed_actions
from .step import step

__all__ = [
    "Attention",
    "Call",
    "CallEnded",
    "CallStarting",
    "CancelRequest",
    "Change",
    "Ending",
    "Entity",
    "Event",
    "EventArrived",
    "EventMemory",
    "EventRejected",
    "Input",
    "InstanceState",
    "JournalEntry",
    "LateInputs",
    "Message",
    "MigrateRequest",
    "NeedHistory",
    "OwnHandlers",
    "Proceed",
    "Refusal",
    "Registry",
    "ResolveRequest",
    "RetryRequest",
    "Route",
    "Routing",
    "SagaVersions",
    "SkipRequest",
    "StoredEntry",
    "Supervision",
    "TimerDue",
    "Unstorable",
    "WorkerDied",
    "allowed_actions",
    "dump_instance",
    "encode",
    "load_instance",
    "raised",
    "read_entry",
    "returned",
    "route",
    "step",
    "to_micros",
]
