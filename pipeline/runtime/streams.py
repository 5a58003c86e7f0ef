"""Standard error that may be closed: losing a terminal or a pipe must not end the work."""

import contextlib
import os
import sys
import threading
from typing import Any, TextIO, cast

from tqdm import tqdm

# Its own lock is a named semaphore, which takes a process to watch it and leaks at a quick exit.
tqdm.set_lock(threading.RLock())


class _Tolerant:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:  # tqdm fits its bar only to what equals sys.stderr.
        return other is self or other == self._stream


def stderr() -> TextIO:
    """Standard error, which drops what it can no longer write."""
    return cast(TextIO, _Tolerant(sys.stderr))


def counting(total: int, unit: str, hidden: bool = False) -> tqdm:
    """A bar for work that may take a while, on a terminal only."""
    return tqdm(total=total, unit=f" {unit}", delay=2, disable=hidden or None, leave=False)


def survive_closed_stderr() -> None:
    """For a whole process, which may also have been started without standard error."""
    if sys.stderr is None:
        # Or the next file to be opened would get descriptor 2, and TensorFlow's messages with it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    sys.stderr = stderr()
