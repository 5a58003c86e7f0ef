"""Scores in which a rare class counts as much as a common one, as scikit-learn defines them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.tasks.task import Scores


class ByClass(NamedTuple):
    """[classes] each: the images that are of a class, are predicted to be, or both."""

    examples: np.ndarray
    predicted: np.ndarray
    right: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return self.right / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.right / np.maximum(self.examples, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.right / np.maximum(self.examples + self.predicted, 1)

    @property
    def worst_first(self) -> list[int]:
        """Those that have images, by their recall."""
        present = np.flatnonzero(self.examples)
        return present[np.argsort(self.recall[present], kind="stable")].tolist()


def by_class(truths: np.ndarray, guesses: np.ndarray, classes: int) -> ByClass:
    parts = truths, guesses, truths[truths == guesses]
    return ByClass(*(np.bincount(part, minlength=classes) for part in parts))


def totals(found: ByClass, names: Sequence[str]) -> Scores:
    """F1's mean also takes in the classes that were predicted but have no images."""
    worst = found.worst_first[0]
    return {
        "balanced_accuracy": float(found.recall[found.examples > 0].mean()),
        "macro_f1": float(found.f1[found.examples + found.predicted > 0].mean()),
        "worst_class": names[worst],
        "worst_recall": float(found.recall[worst]),
    }


def roc_auc(scores: np.ndarray, truths: np.ndarray) -> float | None:
    """The chance that an image of the class outscores one of the other. A tie counts half."""
    own, others = scores[truths], np.sort(scores[~truths])
    if not (len(own) and len(others)):
        return None
    below = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
    return float(below.mean() / 2 / len(others))
