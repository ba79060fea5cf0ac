"""Interrupts: exceptions that a signal handler raises in the main thread, at any moment."""

import gc
import signal
from contextlib import contextmanager
from time import perf_counter


class JobTimeout(TimeoutError):
    """As a job queue raises. Being an `Exception`, it is easily taken for a saga's own error."""


class Shutdown(BaseException):
    """Like `KeyboardInterrupt`, which would end a test session if it got out."""


INTERRUPTS = (JobTimeout, Shutdown)


class Alarm:
    """It takes over SIGALRM, so under pytest-timeout a test needs `method="thread"`."""

    def __init__(self):
        self.interrupts = 0
        self._seconds = {}
        self._error = None

    def __enter__(self):
        self._before = signal.signal(signal.SIGALRM, self._ring)
        return self

    def __exit__(self, *_):
        signal.signal(signal.SIGALRM, self._before)

    def _ring(self, *_):
        if self._error:  # A signal can arrive a little after its timer was stopped.
            raise self._error()

    def call(self, name, action, share, error):
        """Raise `error` after that `share` of the time that `name` takes. False if it got out."""
        usual = self._seconds.get(name, 0.001)
        gc.disable()  # Python swallows an exception in another library's finaliser.
        began = perf_counter()
        try:
            try:
                self._error = error
                signal.setitimer(signal.ITIMER_REAL, max(share * usual, 1e-6))
                action()
            finally:
                self._error = None
        except INTERRUPTS:
            self._error = None
            self.interrupts += 1
            self._seconds[name] = 1.1 * usual
            return False
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            gc.enable()
        self._seconds[name] = perf_counter() - began
        return True

    def at_random(self, name, action, chance):
        return self.call(name, action, chance.uniform(0, 2), chance.choice(INTERRUPTS))

    @contextmanager
    def elsewhere(self):
        """For work that stands for another process's, which this one's signals cannot reach."""
        error, self._error = self._error, None
        try:
            yield
        finally:
            self._error = error
