"""Recently used instances, in two generations: when the young one is full, the old one goes."""

from ..stores.interface import Key
from .engine import Process

_GENERATION_BYTES = 12 * 2**20
_BYTES_PER_WRITE = 600


class Cache(dict[Key, Process | None]):
    """The dict itself is the young generation. A key that is in neither gives None."""

    def __init__(self) -> None:
        self._old: dict[Key, Process | None] = {}
        self._weight = 0

    def __missing__(self, key: Key) -> Process | None:
        return self._old.get(key)

    def keep(self, processes: list[Process], size: int) -> None:
        """`size` is roughly the bytes by which they have grown. Those that are done are let go."""
        share = size // (len(processes) or 1) + _BYTES_PER_WRITE
        for process in processes:
            if process.ledger.is_done():
                self.pop(process.key, None)
                self._old.pop(process.key, None)
            else:
                self[process.key] = process
                self._weight += share
                if self._weight > _GENERATION_BYTES:
                    self._turn_over()

    def _turn_over(self) -> None:
        # A few with long histories stay, as reading those again would cost the most.
        long = [
            (key, it)
            for key, it in self._old.items()
            if it and it.ledger.heard > 1000 and key not in self
        ]
        self._old, self._weight = {**dict(long[-64:]), **self}, 0
        self.clear()
