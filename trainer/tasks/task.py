"""The Task protocol: all that depends on what a model predicts."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from PIL import Image

from pipeline.index.dataset import Dataset, Split, TaskName
from pipeline.runtime.schema import Values
from trainer.config.settings import LossSettings

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from pipeline.loading.render import Renderer

    Metrics = dict[str, tf.Tensor]  # float32 [batch] each. `Task.score` may add [batch, n].

Scores = dict[str, Any]  # `examples`, and each metric's mean, which is None without examples.
Head = tuple[np.ndarray, np.ndarray]  # The last layer's kernel [features, outputs] and bias.


class Mix(NamedTuple):
    """For mixed images: the share [batch] of each that is its own, and the targets of the rest."""

    own: tf.Tensor
    partners: tf.Tensor

    def blend(self, own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        share = self.own if len(own.shape) == 1 else self.own[:, None]
        return share * own + (1 - share) * other


class Aligned(NamedTuple):
    """A split whose targets are in terms of `task`. `assumed` says that this rests on a guess."""

    task: Task
    split: Split
    assumed: bool = False


class Report(Protocol):
    """Where a model goes wrong."""

    def lines(self, most: int) -> Iterator[str]: ...

    def tables(self) -> dict[str, list[Sequence[object]]]:
        """By the names of their files. The first row is the header."""

    def pictures(self) -> dict[str, Image.Image]: ...

    def curves(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """For some classes: the name, and each image's truth and probability."""

    def refuse_wrong_alignment(self) -> None:
        """Raises InputError if the answers contradict what `Task.align` assumed."""


class Task(Protocol):
    """A frozen dataclass, whose fields a checkpoint stores. It imports TensorFlow lazily."""

    name: ClassVar[TaskName]  # As `--task` and `Dataset.task` have it.
    metrics: ClassVar[tuple[str, ...]]  # `loss` comes first.
    output_name: ClassVar[str]  # Of an export.
    has_report: ClassVar[bool]

    @classmethod
    def of(cls, dataset: Dataset) -> Self: ...

    @staticmethod
    def defaults(given: Values, examples: int) -> Values:
        """The usual `defaults` and `optimizer`. Refuses what is given but does not apply."""

    @staticmethod
    def summary(scores: Scores) -> str: ...

    @property
    def scores(self) -> tuple[str, ...]:
        """The names of validation's scores. The best weights go by the first, unless told."""

    @property
    def outputs(self) -> int: ...

    @property
    def classes(self) -> tuple[str, ...]:
        """The outputs' names, if they have any."""

    def __str__(self) -> str:
        """Such as "10 classes"."""

    def losses(
        self, outputs: tf.Tensor, targets: tf.Tensor, mix: Mix | None, settings: LossSettings
    ) -> tuple[tf.Tensor, Metrics]:
        """What training minimises, [batch], and its `metrics`."""

    def for_user_loss(
        self, outputs: tf.Tensor, targets: tf.Tensor, one_hot: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The targets and the outputs, as a loss in the style of Keras takes them."""

    def score(self, outputs: tf.Tensor, targets: tf.Tensor) -> Metrics:
        """Validation's `metrics`, and whatever else `report` needs for each image."""

    def totals(self, found: dict[str, np.ndarray], targets: np.ndarray) -> Scores:
        """The scores that are no means, from what `score` found for each of these examples."""

    def first_bias(self, dataset: Dataset) -> np.ndarray | None:
        """What a new head's bias starts as, if not as the model has it."""

    def report(self, renderer: Renderer, found: dict[str, np.ndarray]) -> Report | None:
        """From what `score` found for each example of the renderer's split."""

    def head_from(self, other: Task, head: Head, same_images: bool) -> Head | None:
        """What still applies of the head that was trained for `other`, which is another task."""

    def align(self, dataset: Dataset, split: Split, names: str) -> Aligned:
        """Readies a split of a data set for this task to be scored. `names` is `--class_names`."""

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        """What `trainer.predict` says of one image's outputs."""

    def output_layer(self) -> keras.Layer:
        """The stock layer that ends an export, named `output_name`."""
