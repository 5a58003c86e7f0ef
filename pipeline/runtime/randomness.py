"""Random numbers as hashes of (seed, purpose, number), which no library's generator can change."""

import enum
import functools

import numpy as np


class Purpose(enum.IntEnum):
    """Independent streams of randomness. The values are part of what a checkpoint resumes."""

    ORDER = 0
    REPLACEMENT = 1
    CROP = 2
    FLIP = 3
    HOLDOUT = 4
    RANDAUGMENT = 5
    COLOR = 6
    ERASING = 7
    MIXING = 8
    BRANCHES = 9
    BLOCKS = 10
    BALANCE = 11


def hashes(seed: int, purpose: Purpose, numbers: np.ndarray, count: int = 1) -> np.ndarray:
    """uint64 [len(numbers), count]. A row depends on its own number alone."""
    stream = _mix(_mix(np.array([seed], np.uint64)) + np.uint64(purpose))
    rows = _mix(stream + numbers.astype(np.uint64))
    return _mix(rows[:, None] + np.arange(count, dtype=np.uint64))


def uniform(seed: int, purpose: Purpose, samples: np.ndarray, count: int = 1) -> np.ndarray:
    """float64 [len(samples), count] in [0, 1)."""
    return (hashes(seed, purpose, samples, count) >> np.uint64(11)) * 2.0**-53


@functools.lru_cache(maxsize=2)
def permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    """The order of one epoch."""
    keys = hashes(seed, Purpose.ORDER, np.arange(epoch * size, (epoch + 1) * size))
    return np.argsort(keys[:, 0]).astype(np.int32)  # The hash is one-to-one: there are no ties.


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
