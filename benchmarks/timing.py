"""The one way in which every contender is timed. It needs only the standard library."""

import time
from collections.abc import Callable, Iterator, Sized


def step_seconds(step: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call, after two that warm up, for `seconds` and at least three calls."""
    step()
    step()
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return times


def images_per_second(batches: Iterator[Sized], seconds: float) -> float:
    """After a warm-up that also uses up whatever was loaded ahead."""
    next(batches)
    for duration in (1.5, seconds):
        began, images = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < duration:
            images += len(next(batches))
    return images / elapsed
