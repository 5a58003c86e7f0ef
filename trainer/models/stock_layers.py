"""Has Keras's own convolution and batch norm train on the kernels that our networks use.

Their weights, their config and what they compute stay the same.
"""

import functools
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.models import layers


def use_our_kernels(layer: keras.Layer) -> None:
    """Subclasses and unusual options are left as they are."""
    if type(layer) is keras.layers.Conv2D and _is_plain_conv(layer):
        layer.convolution_op = functools.partial(_convolve, layer, layer.convolution_op)
    if type(layer) is keras.layers.BatchNormalization and _is_plain_norm(layer):
        layer.call = functools.partial(_normalize, layer, layer.call)


def _is_plain_conv(conv: keras.layers.Conv2D) -> bool:
    """Square, and padded alike on every side."""
    (size, other_size), (stride, other_stride) = conv.kernel_size, conv.strides
    is_even = conv.padding == "valid" or size == 1 or (stride == 1 and size % 2 == 1)
    usual = size, stride, (1, 1), "channels_last"
    return is_even and (other_size, other_stride, conv.dilation_rate, conv.data_format) == usual


def _is_plain_norm(norm: keras.layers.BatchNormalization) -> bool:
    is_usual = norm.scale and norm.center and not (norm.synchronized or norm.renorm)
    return is_usual and norm.axis in (-1, 3) and norm.epsilon >= layers.EPSILON


def _convolve(
    conv: keras.layers.Conv2D, original: Callable, x: tf.Tensor, kernel: keras.Variable
) -> tf.Tensor:
    if not x.shape.is_fully_defined():
        return original(x, kernel)
    pad = conv.kernel_size[0] // 2 * (conv.padding == "same")
    return layers.quickest(x, tf.convert_to_tensor(kernel), conv.strides[0], pad, conv.trainable)


def _normalize(
    norm: keras.layers.BatchNormalization,
    original: Callable,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    is_map = len(inputs.shape) == 4 and inputs.shape.is_fully_defined()
    if not (training and norm.trainable and is_map and mask is None):
        return original(inputs, training, mask)
    y, mean, variance = tf.compat.v1.nn.fused_batch_norm(
        tf.cast(inputs, norm.compute_dtype), norm.gamma.value, norm.beta.value, epsilon=norm.epsilon
    )
    biased = variance * (1 - 1 / math.prod(inputs.shape[:3]))  # Keras averages that one.
    for average, value in (norm.moving_mean.value, mean), (norm.moving_variance.value, biased):
        average.assign_sub((1 - norm.momentum) * (average - value))
    return y
