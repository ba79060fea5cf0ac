"""The rules by which sagas run, as one pure function: `step(saga, instance, input, now)`."""

from ..model.events import Event
from ..model.features import (
    Attention,
    ByKey,
    Entity,
    EventMemory,
    LateInputs,
    OwnHandlers,
    Routing,
    Summaries,
    Supervision,
)
from ..model.moments import to_micros
from .answers import raised, returned
from .change import Change, NeedHistory, Refusal
from .consequences import allowed_actions
from .correlation import Route, route
from .inputs import (
    AddressedArrived,
    Call,
    CallEnded,
    CallStarting,
    CancelRequest,
    DropHeld,
    Ending,
    EventArrived,
    EventRejected,
    ForwardHeld,
    HolderChanged,
    Input,
    KeyUnheld,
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
from .keys import Instances, holders, is_subscriber, take_keys, target_of
from .messages import Message, encode
from .registry import Registry, SagaVersions
from .step import step

__all__ = [
    "AddressedArrived",
    "Attention",
    "ByKey",
    "Call",
    "CallEnded",
    "CallStarting",
    "CancelRequest",
    "Change",
    "DropHeld",
    "Ending",
    "Entity",
    "Event",
    "EventArrived",
    "EventMemory",
    "EventRejected",
    "ForwardHeld",
    "HolderChanged",
    "Input",
    "InstanceState",
    "Instances",
    "JournalEntry",
    "KeyUnheld",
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
    "Summaries",
    "Supervision",
    "TimerDue",
    "Unstorable",
    "WorkerDied",
    "allowed_actions",
    "dump_instance",
    "encode",
    "holders",
    "is_subscriber",
    "load_instance",
    "raised",
    "read_entry",
    "returned",
    "route",
    "step",
    "take_keys",
    "target_of",
    "to_micros",
]
