"""The terms on which a command is handled."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, ClassVar, Protocol
from uuid import UUID

from attrs import field, frozen
from msgspec import Struct
from returns.io import IO, IOResult, IOSuccess
from returns.maybe import Some
from returns.result import Failure, Result, Success
from returns.unsafe import unsafe_perform_io

from .effects import Issue
from .ids import digest, uuid7
from .inputs import NO_METADATA, Metadata
from .moments import LATEST, require_duration, to_micros

_WRAPPERS = (Success, Some, IO, IOResult)


@frozen(kw_only=True)
class Retry:
    """Up to `attempts` calls, with pauses that double from `first` up to `longest`.

    Each pause is up to a fifth shorter, so that commands that failed together are not retried
    together. The defaults keep trying for eight to ten hours.

    A crash uses no attempt. But once three workers have died with one command in hand, each further
    death during its call counts as one. So a handler that kills its process is parked at last.
    """

    attempts: int = 70
    first: timedelta = timedelta(seconds=1)
    longest: timedelta = timedelta(minutes=10)

    def __attrs_post_init__(self) -> None:
        if self.attempts < 1:
            raise ValueError("Retry needs attempts=1 or more.")
        require_duration(self.first, "Retry's first")
        require_duration(self.longest, "Retry's longest")

    def next_attempt(self, now: int, failures: int, seed: str) -> int:
        """When to try again. `seed` takes up to a fifth off, so that failures retry apart.

        Times are microseconds since 1970.
        """
        doubled = self.first.total_seconds() * 2.0 ** min(failures - 1, 64)
        jitter = 1 - int(digest(seed, failures)[:4], 16) / 0x10000 / 5
        pause = min(doubled, self.longest.total_seconds()) * jitter
        return min(now + round(pause * 10**6), LATEST)


MOST_PERMITS = 10_000
"""The largest `concurrency`, and the most calls of a `Rate`. A store has a row for each."""
_LONGEST_LIMIT_NAME = 100


def _require_count(count: object, what: str, advice: str = "") -> None:
    if type(count) is not int or not 1 <= count <= MOST_PERMITS:
        raise ValueError(
            f"{what} must be a whole number from 1 to {MOST_PERMITS:,}, not {count!r}.{advice}"
        )


def _require_limit_name(name: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_LIMIT_NAME):
        raise ValueError(
            f"A handler's limit_name must be 1 to {_LONGEST_LIMIT_NAME} printable characters, "
            f"not {name!r}."
        )


@frozen
class Rate:
    """A limit on a handler or step: at most `calls` begin in any period as long as `per`.

    It is measured by the workers' clocks. `calls` is at most 10,000, so for more, shorten `per`.
    """

    calls: int
    per: timedelta = timedelta(seconds=1)

    def __attrs_post_init__(self) -> None:
        _require_count(self.calls, "A rate's calls", " For more, give a shorter `per`.")
        if not require_duration(self.per, "A rate's per"):
            raise ValueError("A rate's per is zero. Give the time in which the calls may begin.")


@frozen
class RetryAfter:
    """Return this from a handler or step that had no effect, to be called again after `delay`.

    The idempotency key stays the same, and no attempt is used, even with `once=True`. A delay of
    under 10 ms counts as 10 ms.
    """

    delay: timedelta

    def __attrs_post_init__(self) -> None:
        require_duration(self.delay, "RetryAfter's delay")


class Options(Protocol):
    """What an `Issue` says besides its command."""

    @property
    def target(self) -> str | None: ...
    @property
    def request_id(self) -> str | None: ...
    @property
    def headers(self) -> Mapping[str, str] | None: ...


def command_id_of(saga: str, saga_id: str, cause: Metadata, index: int) -> str:
    """The same on every attempt and machine. `index` is its place among its cause's commands."""
    return digest(saga, saga_id, cause.source, cause.id, index)


class Context(Struct, frozen=True):
    """What a handler is told about its command. Pass `idempotency_key` on to the receiver.

    `saga` and `saga_id` name the instance, and `attempt` counts from 1.
    """

    saga: str
    saga_id: str
    attempt: int = 1
    # The properties are derived from these. They may hold secrets, so `repr` leaves them out.
    cause: Metadata = NO_METADATA
    index: int = 0
    issue: Options = Issue(None)

    _SHOWN: ClassVar[tuple[str, ...]] = "saga", "saga_id", "attempt"

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._SHOWN)
        return f"{type(self).__name__}({shown})"

    @property
    def command_id(self) -> str:
        """Identifies this command, whatever `request_id` it was given."""
        return command_id_of(self.saga, self.saga_id, self.cause, self.index)

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt, so that a receiver can ignore a repeat.

        It is the command's `Issue(request_id=)` if it has one, and otherwise `command_id`.
        """
        return self.issue.request_id or self.command_id

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers of the event that caused the command, with `Issue(headers=)` on top.

        Replies and timers inherit only the event's.
        """
        return {**self.cause.headers, **(self.issue.headers or {})}

    @property
    def target(self) -> str | None:
        """What the saga gave as `Issue(target=)`, such as a queue's name, or None."""
        return self.issue.target

    @property
    def causation_id(self) -> str:
        """The id of the input that issued the command. A reply's is the command's key."""
        return self.cause.id

    @property
    def correlation_id(self) -> str:
        """The event's correlation id, or else its id. Replies and timers inherit it."""
        return self.cause.correlation_id

    @property
    def derived_id(self) -> UUID:
        """An id for what the command creates: a UUIDv7 at the event's time, the same on a retry."""
        micros = to_micros(self.cause.time) if self.cause.time else 0
        return uuid7(micros, int(digest("derived", self.idempotency_key), 16))


@frozen(init=False)
class Reply:
    """A handler's events, or envelopes, to publish in the commit that completes its command.

    A handler may also call `publish`, but a crash can separate that from the completion. A `Signal`
    in a reply goes to the handler's own instance. Write `Reply(*events)` for several: a list, or an
    unread iterator, parks the instance.
    """

    events: tuple[Any, ...]

    def __init__(self, *events: object) -> None:
        object.__setattr__(self, "events", events)


def unwrapped(answer: object) -> object:
    """A handler's answer without its `Success`, `Some` or `IO`. An `IOFailure` is a `Failure`."""
    while isinstance(answer, _WRAPPERS):
        if isinstance(answer, IOResult):
            answer = result_of(answer)
        else:
            answer = unsafe_perform_io(answer) if isinstance(answer, IO) else answer.unwrap()
    return answer


def result_of(answer: IOResult[Any, Any]) -> Result[Any, Any]:
    if isinstance(answer, IOSuccess):
        return Success(unsafe_perform_io(answer.unwrap()))
    return Failure(unsafe_perform_io(answer.failure()))


@frozen
class InPlaceOf:
    """What an `interpret` gives to replace a handler's `answer` by a `reply`.

    If the answer holds an event, which would be lost, the instance is parked instead.
    """

    reply: Reply
    answer: object


class DuplicateRequest(Exception):
    """Return or raise this when the receiver already has the command. It counts as sent."""


@frozen(kw_only=True)
class Handler:
    """A handler function with its own terms. Use it wherever a plain handler would go.

    - `retry` and `time_limit` replace the runner's.
    - `once=True` is for a call that must never be repeated. The intent is stored first. An
      exception, a time limit or a crash then parks the instance.
    - `concurrency` and `rate` limit the calls over all the workers of a store. Workers share a
      limit if they give the handler a command class in common, and so do handlers with the same
      `limit_name`. A base class stands for each class that it covers. A call writes a small row for
      each: with 20 classes, one worker makes about a thousand limited calls a second.
    - `interpret(command, result)` turns what `fn` returned into a `Reply` or a `Failure`.

    A handler's `Success(x)`, `IOSuccess(x)` or `Some(x)` means `x`, and `IOFailure` means
    `Failure`. An answer with no meaning of its own counts as sent. Each call runs in its own copy
    of the context variables of whoever called `run_pending` or `start`.

    A plain handler cannot be stopped at its time limit. While 256 of its calls hang like that, its
    other commands wait, and use no attempts.
    """

    fn: Callable[[Any, Context], object] = field(kw_only=False)
    retry: Retry | None = None
    time_limit: timedelta | None = None
    once: bool = False
    concurrency: int | None = None
    rate: Rate | None = None
    limit_name: str | None = None
    interpret: Callable[[Any, Any], object] | None = None

    def __attrs_post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"A handler must be a function, not {type(self.fn).__name__}.")
        if self.time_limit is not None:
            require_duration(self.time_limit, "A handler's time_limit")
        if self.concurrency is not None:
            _require_count(self.concurrency, "A handler's concurrency")
        if not isinstance(self.rate, Rate | None):
            raise TypeError(f"A handler's rate must be a Rate(calls, per=...), not {self.rate!r}.")
        if self.limit_name is not None:
            _require_limit_name(self.limit_name)
            if not (self.concurrency or self.rate):
                raise ValueError("A handler with a limit_name needs concurrency= or rate=.")
