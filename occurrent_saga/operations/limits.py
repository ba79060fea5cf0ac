"""The limits on each kind of call, as the sagas' editions record them, and how much is used."""

from datetime import timedelta

from attrs import frozen

from ..model.moments import MICROSECOND, to_micros
from ..runtime.permits import Limit
from ..stores.values import LIMITS, Queue
from .editions import descriptions
from .reader import Reader


@frozen(kw_only=True)
class LimitUse:
    calls: int
    per: timedelta | None
    """None for a limit on concurrency."""
    used: int

    @property
    def is_reached(self) -> bool:
        return self.used == self.calls


def limits_on(reader: Reader, saga: str, kind: str) -> list[LimitUse]:
    """The limits on a kind of call.

    One limit may have a set of permits for each of several command classes. The fullest set counts.
    """
    recorded = (it.get("limits", {}).get(kind) for it in reversed(descriptions(reader.store, saga)))
    used: dict[tuple[int, int], int] = {}
    for name, size, period in next((it for it in recorded if it is not None), ()):
        limit = Limit(Queue(LIMITS, name, period > 0), size, period)
        used[size, period] = max(used.get((size, period), 0), _permits_in_use(reader, limit))
    return [
        LimitUse(calls=size, per=period * MICROSECOND if period else None, used=count)
        for (size, period), count in used.items()
    ]


def _permits_in_use(reader: Reader, limit: Limit) -> int:
    free_by = limit.last_used_by(to_micros(reader.clock.now()))
    workers = reader.store.live_workers()
    permits = reader.store.load([limit.key(number) for number in range(limit.size)])
    return sum(row.owner in workers or (row.ready or 0) > free_by for row in permits)
