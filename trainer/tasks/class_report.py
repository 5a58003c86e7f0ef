"""Where a classifier goes wrong: accuracy by class, confusions, and its surest mistakes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from pipeline.errors import InputError
from pipeline.runtime.text import printable
from trainer.tasks import class_scores, pictures
from trainer.tasks.class_names import NAMING, readable, reordered

if TYPE_CHECKING:
    from pipeline.loading.render import Renderer

MISTAKES = 24
MATRIX_CLASSES = 40


class ClassReport:
    """A `Report`, from what `Classification.score` found for each example."""

    def __init__(
        self, classes: Sequence[str], renderer: Renderer, found: dict[str, np.ndarray]
    ) -> None:
        self.names, self.renderer = readable(classes), renderer
        self.examples = np.flatnonzero(found["weights"])
        self.truths = renderer.split.targets[self.examples]
        self.guesses = found["guess"][self.examples].astype(int)
        self.confidence = found["confidence"][self.examples]
        wrong = np.flatnonzero(self.truths != self.guesses)
        self.wrong = wrong[np.argsort(-self.confidence[wrong], kind="stable")]
        self.scores = class_scores.by_class(self.truths, self.guesses, len(classes))
        self.worst_first = self.scores.worst_first
        self.logits = found["logits"][self.examples] if "logits" in found else None

    def tables(self) -> dict[str, list[Sequence[object]]]:
        """The confusion matrix is given by its cells that are not 0, since it may be huge."""
        names, own = self.names, self.scores
        shares = np.round([own.recall, own.precision, own.recall, own.f1], 6).T.tolist()
        counts = np.transpose([own.examples, own.right]).tolist()
        by_class = ((c, names[c], *counts[c], *shares[c]) for c in self.worst_first)
        header = "index", "class", "examples", "right", "accuracy", "precision", "recall", "f1"
        cells = ((t, names[t], g, names[g], count) for t, g, count in self._cells())
        return {
            "accuracy_by_class": [header, *by_class],
            "confusion": [("index", "class", "guess_index", "guess", "examples"), *cells],
            "mistakes": [
                ("file", "class", "guess", "probability"),
                *map(self._mistake, self.wrong),
            ],
        }

    def lines(self, most: int) -> Iterator[str]:
        """From the class with the lowest recall, which is its accuracy."""
        yield "  recall precision      F1  images  class"
        own = self.scores
        recall, precision, f1 = own.recall, own.precision, own.f1
        for c in self.worst_first[:most]:
            shares = f"{recall[c]:>8.1%} {precision[c]:>9.1%} {f1[c]:>7.1%}"
            yield f"{shares} {own.examples[c]:>7,}  {printable(self.names[c])}"
        if len(self.worst_first) > most:
            yield f"... and {len(self.worst_first) - most:,} classes that do at least as well."

    def pictures(self) -> dict[str, Image.Image]:
        return {"confusion": self._matrix(), "mistakes": self._gallery()}

    def curves(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        if self.logits is not None:
            odds = np.exp(self.logits - self.logits.max(1, keepdims=True))
            odds /= odds.sum(1, keepdims=True)
            yield from ((self.names[c], self.truths == c, odds[:, c]) for c in self.worst_first)

    def refuse_wrong_alignment(self) -> None:
        if reordered(self.truths, self.guesses):
            raise InputError(
                f"Matched by number, the classes score {np.mean(self.truths == self.guesses):.1%}, "
                f"and the guesses suggest that the model has them in another order. Pass {NAMING}."
            )

    def _cells(self) -> list[tuple[int, int, int]]:
        size = len(self.names)
        cells, counts = np.unique(self.truths.astype(int) * size + self.guesses, return_counts=True)
        return [(*divmod(c, size), n) for c, n in zip(cells.tolist(), counts.tolist(), strict=True)]

    def _mistake(self, place: int) -> tuple[str, str, str, float]:
        file = self.renderer.split.name(self.examples[place])
        truth, guess = self.names[self.truths[place]], self.names[self.guesses[place]]
        return file, truth, guess, round(float(self.confidence[place]), 6)

    def _matrix(self) -> Image.Image:
        """Of the worst classes, where there are too many to read. The last column has the rest."""
        shown = sorted(self.worst_first[:MATRIX_CLASSES])
        places = {c: place for place, c in enumerate(shown)}
        matrix = np.zeros((len(shown), len(shown) + 1), int)
        for truth, guess, count in self._cells():
            if truth in places:
                matrix[places[truth], places.get(guess, -1)] += count
        names = [self.names[c] for c in shown]
        columns = [*names, "(any other)"] if matrix[:, -1].any() else names
        return pictures.matrix(matrix[:, : len(columns)], names, columns)

    def _gallery(self) -> Image.Image:
        places = self.wrong[:MISTAKES]
        images, _ = self.renderer.scored_images(self.examples[places])
        captions = [
            [f"is {truth}", f"{probability:.0%} {guess}", file.rpartition("/")[2]]
            for file, truth, guess, probability in map(self._mistake, places)
        ]
        return pictures.gallery(images, captions)
