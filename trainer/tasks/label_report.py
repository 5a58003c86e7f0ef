"""Where a model of several labels an image goes wrong: scores by label, and its surest mistakes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from pipeline.errors import InputError
from pipeline.runtime.text import printable
from trainer.tasks import label_scores, pictures
from trainer.tasks.class_names import NAMING, readable
from trainer.tasks.class_report import MISTAKES

if TYPE_CHECKING:
    from pipeline.loading.render import Renderer


class LabelReport:
    """A `Report`, from what `Multilabel.score` found for each example."""

    def __init__(
        self, classes: Sequence[str], renderer: Renderer, found: dict[str, np.ndarray]
    ) -> None:
        self.names, self.renderer = readable(classes), renderer
        self.examples = np.flatnonzero(found["weights"])
        self.logits, targets = found["logits"][self.examples], renderer.split.targets[self.examples]
        self.truths, self.scores = (
            label_scores.marks(targets, len(classes)),
            label_scores.by_label(self.logits, targets),
        )
        present = np.flatnonzero(self.scores.examples)
        self.worst_first = present[
            np.argsort(self.scores.average_precision[present], kind="stable")
        ].tolist()
        is_wrong = (self.logits > 0) != self.truths
        self.sureness = np.where(is_wrong, np.abs(self.logits), 0).max(1)
        wrong = np.flatnonzero(is_wrong.any(1))
        self.wrong = wrong[np.argsort(-self.sureness[wrong], kind="stable")]

    def lines(self, most: int) -> Iterator[str]:
        yield "av. precision      F1  images  label"
        for _, name, examples, average, _, _, f1 in map(self._row, self.worst_first[:most]):
            yield f"{average:>13.1%} {f1:>7.1%} {examples:>7,}  {printable(name)}"
        if len(self.worst_first) > most:
            yield f"... and {len(self.worst_first) - most:,} labels that do at least as well."

    def tables(self) -> dict[str, list[Sequence[object]]]:
        header = "index", "label", "examples", "average_precision", "precision", "recall", "f1"
        return {
            "scores_by_label": [header, *map(self._row, self.worst_first)],
            "mistakes": [
                ("file", "missed", "wrongly_added", "probability"),
                *map(self._mistake, self.wrong),
            ],
        }

    def pictures(self) -> dict[str, Image.Image]:
        places = self.wrong[:MISTAKES]
        images, _ = self.renderer.scored_images(self.examples[places])
        captions = [
            [f"missed {missed or 'none'}", f"added {added or 'none'}", file.rpartition("/")[2]]
            for file, missed, added, _ in map(self._mistake, places)
        ]
        return {"mistakes": pictures.gallery(images, captions)}

    def curves(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for n in self.worst_first[: label_scores.CURVES]:
            yield self.names[n], self.truths[:, n], label_scores.sigmoid(self.logits[:, n])

    def refuse_wrong_alignment(self) -> None:
        """Refuses if other outputs tell most labels' images from the rest better than their own."""
        spread = (self.logits - self.logits.mean(0)) / (self.logits.std(0) + 1e-9)
        fits = self.truths[:, self.worst_first].T.astype(np.float32) @ spread
        if len(self.examples) >= 20 and np.mean(fits.argmax(1) == self.worst_first) < 0.5:
            raise InputError(
                "Matched by number, most labels fit other outputs better than their own, so the "
                f"model may have them in another order. Pass {NAMING}."
            )

    def _row(self, label: int) -> tuple[int, str, int, float, float, float, float]:
        examples, predicted, right, average = (x[label].item() for x in self.scores)
        shares = (
            average,
            right / max(predicted, 1),
            right / examples,
            2 * right / (examples + predicted),
        )
        average, precision, recall, f1 = (round(share, 6) for share in shares)
        return label, self.names[label], examples, average, precision, recall, f1

    def _mistake(self, place: int) -> tuple[str, str, str, float]:
        """The last is how sure the model is of its worst answer for the image."""
        truths, guesses = self.truths[place], self.logits[place] > 0
        missed, added = (
            "|".join(self.names[n] for n in np.flatnonzero(x))
            for x in (truths & ~guesses, guesses & ~truths)
        )
        probability = round(float(label_scores.sigmoid(self.sureness[place])), 6)
        return self.renderer.split.name(self.examples[place]), missed, added, probability
