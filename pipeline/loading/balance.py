"""`--balance`: epochs of the usual length, in which rare classes come more often."""

import numpy as np

from pipeline.index.dataset import Split, strata
from pipeline.loading.blocks import as_stored
from pipeline.runtime import randomness


class Balance:
    """A class of n examples gets a share in proportion to n to the power 1 - `strength`.

    The examples lie side by side as they are stored, each as wide as its weight, and an epoch
    takes evenly spaced picks. So each comes as nearly as can be its due number of times, and
    neighbours stand in for neighbours, which keeps a worker to its share of the data.
    """

    def __init__(self, split: Split, seed: int, strength: float) -> None:
        self._seed, self._stored = seed, as_stored(split)
        self._places, own = np.argsort(self._stored), strata(split.targets)[self._stored]
        weights = np.bincount(own)[own] ** -float(strength)
        self._ends = np.cumsum(weights * (len(weights) / weights.sum()))

    def stand_ins(self, epoch: int, examples: np.ndarray) -> np.ndarray:
        """What is shown in place of these."""
        shift = randomness.uniform(self._seed, randomness.Purpose.BALANCE, np.array([epoch]))[0]
        picks = np.searchsorted(self._ends, self._places[examples] + shift, "right")
        return self._stored[np.minimum(picks, len(self._ends) - 1)]
