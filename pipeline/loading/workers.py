"""The processes that decode and augment, so that the trainer does no Python work for each image.

They are started as commands. `multiprocessing` would run the user's script again in each, or fork
a process in which TensorFlow's threads hold locks.
"""

import logging
import multiprocessing
import os
import pickle
import queue
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from pipeline.errors import Stopped
from pipeline.loading import shared
from pipeline.runtime import machine

log = logging.getLogger(__name__)

ATTEMPTS = 3  # Of one task, whose worker dies each time.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def usual_count() -> int:
    """A worker for each core, but on a large machine an eighth of them are left to the trainer."""
    return machine.cores() - machine.cores() // 8


class _Process:
    def __init__(self, module: str, memory: int) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        descriptors = theirs.fileno(), memory
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "pipeline.loading.worker",
                    str(descriptors[0]),
                    module,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the trainer.
            )

    def end(self) -> int:
        self.process.kill()
        self.process.communicate()
        return self.process.returncode


class Workers:
    """A pool that several loaders may share. It starts when it is first needed, and is a context.

    `count` is `--loader_workers`, or negative for as many as suit the machine and the work.
    Each loads `module` as it starts.
    """

    def __init__(self, count: int = -1, module: str = "pipeline.loading.batches") -> None:
        self._module = module
        self.is_chosen, self.count = count >= 0, count if count >= 0 else usual_count()
        self.processes: list[_Process] = []
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(max(self.count, 1), "worker")
        self._lock, self._is_closed = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
            for own in self.processes:
                own.process.kill()
        self._threads.shutdown(cancel_futures=True)
        if self.processes:
            self.memory.close()
        for own in self.processes:
            own.end()
            own.connection.close()

    def start(self) -> None:
        """Returns at once. The workers load their libraries while the trainer builds its model."""
        with self._lock:
            if not self.processes:
                # Each worker and each block takes descriptors, and the usual limit is only 1,024.
                soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
                self.memory = shared.Memory()
            for number in range(len(self.processes), self.count):
                self.processes.append(_Process(self._module, self.memory.descriptor))
                self._idle.put(number)

    def submit[R](self, work: Callable[..., R], *arguments: object) -> Future[R]:
        """Runs `work` on one of as many threads as there are workers. It may `call` one."""
        return self._threads.submit(work, *arguments)

    def call[R](self, function: Callable[..., R], *arguments: object) -> R | None:
        """What a function returns in a worker, or None for anything false."""
        number = self._idle.get()
        try:
            answer = self._ask(number, (function, *arguments))
        finally:
            self._idle.put(number)
        result, error = pickle.loads(answer) if answer else (None, None)
        if error:
            raise error
        return result

    def _ask(self, number: int, task: tuple) -> bytes:
        for _ in range(ATTEMPTS):
            own = self.processes[number]
            try:
                own.connection.send_bytes(pickle.dumps(task))
                return own.connection.recv_bytes()
            except EOFError, OSError:
                with self._lock:
                    if self._is_closed:
                        raise Stopped("The loader was closed.") from None
                    status = own.end()
                    log.warning("A loader worker ended with status %d, and is replaced.", status)
                    self.processes[number] = _Process(self._module, self.memory.descriptor)
        raise Stopped(
            f"A loader worker has ended {ATTEMPTS} times over the same images, with status "
            f"{status}. If the machine is short of memory, lower --loader_workers."
        )
