"""Average precision and F1 for several labels an image, as scikit-learn defines them.

A label counts as predicted from a probability of one half on.
"""

from typing import NamedTuple

import numpy as np

from trainer.tasks.task import Scores

CURVES = 100  # The most classes that get a precision-recall curve.


class ByLabel(NamedTuple):
    """[labels] each: the images that have a label, are predicted to, or both; and its AP."""

    examples: np.ndarray
    predicted: np.ndarray
    right: np.ndarray
    average_precision: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.right / np.maximum(self.examples + self.predicted, 1)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def marks(targets: np.ndarray, labels: int) -> np.ndarray:
    """bool [examples, labels]."""
    found = np.zeros((len(targets), labels + 1), bool)  # NO_LABEL falls into the last column.
    np.put_along_axis(found, targets, True, 1)
    return found[:, :-1]


def by_label(logits: np.ndarray, targets: np.ndarray) -> ByLabel:
    truths, guesses = marks(targets, logits.shape[1]), logits > 0
    precisions = np.array(list(map(_average_precision, logits.T, truths.T, strict=True)))
    return ByLabel(truths.sum(0), guesses.sum(0), (truths & guesses).sum(0), precisions)


def totals(found: ByLabel) -> Scores:
    """The means are over the labels that some of the images have."""
    present, wrong_or_right = found.examples > 0, (found.examples + found.predicted).sum()
    return {
        "mean_average_precision": float(found.average_precision.sum() / max(present.sum(), 1)),
        "macro_f1": float(found.f1.sum() / max(present.sum(), 1)),
        "micro_f1": float(2 * found.right.sum() / max(wrong_or_right, 1)),
    }


def _average_precision(scores: np.ndarray, truths: np.ndarray) -> float:
    """The mean, over the images that have the label, of the precision at each one's score."""
    own, every = np.sort(scores[truths]), np.sort(scores)
    as_high = [len(x) - np.searchsorted(x, own) for x in (own, every)]
    return float(np.mean(as_high[0] / np.maximum(as_high[1], 1))) if len(own) else 0.0
