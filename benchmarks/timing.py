"""The one way in which every contender's step is timed. It needs only the standard library."""

import time
from collections.abc import Callable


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
