"""A container's first process: python -m trainer.supervise TRAINER_FLAGS...

It runs the trainer, and runs it again when it stopped because of another worker. So a preemption
replaces only the pod that it hit, and the other pods keep their caches.
"""

import contextlib
import signal
import subprocess
import sys
import threading
import time

from pipeline.errors import Failure, Stopped

MAX_QUICK_RESTARTS, QUICK_SECONDS = 30, 600


def main(flags: list[str]) -> int:
    signalled = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: signalled.set())
    quick_restarts = 0
    while quick_restarts < MAX_QUICK_RESTARTS:
        began = time.monotonic()
        status = _run(flags, signalled)
        if signalled.is_set() and status == -signal.SIGTERM:  # Before it could catch the signal.
            return Stopped.exit_status
        if signalled.is_set() or status != Stopped.exit_status:
            return status if status >= 0 else 128 - status
        quick_restarts = quick_restarts + 1 if time.monotonic() - began < QUICK_SECONDS else 0
        print("Starting the trainer again.", file=sys.stderr, flush=True)
    print(f"Giving up after {quick_restarts} restarts in quick succession.", file=sys.stderr)
    return Failure.exit_status


def _run(flags: list[str], signalled: threading.Event) -> int:
    with subprocess.Popen([sys.executable, "-m", "trainer.main", *flags]) as trainer:
        while trainer.poll() is None:
            if signalled.is_set():
                trainer.terminate()  # Again and again: TensorFlow may swallow one as it starts.
            with contextlib.suppress(subprocess.TimeoutExpired):
                trainer.wait(0.5)
    return trainer.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
