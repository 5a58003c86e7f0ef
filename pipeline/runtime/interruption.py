"""Ends a run from another thread, although its own may be blocked.

A command simply exits. In a user's program, the run's thread is woken, and raises the failure.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NoReturn

from pipeline.errors import Failure
from pipeline.runtime import command

_WAKING = signal.SIGURG  # Ignored by default, so one that comes late does no harm.


class Interruption:
    """`wakers` free the run's thread from the waits that a signal does not end."""

    def __init__(self, exits: bool = True) -> None:
        self.exits, self.wakers = exits, list[Callable[[Failure], None]]()
        self.failure: Failure | None = None
        self._thread, self._is_raised = threading.current_thread(), False

    def __call__(self, failure: Failure) -> NoReturn:
        """Another thread that calls this ends too."""
        if self.exits:
            command.leave(failure)
        self.failure = self.failure or failure
        if threading.current_thread() is self._thread:
            raise self.failure
        for wake in self.wakers:
            wake(self.failure)
        if self._thread is threading.main_thread():
            signal.pthread_kill(self._thread.ident or 0, _WAKING)
        raise SystemExit

    def check(self, *_: object) -> None:
        """In the run's thread. It raises only once, so that the run can tidy up."""
        if self.failure and not self._is_raised and threading.current_thread() is self._thread:
            self._is_raised = True
            raise _Interrupted


class _Interrupted(BaseException):
    """It passes every handler that would retry."""


_current: ContextVar[Interruption] = ContextVar("interruption")


def current() -> Interruption:
    return _current.get(None) or Interruption()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Around a run. Whatever it then raises, the interruption's failure is the true cause."""
    token = _current.set(own := Interruption(command.is_running()))
    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, token)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, _WAKING, signal.signal(_WAKING, own.check))
        try:
            yield
        except BaseException:
            if own.failure:
                raise own.failure from None
            raise
