"""A run's length."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Plan:
    """Batches run on across the ends of epochs, so no image is dropped."""

    steps: int
    batch_size: int
    examples: int

    @classmethod
    def of(cls, epochs: float, steps: int, batch_size: int, examples: int) -> Self:
        """`steps` decides, unless it is 0."""
        needed = max(math.ceil(round(epochs * examples) / batch_size), 1)
        return cls(steps or needed, batch_size, examples)

    def epoch(self, step: int) -> float:
        """The epochs that `step` steps make."""
        return step * self.batch_size / self.examples

    def completes(self, step: int, epochs: int) -> bool:
        """Whether step number `step`, counted from 1, completes a multiple of `epochs`."""
        period = epochs * self.examples
        return bool(period) and step * self.batch_size % period < self.batch_size

    def next_completing(self, step: int, epochs: int) -> int:
        """The first step after `step` that `completes`."""
        period = epochs * self.examples
        return -(-(step * self.batch_size // period + 1) * period // self.batch_size)
