"""Any number of labels for each image. Outputs are logits, each with a sigmoid of its own.

Targets are int32 [batch, most labels], filled up with NO_LABEL.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from pipeline.index.dataset import Dataset, Split, TaskName
from pipeline.runtime import lazy
from pipeline.runtime.schema import Values
from trainer.config.settings import LossSettings
from trainer.tasks import class_names, label_scores
from trainer.tasks.classification import Classification
from trainer.tasks.label_report import LabelReport
from trainer.tasks.task import Aligned, Head, Mix, Scores, Task

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from pipeline.loading.render import Renderer
    from trainer.tasks.task import Metrics
else:
    keras, tf = lazy.Module("keras"), lazy.Module("tensorflow")


@dataclass(frozen=True)
class Multilabel:
    classes: tuple[str, ...]

    name: ClassVar[TaskName] = "multilabel"
    metrics: ClassVar[tuple[str, ...]] = ("loss", "exact_match")
    output_name: ClassVar[str] = "probabilities"
    has_report: ClassVar[bool] = True

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        return cls(dataset.classes)

    @staticmethod
    def defaults(given: Values, examples: int) -> Values:
        return Classification.defaults(given, examples)

    @staticmethod
    def summary(scores: Scores) -> str:
        return (
            f"mean average precision {scores['mean_average_precision']:.2%}, macro F1 "
            f"{scores['macro_f1']:.2%}, micro F1 {scores['micro_f1']:.2%}, "
            f"loss {scores['loss']:.4g}"
        )

    @property
    def scores(self) -> tuple[str, ...]:
        return "mean_average_precision", "macro_f1", "micro_f1", *self.metrics

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def __str__(self) -> str:
        return f"{self.outputs:,} labels"

    def losses(
        self, outputs: tf.Tensor, targets: tf.Tensor, mix: Mix | None, settings: LossSettings
    ) -> tuple[tf.Tensor, Metrics]:
        labels, smoothing = self._marks(targets), settings.label_smoothing
        labels = mix.blend(labels, self._marks(mix.partners)) if mix else labels
        if settings.binary_threshold:
            labels = tf.cast(labels > settings.binary_threshold, tf.float32)
        metrics = self._metrics(
            outputs, labels * (1 - smoothing) + smoothing / max(self.outputs, 2)
        )
        # Summed over the labels, its gradients are as large as those of a softmax.
        return metrics["loss"] * self.outputs, metrics

    def for_user_loss(
        self, outputs: tf.Tensor, targets: tf.Tensor, one_hot: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self._marks(targets), outputs

    def score(self, outputs: tf.Tensor, targets: tf.Tensor) -> Metrics:
        return self._metrics(outputs, self._marks(targets)) | {"logits": outputs}

    def totals(self, found: dict[str, np.ndarray], targets: np.ndarray) -> Scores:
        return label_scores.totals(label_scores.by_label(found["logits"], targets))

    def first_bias(self, dataset: Dataset) -> np.ndarray:
        """Each label's odds, or the first steps would be spent on learning that most are absent."""
        counts = dataset.counts(dataset.train)
        return np.log((counts + 1) / (len(dataset.train) - counts + 1))

    def report(self, renderer: Renderer, found: dict[str, np.ndarray]) -> LabelReport:
        return LabelReport(self.classes, renderer, found)

    def head_from(self, other: Task, head: Head, same_images: bool) -> Head | None:
        if not isinstance(other, Multilabel):  # A softmax's logits say nothing on their own.
            return None
        return class_names.head_for(self.classes, other.classes, head, same_images)

    def align(self, dataset: Dataset, split: Split, names: str) -> Aligned:
        ours, split, by_number = class_names.align_split(dataset, split, self.classes, names)
        return Aligned(Multilabel(ours), split, by_number)

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        """`labels` are those that are more likely than not."""
        present = int(np.sum(outputs > 0))
        best = np.argsort(-outputs, kind="stable")[: max(top, present)].tolist()
        labels = class_names.readable([self.classes[index] for index in best])
        rows = zip(best, labels, label_scores.sigmoid(outputs[best]).tolist(), strict=True)
        likeliest = [{"index": i, "label": name, "probability": p} for i, name, p in rows]
        return {"labels": labels[:present], "top": likeliest[:top]}

    def output_layer(self) -> keras.Layer:
        return keras.layers.Activation("sigmoid", name=self.output_name)

    def _metrics(self, logits: tf.Tensor, labels: tf.Tensor) -> Metrics:
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits), 1)
        is_right = tf.reduce_all(tf.equal(logits > 0, labels > 0.5), 1)
        return {"loss": loss, "exact_match": tf.cast(is_right, tf.float32)}

    def _marks(self, targets: tf.Tensor) -> tf.Tensor:
        """float32 [batch, labels] of 0 and 1."""
        return tf.reduce_max(tf.one_hot(targets, self.outputs), 1)
