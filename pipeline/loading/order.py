"""The stateless order: which example sample number `p` shows."""

import numpy as np

from pipeline.runtime.randomness import permutation


def examples(seed: int, samples: np.ndarray, size: int) -> np.ndarray:
    """The example, out of `size`, that each sample number stands for."""
    epochs, places = np.divmod(samples, size)
    chosen = np.empty_like(places)
    for epoch in np.unique(epochs).tolist():
        within = epochs == epoch
        chosen[within] = permutation(seed, epoch, size)[places[within]]
    return chosen


def repeated(samples: np.ndarray, batch_size: int, repeats: int) -> np.ndarray:
    """The sample whose example each of `samples` shows, if a batch holds each `repeats` times.

    A batch runs through its few examples again and again. So copies lie far apart, on different
    replicas where there are enough, and the two members of a pair are never copies.
    """
    if repeats == 1:
        return samples
    distinct = min(2 * -(-batch_size // (2 * repeats)), batch_size)
    steps, places = np.divmod(samples, batch_size)
    return steps * distinct + places % distinct
