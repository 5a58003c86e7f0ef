"""The learning rate, the image size and the depth along a run."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.images import sizes
from pipeline.images.sizes import Size
from trainer.config.settings import ScheduleSettings, Settings

SIZE_STEP, SMALLEST_SIZE = 16, 32


@dataclass(frozen=True)
class Phase:
    """The steps up to number `stop`, which share one compiled program."""

    stop: int
    size: Size
    shallow: bool

    def describe(self, first: int) -> str:
        """`first` steps come before it."""
        depth = "each stage's first block" if self.shallow else "the whole network"
        return f"Steps {first + 1} to {self.stop}: {depth}, at {self.size} px."


def phases(run: Settings, steps: int) -> list[Phase]:
    """The last step always has the full size and depth."""
    settings, network, image_size = run.schedule, run.model.network, run.preprocessing.image_size
    *resizes, deepens = (
        int(share * steps) for share in (*settings.resize_at, settings.shallow_until)
    )
    start = settings.start_size if network.takes_any_size else 1
    found: list[Phase] = []
    for first, stop in itertools.pairwise(sorted({0, *resizes, deepens, steps})):
        lacking = (1 - start) * sum(first < step for step in resizes) / len(resizes)
        size = _shrunk(image_size, 1 - lacking) if lacking else image_size
        if found and (found[-1].size, found[-1].shallow) == (size, first < deepens):
            found.pop()
        found.append(Phase(stop, size, first < deepens))
    return found


def _shrunk(size: Size, share: float) -> Size:
    """The short side is rounded, and the long one follows it."""
    short = min(sides := sizes.sides(size))
    own = min(max(round(short * share / SIZE_STEP) * SIZE_STEP, SMALLEST_SIZE), short)
    return sizes.of(*(round(side * own / short) for side in sides))


def learning_rate(settings: ScheduleSettings, done: Any, steps: int, ops: Any = np) -> Any:
    """The rate for the step that follows `done` of `steps`.

    On a device, `done` is a float64 tensor, and `ops` is TensorFlow's copy of NumPy.
    """
    warmup = int(settings.warmup * steps)
    progress = (done - warmup) / max(steps - warmup, 1)
    if settings.schedule == "cosine":
        factor = (1 + ops.cos(math.pi * progress)) / 2
    else:
        factor = 1 - progress * float(settings.schedule == "linear")
    for drop in (round(share * steps) for share in settings.decay_at):
        if settings.schedule == "step" and drop > 0:
            factor = ops.where(done >= drop, factor * settings.decay_factor, factor)
    return settings.learning_rate * ops.where(done < warmup, (done + 1) / max(warmup, 1), factor)
