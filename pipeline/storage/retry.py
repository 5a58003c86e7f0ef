"""Waits out the passing faults of a disk, such as a network mount that is briefly away."""

import errno
import logging
import time
from collections.abc import Callable

from pipeline.errors import ReadFailure
from pipeline.runtime.text import printable

log = logging.getLogger(__name__)

SECONDS = 30.0
PAUSE_SECONDS = 0.25


def raise_if_disk_fault(error: BaseException) -> None:
    """For the handler of a parser's errors, among which those of the disk are not damage.

    A damaged file can make a parser seek before its start, which is EINVAL.
    """
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        raise error


class Retry:
    """Repeats reads that raise OSError. Once one has failed for `seconds`, no other waits again.

    Threads share one, so that a fault is reported once and all of them give up together.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = SECONDS if seconds is None else seconds
        self._given_up, self._quiet_until = False, 0.0

    def __call__[T](self, read: Callable[..., T], *arguments: object) -> T:
        """The result of `read`, or ReadFailure with the last OSError as its cause."""
        deadline = None
        while True:
            try:
                return read(*arguments)
            except OSError as error:
                now, name = time.monotonic(), printable(str(error.filename or "the data"))
                problem = f"Cannot read {name}: {error.strerror or error}."
                deadline = deadline or now + self.seconds
                if self._given_up or now >= deadline:
                    self._given_up = True
                    raise ReadFailure(f"{problem} Restore it, and start again.") from error
                if now >= self._quiet_until:
                    self._quiet_until = deadline
                    log.warning("%s Trying again for up to %g s.", problem, self.seconds)
            time.sleep(PAUSE_SECONDS)
