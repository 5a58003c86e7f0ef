"""The stateless order: which example sample number `p` shows."""

from typing import Protocol

import numpy as np

from pipeline.index.dataset import Split
from pipeline.loading.balance import Balance
from pipeline.loading.blocks import Blocks
from pipeline.loading.settings import Sampling
from pipeline.runtime.randomness import permutation


class Shuffle(Protocol):
    def __init__(self, split: Split, seed: int, lanes: int) -> None:
        """`lanes` is the number of different examples in a batch."""

    def epoch(self, epoch: int) -> np.ndarray:
        """Every example once."""

    def ends(self, epoch: int) -> np.ndarray:
        """The places that part an epoch into spans whose examples are best fetched together."""


class Global:
    """Each epoch is a new permutation of all examples."""

    SPAN = 8192

    def __init__(self, split: Split, seed: int, lanes: int) -> None:
        self.seed, self.size, self._span = seed, len(split), max(self.SPAN, 8 * lanes)

    def epoch(self, epoch: int) -> np.ndarray:
        return permutation(self.seed, epoch, self.size)

    def ends(self, epoch: int) -> np.ndarray:
        return np.append(np.arange(self._span, self.size, self._span), self.size)


SHUFFLES: dict[str, type[Shuffle]] = {"global": Global, "blocks": Blocks}


class Order:
    """With `repeats`, a batch runs through its few examples again and again.

    So copies lie far apart, on different replicas where there are enough, and the two members of
    a pair are never copies.
    """

    def __init__(self, split: Split, settings: Sampling) -> None:
        self._size, self._batch = len(split), settings.batch_size
        self._distinct = min(2 * -(-self._batch // (2 * settings.repeats)), self._batch)
        self._shuffle = SHUFFLES[settings.shuffle](split, settings.seed, self._distinct)
        self._balance = (
            Balance(split, settings.seed, settings.balance) if settings.balance else None
        )

    def examples(self, samples: np.ndarray) -> np.ndarray:
        steps, places = np.divmod(samples, self._batch)
        epochs, places = np.divmod(steps * self._distinct + places % self._distinct, self._size)
        chosen = np.empty_like(places)
        for epoch in np.unique(epochs).tolist():
            within = epochs == epoch
            chosen[within] = self._shuffle.epoch(epoch)[places[within]]
            if self._balance:
                chosen[within] = self._balance.stand_ins(epoch, chosen[within])
        return chosen

    def end_of_span(self, sample: int) -> int:
        """The first sample of the first step after the span that `sample`'s step begins in."""
        epoch, place = divmod(sample // self._batch * self._distinct, self._size)
        ends = self._shuffle.ends(epoch)
        end = epoch * self._size + int(ends[np.searchsorted(ends, place, "right")])
        return -(-end // self._distinct) * self._batch
