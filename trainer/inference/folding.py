"""A trained model as it is served: from raw pixels, with batch norm folded into the kernels."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from pipeline.images.settings import Preprocessing
from trainer.models import winograd
from trainer.models.blocks import Chain, Model, Tensor
from trainer.models.layers import EPSILON, BatchNorm, Conv, convolve
from trainer.weights import transfer
from trainer.weights.trained import TrainedModel


def forward(
    trained: TrainedModel, flip_average: bool = False, precision: str = "float32"
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Raw pixels to the model's own outputs, which are float32 in any `precision`."""
    model, folding = transfer.rebuild(trained, precision), Folding(precision)

    def run(images: tf.Tensor) -> tf.Tensor:
        if not flip_average:
            return folding.run(model, images, trained.preprocessing)
        both = tf.concat([images, tf.reverse(images, [2])], 0)
        return tf.add_n(tf.split(folding.run(model, both, trained.preprocessing), 2)) / 2

    return run


def stock_model(trained: TrainedModel) -> keras.Model:
    """uint8 pixels to what the task exports, in Keras's own layers."""
    own = trained.preprocessing
    images = keras.Input(own.shape, dtype="uint8", name="images")
    outputs = StockFolding().run(transfer.rebuild(trained), images, own)
    return keras.Model(images, trained.task.output_layer()(outputs))


class Folding:
    """Runs a model's own wiring on plain tensors, with the quickest kernels for scoring."""

    def __init__(self, precision: str = "float32") -> None:
        self.precision = precision

    def run(self, model: Model, images: Tensor, preprocessing: Preprocessing) -> Tensor:
        # Not folded into the stem, whose zero padding stands for the mean and not for black.
        scale = 1 / np.array(preprocessing.std)
        x = _affine(images, scale, -scale * preprocessing.mean)
        x = x if self.precision == "float32" else tf.cast(x, self.precision)
        return model.wire(x, self._run_row)

    def convolve(self, x: Tensor, layer: Conv, kernel: np.ndarray, bias: np.ndarray) -> Tensor:
        """`layer`, with this kernel and bias in place of its own."""
        x = tf.cast(x, self.precision)
        # Tensors that the graph refers to: copying constants about would take it seconds.
        uses_winograd = winograd.pays(x, kernel.shape, layer.stride, layer.padding, training=False)
        with tf.init_scope():
            weights = (
                winograd.transform(kernel, x.shape[1:3])
                if uses_winograd
                else tf.cast(kernel, x.dtype)
            )
        if uses_winograd:
            return tf.nn.bias_add(winograd.convolve(x, weights), bias)
        return tf.nn.bias_add(
            convolve(x, weights, layer.stride, layer.padding), tf.cast(bias, x.dtype)
        )

    def keep(self, x: Tensor, layer: keras.Layer) -> Tensor:
        """Any other layer, as it is."""
        return layer(x, training=False)

    def _run_row(self, layers: Sequence[keras.Layer], x: Tensor) -> Tensor:
        for before, layer, after in zip([None, *layers], layers, [*layers[1:], None], strict=False):
            if isinstance(layer, Chain):
                x = layer.wire(x, self._run_row)
            elif isinstance(layer, Conv):
                kernel = _value(layer.kernel)
                bias = _value(layer.bias) if layer.use_bias else np.zeros(layer.width, np.float32)
                if isinstance(after, BatchNorm):
                    scale, offset = _scale_and_offset(after)
                    kernel, bias = kernel * scale, bias * scale + offset
                x = self.convolve(x, layer, kernel, bias)
            elif not isinstance(layer, BatchNorm):
                x = self.keep(x, layer)
            elif not isinstance(before, Conv):  # In a DenseNet, some have no kernel to fold into.
                x = _affine(x, *_scale_and_offset(layer))
        return x


class StockFolding(Folding):
    """The same on symbolic tensors, with new layers that have names of their own."""

    def convolve(self, x: Tensor, layer: Conv, kernel: np.ndarray, bias: np.ndarray) -> Tensor:
        same = layer.stride == 1 and layer.size == 2 * layer.padding + 1
        x = x if same or not layer.padding else keras.layers.ZeroPadding2D(layer.padding)(x)
        padding = "same" if same else "valid"
        stock = keras.layers.Conv2D(
            layer.width, layer.size, layer.stride, padding, groups=layer.groups, name=_name(layer)
        )
        y = stock(x)
        stock.set_weights([kernel, bias])
        return y

    def keep(self, x: Tensor, layer: keras.Layer) -> Tensor:
        # Our initializers are functions, which a saved file cannot hold.
        config = {k: v for k, v in layer.get_config().items() if not k.endswith("_initializer")}
        copy = type(layer).from_config(config | {"name": _name(layer) if layer.weights else None})
        y = copy(x)
        copy.set_weights(layer.get_weights())
        return y


def _name(layer: keras.Layer) -> str:
    return layer.path.removeprefix("model/").replace("/", "_")


def _affine(x: Tensor, scale: np.ndarray, offset: np.ndarray) -> Tensor:
    return keras.layers.Rescaling(scale.tolist(), offset.tolist())(x)


def _scale_and_offset(norm: BatchNorm) -> tuple[np.ndarray, np.ndarray]:
    scale = _value(norm.gamma) / np.sqrt(_value(norm.moving_variance) + EPSILON)
    return scale, _value(norm.beta) - scale * _value(norm.moving_mean)


def _value(weight: keras.Variable) -> np.ndarray:
    with tf.init_scope():  # Also while a graph is being traced.
        return weight.numpy()
