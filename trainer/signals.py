"""Puts off SIGTERM and Ctrl-C until the loop can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from pipeline import command
from pipeline.errors import Stopped


@contextlib.contextmanager
def deferred() -> Iterator[threading.Event]:
    """Yields an event that a signal sets. A second Ctrl-C does not wait."""
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            command.leave(Stopped("Stopped without saving. The last checkpoint is kept."))
        requested.set()

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
