"""A stable, stratified validation split for data that comes without one.

It goes by the images' content, so neither their names nor a run's seed play a part.
"""

import os
import zlib
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pipeline.index.dataset import Dataset, FileSplit
from pipeline.runtime import randomness

MAX_IMAGES = 50_000


def _no_hashes() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class History:
    """The content hashes, sorted, of the images that a model was trained and validated on."""

    trained: np.ndarray = field(default_factory=_no_hashes)
    validated: np.ndarray = field(default_factory=_no_hashes)

    def after(self, dataset: Dataset) -> Self:
        """The history of the same model, once it has been trained on `dataset` too."""
        trained = np.union1d(self.trained, dataset.train.hashes())
        validated = np.union1d(self.validated, dataset.validation.hashes())
        return replace(self, trained=trained, validated=np.setdiff1d(validated, trained, True))


def divide(dataset: Dataset, held: np.ndarray) -> Dataset:
    """Makes the examples in the mask `held` the validation split, in place of none."""
    if not held.any():
        return dataset
    train, validation = dataset.train.take(~held), dataset.train.take(held)
    return replace(dataset, train=train, validation=validation, groups=None)


def choose_groups(
    hashes: np.ndarray, strata: np.ndarray, groups: np.ndarray, share: float, history: History
) -> np.ndarray:
    """`choose`, where whole groups are held out: `share` of them. See `Dataset.groups`."""
    units = _units(hashes, groups)
    trained = np.unique(units[np.isin(hashes, history.trained)])
    validated = np.setdiff1d(units[np.isin(hashes, history.validated)], trained)
    # A group of several classes counts for the rarest, so that both sides get some of that.
    by_rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))[strata]
    most = max(MAX_IMAGES * len(np.unique(units)) // len(units), 1)
    return choose(units, by_rarity, share, History(trained, validated), most)


def _units(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each example, the lowest content hash that it reaches through groups and copies."""
    images, image_of = np.unique(hashes, return_inverse=True)
    grouped, roots = image_of[groups != 0], np.arange(len(images))
    _, first, group_of = np.unique(groups[groups != 0], return_index=True, return_inverse=True)
    links = np.stack([grouped, grouped[first][group_of]])
    while ((ends := roots[links])[0] != ends[1]).any():
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return images[roots[image_of]]


def choose(
    hashes: np.ndarray, strata: np.ndarray, share: float, history: History, most: int = 0
) -> np.ndarray:
    """A mask of the examples to hold out: `share` of each stratum, which never loses its last.

    Copies stay together, and count once. Images in `history` stay on the side that they were on.
    """
    unique, image_of = np.unique(hashes, return_inverse=True)
    own = np.full(len(unique), strata.max())  # Copies with different labels count for the first.
    np.minimum.at(own, image_of, strata)

    def without_last_examples(held: np.ndarray) -> np.ndarray:
        left = np.bincount(strata, ~held[image_of])
        held[image_of[left[strata] == 0]] = False
        return held

    held = without_last_examples(np.isin(unique, history.validated))
    new = ~held & ~np.isin(unique, history.trained)
    total = min(max(round(share * new.sum()), not held.any()), (most or MAX_IMAGES) - held.sum())
    if new.any() and total > 0:
        spare = np.bincount(own[~held], minlength=strata.max() + 1) - 1
        held[new] = _draw(unique[new], own[new], total, spare)
    return without_last_examples(held)[image_of]


def _draw(hashes: np.ndarray, strata: np.ndarray, total: int, spare: np.ndarray) -> np.ndarray:
    """A mask of `total` images, in proportion to the strata, and at most `spare` of each."""
    counts = np.bincount(strata, minlength=len(spare))
    # A stratum whose share is 0.3 images gets one with a chance of 0.3 (Rosén's Pareto sampling).
    # The chance comes from its images: with ties going by name, the first classes would get all.
    lowest = np.full(len(counts), np.iinfo(np.uint64).max)
    np.minimum.at(lowest, strata, hashes)
    luck = randomness.uniform(1, randomness.Purpose.HOLDOUT, lowest)[:, 0]
    remainder = np.maximum(counts * total / len(hashes) % 1, 1e-9)
    ranking = np.argsort(luck * (1 - remainder) / ((1 - luck) * remainder), kind="stable")
    return _take_lowest(hashes, strata, counts, total, np.clip(spare, 0, counts), ranking)


def by_name(dataset: Dataset, share: float) -> np.ndarray:
    """The mask that run folders and prepared data of format 1 hold out: by hashes of names."""
    train, strata = dataset.train, dataset.strata
    if len(dataset.validation) or not share:
        return np.zeros(len(train), bool)
    keys = train.rows
    if isinstance(train, FileSplit):
        keys = np.array([zlib.crc32(os.fsencode(train.name(n))) for n in range(len(train))])
    counts, total = np.bincount(strata), min(max(round(share * len(keys)), 1), MAX_IMAGES)
    exact, most = counts * total / len(keys), np.maximum(counts - 1, 0)
    ranking = np.argsort(np.minimum(exact.astype(int), most) - exact, kind="stable")
    return _take_lowest(keys, strata, counts, total, most, ranking)


def _take_lowest(
    keys: np.ndarray,
    strata: np.ndarray,
    counts: np.ndarray,
    total: int,
    most: np.ndarray,
    ranking: np.ndarray,
) -> np.ndarray:
    """Each stratum's share of `total`, up to `most`, from those whose keys hash lowest.

    What rounding down leaves over goes to the strata that come first in `ranking`.
    """
    quotas = np.minimum((counts * total / len(keys)).astype(int), most)
    with_room = ranking[(quotas < most)[ranking]]
    quotas[with_room[: total - quotas.sum()]] += 1
    hashes = randomness.hashes(0, randomness.Purpose.HOLDOUT, keys)[:, 0]
    ranked = np.argsort(
        strata.astype(np.uint64) << np.uint64(32) | hashes >> np.uint64(32), kind="stable"
    )
    held = np.empty(len(keys), bool)
    held[ranked] = np.arange(len(keys)) < np.repeat(np.cumsum(counts) - counts + quotas, counts)
    return held
