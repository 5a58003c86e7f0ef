"""One class for each image. Outputs are logits, and targets int32 [batch]."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from pipeline.index.dataset import Dataset, Split, TaskName
from pipeline.runtime import lazy
from pipeline.runtime.schema import Values
from trainer.config.settings import LossSettings
from trainer.tasks import class_names, class_scores, label_scores
from trainer.tasks.class_report import ClassReport
from trainer.tasks.task import Aligned, Head, Mix, Scores, Task

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from pipeline.loading.render import Renderer
    from trainer.tasks.task import Metrics
else:
    keras, tf = lazy.Module("keras"), lazy.Module("tensorflow")

FAST_UP_TO = 100_000
_WORDS = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "roc_auc": "ROC AUC",
}


@dataclass(frozen=True)
class Classification:
    classes: tuple[str, ...]

    name: ClassVar[TaskName] = "classification"
    metrics: ClassVar[tuple[str, ...]] = ("loss", "top1", "top5")
    output_name: ClassVar[str] = "probabilities"
    has_report: ClassVar[bool] = True

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        return cls(dataset.classes)

    @staticmethod
    def defaults(given: Values, examples: int) -> Values:
        return {"defaults": "fast" if examples <= FAST_UP_TO else "classic", "optimizer": "sgd"}

    @staticmethod
    def summary(scores: Scores) -> str:
        shown = (
            f"{words} {scores[x]:.2%}" for x, words in _WORDS.items() if scores.get(x) is not None
        )
        return f"{', '.join(shown)}, loss {scores['loss']:.4g}"

    @property
    def scores(self) -> tuple[str, ...]:
        return *(x for x in _WORDS if x != "roc_auc" or self.outputs == 2), "loss"

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def __str__(self) -> str:
        return f"{self.outputs:,} classes"

    def losses(
        self, outputs: tf.Tensor, targets: tf.Tensor, mix: Mix | None, settings: LossSettings
    ) -> tuple[tf.Tensor, Metrics]:
        smoothing = settings.label_smoothing
        metrics = self._metrics(outputs, targets, smoothing)
        if mix:
            others = self._metrics(outputs, mix.partners, smoothing)
            metrics = tf.nest.map_structure(mix.blend, metrics, others)
        if settings.loss == "softmax":
            return metrics["loss"], metrics
        labels = self._labels(targets, smoothing)
        labels = mix.blend(labels, self._labels(mix.partners, smoothing)) if mix else labels
        if settings.binary_threshold:
            labels = tf.cast(labels > settings.binary_threshold, tf.float32)
        # The mean over the classes, as timm takes it.
        losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, outputs), 1)
        return losses, metrics | {"loss": losses}

    def for_user_loss(
        self, outputs: tf.Tensor, targets: tf.Tensor, one_hot: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self._labels(targets, 0.0) if one_hot else targets, outputs

    def score(self, outputs: tf.Tensor, targets: tf.Tensor) -> Metrics:
        return self._metrics(outputs, targets, 0.0) | {
            "guess": tf.cast(tf.argmax(outputs, 1), tf.float32),
            "confidence": tf.reduce_max(tf.nn.softmax(outputs), 1),
            **({"logits": outputs} if self.outputs <= label_scores.CURVES else {}),
        }

    def totals(self, found: dict[str, np.ndarray], targets: np.ndarray) -> Scores:
        own = class_scores.by_class(targets, found["guess"].astype(int), self.outputs)
        scores = class_scores.totals(own, class_names.readable(self.classes))
        if self.outputs == 2:
            scores["roc_auc"] = class_scores.roc_auc(np.diff(found["logits"])[:, 0], targets == 1)
        return scores

    def first_bias(self, dataset: Dataset) -> None:
        return None

    def report(self, renderer: Renderer, found: dict[str, np.ndarray]) -> ClassReport:
        return ClassReport(self.classes, renderer, found)

    def head_from(self, other: Task, head: Head, same_images: bool) -> Head | None:
        return class_names.head_for(self.classes, other.classes, head, same_images)

    def align(self, dataset: Dataset, split: Split, names: str) -> Aligned:
        ours, split, by_number = class_names.align_split(dataset, split, self.classes, names)
        return Aligned(Classification(ours), split, by_number)

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        odds = np.exp(outputs - outputs.max(), dtype=np.float64)
        best = np.argsort(-outputs, kind="stable")[:top].tolist()
        labels = class_names.readable([self.classes[index] for index in best])
        rows = zip(best, labels, (odds[best] / odds.sum()).tolist(), strict=True)
        return {"top": [{"index": i, "label": name, "probability": p} for i, name, p in rows]}

    def output_layer(self) -> keras.Layer:
        return keras.layers.Softmax(name=self.output_name)

    def _metrics(self, logits: tf.Tensor, targets: tf.Tensor, smoothing: float) -> Metrics:
        loss = -tf.reduce_sum(self._labels(targets, smoothing) * tf.nn.log_softmax(logits), 1)
        # Ties go to the lower index, as with argmax; `in_top_k` would count them all as right.
        own = tf.reduce_sum(logits * tf.one_hot(targets, self.outputs), 1, keepdims=True)
        is_lower = tf.range(self.outputs) < targets[:, None]
        rank = tf.reduce_sum(
            tf.cast(tf.where(is_lower, logits >= own, ~(logits <= own)), tf.int32), 1
        )
        top1, top5 = (tf.cast(rank < count, tf.float32) for count in (1, 5))
        return {"loss": loss, "top1": top1, "top5": top5}

    def _labels(self, targets: tf.Tensor, smoothing: float) -> tf.Tensor:
        """float32 [batch, classes]."""
        return tf.one_hot(targets, self.outputs) * (1 - smoothing) + smoothing / self.outputs
