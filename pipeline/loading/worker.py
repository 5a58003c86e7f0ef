"""A process that makes the calls that `Workers` sends it. It never loads TensorFlow."""

import contextlib
import importlib
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from pipeline.errors import Failure
from pipeline.runtime import command, streams


def serve(connection: Connection) -> None:
    """It answers each call with its result and its error, or with nothing if both are None."""
    while True:
        function, *arguments = connection.recv()
        result = None
        error: Exception | None = None
        try:
            result = function(*arguments)
        except Failure as failure:
            error = failure
        except Exception:
            error = RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}")
        connection.send_bytes(pickle.dumps((result, error)) if result or error else b"")


def _leave_with_the_trainer() -> None:
    """Standard input closes however the trainer ends, which this sees even during a stuck read."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    # Schedulers signal every process, and the trainer must save.
    for number in command.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_with_the_trainer, daemon=True).start()
    streams.survive_closed_stderr()
    command.show_messages()
    importlib.import_module(sys.argv[2])
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)
