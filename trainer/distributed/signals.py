"""Puts off SIGTERM, Ctrl-C and the other stop signals until the loop can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from pipeline.errors import Stopped
from pipeline.runtime import command, interruption


@contextlib.contextmanager
def deferred(requested: threading.Event) -> Iterator[None]:
    """Lets a signal only set an event. A second Ctrl-C does not wait."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            interruption.current()(Stopped("Stopped without saving. The last checkpoint is kept."))
        received.append(number)
        requested.set()

    is_main = threading.current_thread() is threading.main_thread()
    previous = command.catch_stop_signals(handle) if is_main else {}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
