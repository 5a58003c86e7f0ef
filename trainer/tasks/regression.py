"""Amounts. Outputs are standardised, so that prices train as well as shares do.

Targets are float32 [batch, values], and metrics are in their units.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset, Split, TaskName
from pipeline.runtime import lazy
from pipeline.runtime.schema import Values
from trainer.config.settings import LossSettings
from trainer.tasks.task import Aligned, Head, Mix, Scores, Task

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from pipeline.loading.render import Renderer
    from trainer.tasks.task import Metrics
else:
    keras, tf = lazy.Module("keras"), lazy.Module("tensorflow")


@dataclass(frozen=True)
class Regression:
    target_mean: tuple[float, ...]
    target_std: tuple[float, ...]

    name: ClassVar[TaskName] = "regression"
    metrics: ClassVar[tuple[str, ...]] = ("loss", "mse", "mae")
    output_name: ClassVar[str] = "values"
    has_report: ClassVar[bool] = False

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        targets = dataset.train.targets
        mean, std = targets.mean(0, np.float64), targets.std(0, np.float64)
        return cls(tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()))

    @staticmethod
    def defaults(given: Values, examples: int) -> Values:
        if given.get("loss") == "binary":
            raise InputError("The binary loss is for classes, but the data has values.")
        return {"defaults": "classic", "optimizer": "adam"}

    @staticmethod
    def summary(scores: Scores) -> str:
        return f"MSE {scores['mse']:.4g}, MAE {scores['mae']:.4g}"

    @property
    def scores(self) -> tuple[str, ...]:
        return self.metrics

    @property
    def outputs(self) -> int:
        return len(self.target_mean)

    @property
    def classes(self) -> tuple[str, ...]:
        return ()

    def __str__(self) -> str:
        return f"{self.outputs:,} values"

    def losses(
        self, outputs: tf.Tensor, targets: tf.Tensor, mix: Mix | None, settings: LossSettings
    ) -> tuple[tf.Tensor, Metrics]:
        own = self._errors(outputs, targets)
        if not mix:
            return own
        return tf.nest.map_structure(mix.blend, own, self._errors(outputs, mix.partners))

    def for_user_loss(
        self, outputs: tf.Tensor, targets: tf.Tensor, one_hot: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return targets, outputs * self.target_std + self.target_mean

    def score(self, outputs: tf.Tensor, targets: tf.Tensor) -> Metrics:
        return self._errors(outputs, targets)[1]

    def totals(self, found: dict[str, np.ndarray], targets: np.ndarray) -> Scores:
        return {}

    def first_bias(self, dataset: Dataset) -> None:
        return None

    def report(self, renderer: Renderer, found: dict[str, np.ndarray]) -> None:
        return None

    def head_from(self, other: Task, head: Head, same_images: bool) -> Head | None:
        if not (isinstance(other, Regression) and same_images and other.outputs == self.outputs):
            return None
        # The same outputs in the targets' units, although their mean and deviation have moved.
        scale = np.divide(other.target_std, self.target_std)
        shift = np.subtract(other.target_mean, self.target_mean) / self.target_std
        return head[0] * scale, head[1] * scale + shift

    def align(self, dataset: Dataset, split: Split, names: str) -> Aligned:
        if dataset.outputs != self.outputs:
            raise InputError(f"The model predicts {self}, but the data has {dataset.outputs}.")
        return Aligned(self, split)

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        return {"values": (outputs * self.target_std + self.target_mean).tolist()}

    def output_layer(self) -> keras.Layer:
        std, mean = list(self.target_std), list(self.target_mean)
        return keras.layers.Rescaling(std, mean, name=self.output_name)

    def _errors(self, outputs: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, Metrics]:
        error = outputs * self.target_std + (self.target_mean - targets)
        mse = tf.reduce_mean(error**2, 1)
        metrics = {"loss": mse, "mse": mse, "mae": tf.reduce_mean(tf.abs(error), 1)}
        return tf.reduce_mean((error / self.target_std) ** 2, 1), metrics
