"""Times a stream of batches. It needs only the standard library, so other loaders can share it."""

import time
from collections.abc import Iterator, Sized


def images_per_second(batches: Iterator[Sized], seconds: float) -> float:
    """After a warm-up that also uses up whatever was loaded ahead."""
    next(batches)
    for duration in (min(seconds, 1.5), seconds):
        began, images = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < duration:
            images += len(next(batches))
    return images / elapsed
