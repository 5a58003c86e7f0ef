"""The parts of a model. Each says once, in `wire`, how values flow through its rows of layers.

Training runs a row by calling its layers. Folding and exporting run it in ways of their own.
"""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from trainer.models.layers import BatchNorm, Conv

# An export is built from the symbolic tensors of Keras.
type Tensor = tf.Tensor | keras.KerasTensor
RunRow = Callable[[Sequence[keras.Layer], Tensor], Tensor]


class Chain(keras.layers.Layer):
    """Layers in a row under one name, which TensorBoard draws as a group."""

    skippable = False

    def __init__(self, layers: list[keras.Layer], name: str) -> None:
        super().__init__(name=name)
        self.chain = layers

    @property
    def rows(self) -> list[list[keras.Layer]]:
        return [self.chain]

    def wire(self, x: Tensor, run_row: RunRow) -> Tensor:
        return run_row(self.chain, x)

    def build(self, shape: tuple[int, ...]) -> None:
        """The layers build themselves on the first call."""

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.wire(x, functools.partial(_call_row, training=training))

    def activations(self) -> int:
        """A lower bound on the values that the backward pass keeps for each image."""
        layers = [layer for row in self.rows for layer in row]
        # A convolution's output is kept, and with batch norm also the normalised copy.
        copies = 2 if any(isinstance(layer, BatchNorm) for layer in layers) else 1
        own = sum(layer.outputs for layer in layers if isinstance(layer, Conv))
        return copies * own + sum(x.activations() for x in layers if isinstance(x, Chain))


class DenseBlock(Chain):
    """Appends the branch's channels to its input."""

    def wire(self, x: Tensor, run_row: RunRow) -> Tensor:
        return keras.ops.concatenate([x, run_row(self.chain, x)], -1)


class Transition(Chain):
    """Ends with average pooling, unless the map is smaller than its window: so any size works."""

    def __init__(self, layers: list[keras.Layer], window: int, name: str) -> None:
        super().__init__(layers, name)
        self.window = window

    def wire(self, x: Tensor, run_row: RunRow) -> Tensor:
        x = run_row(self.chain, x)
        return (
            x
            if min(x.shape[1:3]) < self.window
            else keras.ops.average_pool(x, self.window, self.window)
        )


class Excitation(Chain):
    """Scales each channel by what its layers make of all channels' means (Hu et al., 2018)."""

    def wire(self, x: Tensor, run_row: RunRow) -> Tensor:
        return x * keras.ops.sigmoid(run_row(self.chain, keras.ops.mean(x, (1, 2), keepdims=True)))


class ResidualBlock(Chain):
    """Adds the branch to the shortcut: the projection if there is one, else the padded input.

    A `skippable` block follows another of its stage, and is the identity while its branch is zero.
    """

    def __init__(
        self,
        branch: list[keras.Layer],
        projection: list[keras.Layer],
        stride: int,
        relu: bool,
        skippable: bool,
        name: str,
    ) -> None:
        super().__init__(branch, name)
        self.projection, self.stride, self.relu = projection, stride, relu
        self.skippable = skippable

    @property
    def rows(self) -> list[list[keras.Layer]]:
        return [self.chain, self.projection]

    def wire(self, x: Tensor, run_row: RunRow, scale: tf.Tensor | None = None) -> Tensor:
        """`scale` [batch] multiplies each image's branch."""
        y = run_row(self.chain, x)
        y = y if scale is None else y * scale[:, None, None, None]
        x = run_row(self.projection, x)
        if x.shape[1:3] != y.shape[1:3]:
            x = keras.ops.average_pool(x, 1, self.stride)  # Quicker than a strided slice.
        if extra := y.shape[-1] - x.shape[-1]:
            # Not a Pad: oneDNN's fusion takes one for the convolution's own, and crashes.
            widths = (n for n in (extra // 2, extra - extra // 2) if n)
            zeros = [keras.ops.zeros_like(y[..., :n]) for n in widths]
            x = keras.ops.concatenate([*zeros[:-1], x, zeros[-1]], -1)
        return keras.ops.relu(x + y) if self.relu else x + y

    def call(
        self, x: tf.Tensor, training: bool = False, scale: tf.Tensor | None = None
    ) -> tf.Tensor:
        return self.wire(x, functools.partial(_call_row, training=training), scale)

    def zero_branch(self) -> None:
        """Makes the branch zero, by the batch norm or the convolution that it ends with."""
        *_, last = (layer for layer in self.chain if not isinstance(layer, Excitation))
        for weight in last.trainable_weights:
            weight.assign(np.zeros(weight.shape, np.float32))


class Model(Chain):
    """The stem, the blocks, then the head, whose last layer gives the outputs.

    `foreign.Foreign` is the other kind, and overrides what does not apply to it.
    """

    config = ""  # As `KerasNetwork` has it.

    @property
    def branches(self) -> list[ResidualBlock]:
        return [part for part in self.chain if isinstance(part, ResidualBlock)]

    @property
    def head(self) -> keras.Layer | None:
        """The layer with a `kernel` that gives the outputs."""
        return self.chain[-1].chain[-1]

    @property
    def random_states(self) -> list[tf.Variable]:
        """Those of its random layers, which are seeded before each pass."""
        return []

    def own_loss(self) -> tf.Tensor | None:
        """What its layers add to the loss of the pass that was just made."""
        return None

    def constrain(self) -> None:
        """After each update."""

    def parts(self, shallow: bool) -> list[Chain]:
        """Those that run: while `shallow`, not the skippable blocks."""
        return [part for part in self.chain if not (shallow and part.skippable)]

    def call(
        self,
        x: tf.Tensor,
        training: bool = False,
        shallow: bool = False,
        scales: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """`scales` is [batch, branches], and multiplies each image's residual branches."""
        return self.run_parts(self.parts(shallow), x, training, scales)

    def run_parts(
        self, parts: Sequence[Chain], x: tf.Tensor, training: bool, scales: tf.Tensor | None
    ) -> tf.Tensor:
        """`call` for some of the parts, as the backward pass cuts them into stages."""
        columns = () if scales is None else tf.unstack(scales, axis=1)
        scaled = {b.name: {"scale": c} for b, c in zip(self.branches, columns, strict=False)}
        for part in parts:
            x = part(x, training=training, **scaled.get(part.name, {}))
        return x


def by_name(weights: Sequence[keras.Variable]) -> dict[str, tf.Variable]:
    """By their names in checkpoints and TensorBoard, such as `stage1_block2/conv1/kernel`."""
    return {name_of(weight): weight.value for weight in weights}


def name_of(weight: keras.Variable) -> str:
    return getattr(weight, "stored_name", None) or weight.path.removeprefix("model/")


def _call_row(layers: Sequence[keras.Layer], x: tf.Tensor, training: bool) -> tf.Tensor:
    for layer in layers:
        x = layer(x, training=training)
    return x
