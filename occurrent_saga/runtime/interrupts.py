"""Letting a handler finish when Ctrl-C is pressed."""

from collections.abc import Callable
from signal import SIGINT, default_int_handler, getsignal, signal
from threading import get_ident, main_thread


class CtrlC:
    """Once deferred, the first Ctrl-C only calls `stop`. The second is raised at once."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        self._deferring = False
        self.pressed = False

    def defer(self) -> None:
        """Does nothing if the program has a handler of its own, or outside the main thread."""
        if self._deferring or self.pressed or get_ident() != main_thread().ident:
            return
        if getsignal(SIGINT) is default_int_handler:
            self._deferring = True
            signal(SIGINT, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.restore()
        self.pressed = True
        self._stop()

    def restore(self) -> None:
        if self._deferring:
            signal(SIGINT, default_int_handler)
            self._deferring = False
