"""Letting a handler finish when Ctrl-C is pressed."""

from collections.abc import Callable
from signal import SIGINT, default_int_handler, getsignal, signal
from threading import get_ident, main_thread


class CtrlC:
    """Once deferred, the first Ctrl-C only calls `stop`. The second is raised at once."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop, self._deferring, self.pressed = stop, False, False
        if get_ident() == main_thread().ident and getsignal(SIGINT) is default_int_handler:
            self._deferring = True
            signal(SIGINT, self._note)

    def _note(self, *_: object) -> None:
        self.restore()
        self.pressed = True
        self._stop()

    def restore(self) -> None:
        if self._deferring:
            signal(SIGINT, default_int_handler)
