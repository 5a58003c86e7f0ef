"""A stable, stratified validation split for data that comes without one."""

import numpy as np

from pipeline import order

MAX_IMAGES = 50_000


def choose(keys: np.ndarray, strata: np.ndarray, share: float) -> np.ndarray:
    """A mask of the examples to hold out: in each stratum, those whose keys hash lowest.

    The run's seed plays no part, and a stratum never loses its last example.
    """
    counts = np.bincount(strata)
    total = min(max(round(share * len(keys)), 1), MAX_IMAGES)
    exact, most = counts * total / len(keys), np.maximum(counts - 1, 0)
    quotas = np.minimum(exact.astype(int), most)
    # The largest remainders take what rounding down left over.
    open_strata = [s for s in np.argsort(quotas - exact, kind="stable") if quotas[s] < most[s]]
    quotas[open_strata[: total - quotas.sum()]] += 1
    hashes = order.hashes(0, order.Purpose.HOLDOUT, keys)[:, 0]
    ranked = np.argsort(
        strata.astype(np.uint64) << np.uint64(32) | hashes >> np.uint64(32), kind="stable"
    )
    held = np.empty(len(keys), bool)
    held[ranked] = np.arange(len(keys)) < np.repeat(np.cumsum(counts) - counts + quotas, counts)
    return held
