"""Runs the trainer, and runs it again for as long as it stops with a chance of going on."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

from pipeline.errors import Failure, Stopped
from pipeline.runtime import command

MAX_QUICK_RESTARTS, QUICK_SECONDS = 30, 600
_PR_SET_PDEATHSIG = 1


def supervise(flags: list[str]) -> int:
    """Returns the exit status."""
    signalled = threading.Event()
    command.catch_stop_signals(lambda *_: signalled.set())
    quick_restarts = 0
    while quick_restarts < MAX_QUICK_RESTARTS:
        began = time.monotonic()
        status = _run(flags, signalled)
        if signalled.is_set() and -status in command.STOP_SIGNALS:  # Before it could catch one.
            return Stopped.exit_status
        if signalled.is_set() or status != Stopped.exit_status:
            return status if status >= 0 else 128 - status
        quick_restarts = quick_restarts + 1 if time.monotonic() - began < QUICK_SECONDS else 0
        print("Starting the trainer again.", file=sys.stderr, flush=True)
    print(f"Giving up after {quick_restarts} restarts in quick succession.", file=sys.stderr)
    return Failure.exit_status


def _run(flags: list[str], signalled: threading.Event) -> int:
    supervisor, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def stop_with_supervisor() -> None:
        # Linux sends this when the parent dies, however it dies. TensorFlow never swallows it.
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        prctl(_PR_SET_PDEATHSIG, signal.SIGUSR1)
        if os.getppid() != supervisor:
            os._exit(Stopped.exit_status)

    words = [sys.executable, "-m", "trainer.main", *flags]
    with subprocess.Popen(words, preexec_fn=stop_with_supervisor) as trainer:
        while trainer.poll() is None:
            if signalled.is_set():
                trainer.terminate()  # Again and again: TensorFlow may swallow one as it starts.
            with contextlib.suppress(subprocess.TimeoutExpired):
                trainer.wait(0.5)
    return trainer.returncode
