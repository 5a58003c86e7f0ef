"""A process that fills batches in shared memory. `Workers` starts it, without TensorFlow."""

import contextlib
import functools
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from pipeline.errors import Failure
from pipeline.loading import batches, shared
from pipeline.loading.render import Renderer
from pipeline.runtime import command, streams


class _Reporting(Renderer):
    """Only the trainer sees all unreadable images, so it does the counting."""

    found: list[tuple[str, str]]

    def skip(self, name: str, reason: str) -> None:
        self.found.append((name, reason))


@functools.cache
def _job(memory: int, description: bytes) -> tuple[_Reporting, batches.Form]:
    parcel, form = pickle.loads(description)
    split, settings = shared.unpack(memory, parcel)
    return _Reporting(split, settings, []), form


def serve(connection: Connection, memory: int) -> None:
    """It answers each task with its unreadable images and its error, or else with nothing."""
    while True:
        description, offset, start, stop = connection.recv()
        renderer, form = _job(memory, description)
        renderer.found = []
        error: Exception | None = None
        try:
            block = shared.block_at(memory, shared.Place(offset, form.bytes))
            batches.fill(renderer, form, block, slice(start, stop))
        except Failure as failure:
            error = failure
        except Exception:
            error = RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}")
        connection.send_bytes(
            pickle.dumps((renderer.found, error)) if error or renderer.found else b""
        )


def _leave_with_the_trainer() -> None:
    """Standard input closes however the trainer ends, which this sees even during a stuck read."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    for (
        number
    ) in command.STOP_SIGNALS:  # Schedulers signal every process, and the trainer must save.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_with_the_trainer, daemon=True).start()
    streams.survive_closed_stderr()
    command.show_messages()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
    os._exit(0)
