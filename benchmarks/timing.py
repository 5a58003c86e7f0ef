"""The one way in which every contender is timed. It needs only the standard library."""

import collections
import itertools
import json
import math
import os
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sized
from typing import Any

WARMUP = 0.1
STEPS_A_WAIT = 5  # On a GPU, this many steps are queued before the host waits for them.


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


class Length:
    """Of a peer's run: the `epochs` of its options, or in a trial their `seconds`."""

    def __init__(self, options: dict[str, Any], steps_an_epoch: int) -> None:
        self.seconds, self.steps = options.get("seconds"), options.get("epochs", 0) * steps_an_epoch

    def rates(self) -> Iterator[float]:
        """Each step's share of the peak rate: a warm-up, and then a cosine."""
        yield 0.01  # A trial's clock starts after the first step.
        began = time.perf_counter()
        for step in itertools.count(1):
            done = (
                (time.perf_counter() - began) / self.seconds if self.seconds else step / self.steps
            )
            if done >= 1:
                return
            cosine = (1 + math.cos(math.pi * (done - WARMUP) / (1 - WARMUP))) / 2
            yield max(done / WARMUP, 0.01) if done < WARMUP else cosine


def on_slow_links(
    step: Callable[[], object], bits: int, sending: list[float], steps: int
) -> list[float]:
    """Median seconds a step on a free link, then on those where `bits` take `sending` steps.

    It slows the device `wire` of this process's network namespace. The links take turns.
    """

    def timed(queue: str, count: int) -> list[float]:
        subprocess.run(f"tc qdisc replace dev wire root {queue}".split(), check=True)
        ends = [(step(), time.perf_counter())[1] for _ in range(count + 1)]
        return [b - a for a, b in itertools.pairwise(ends)]

    first = statistics.median(timed("pfifo", 6)[2:])
    limits = (f"tbf rate {bits / (x * first):.0f}bit burst 256kb latency 20ms" for x in sending)
    queues = ["pfifo", *limits]
    rounds = [[timed(queue, steps // 2) for queue in queues] for _ in range(2)]
    return [statistics.median(a + b) for a, b in zip(*rounds, strict=True)]


def streamed(opening: Callable[[], Iterator[Sized]], epoch: int, epochs: int) -> dict[str, float]:
    """Of a loader that reads from `far_bucket`, and whose epoch has so many batches."""

    def counts() -> dict[str, float]:
        with urllib.request.urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/counts") as answer:
            return json.load(answer) | {"seconds": time.perf_counter()}

    def since(stage: str) -> dict[str, float]:
        return {f"{stage} {name}": now - began[name] for name, now in counts().items()}

    began = counts()
    images = len(next(batches := opening()))
    found = since("first")
    if epochs:
        images += sum(map(len, itertools.islice(batches, epoch - 1)))
        found |= since("epoch") | {"epoch images": images}
        collections.deque(itertools.islice(batches, (epochs - 1) * epoch), 0)
        found |= since("run")
    return found
