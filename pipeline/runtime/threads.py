"""Work that mostly waits, spread over threads."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def in_threads[T, R](work: Callable[[T], R], parts: Iterable[T], threads: int = 16) -> Iterator[R]:
    """`map` on threads, in order, holding only a few results at a time."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for part in parts:
            pending.append(pool.submit(work, part))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_threads_if_slow[T, R](work: Callable[[T], R], parts: Iterable[T]) -> Iterator[R]:
    """`map`, which takes to threads once the work turns out to wait for a disk.

    On files in the page cache, threads would only queue for the interpreter's lock.
    """
    waited, remaining = 0.0, iter(parts)
    for part in remaining:
        began, busy = time.perf_counter(), time.thread_time()
        result = work(part)
        # What it waited beyond the time that it worked. Quick parts pay that back.
        waited = max(waited + time.perf_counter() - began - 2 * (time.thread_time() - busy), 0)
        yield result
        if waited > 0.2:
            yield from in_threads(work, remaining)
