"""Who does the fetching from a bucket: this process's threads, or processes of their own."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from pipeline.loading import fetching
from pipeline.loading.workers import Workers

FEWEST_BYTES = 2**26  # In a wave, for processes. A request takes a millisecond of Python.


class Fetchers:
    """There is a process for every six of the loader's `workers`. It is a context."""

    def __init__(self, workers: Workers) -> None:
        self._stack = contextlib.ExitStack()
        count = workers.count and max(workers.count // 6, 2)
        self._processes = self._stack.enter_context(Workers(count, fetching.__name__))
        self._threads = ThreadPoolExecutor(2, "fetcher")
        self._stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def submit(
        self, wave_bytes: int, work: Callable[..., None], *arguments: object
    ) -> Future[None]:
        pool = self._processes
        if not (pool.processes or (pool.count and wave_bytes >= FEWEST_BYTES)):
            return self._threads.submit(work, *arguments)
        pool.start()
        return pool.submit(pool.call, work, *arguments)
