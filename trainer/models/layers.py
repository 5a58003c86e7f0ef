"""Convolution and batch norm with the published semantics, on the quickest TensorFlow kernels."""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from pipeline.images.settings import Preprocessing
from trainer.models import patches, winograd

MOMENTUM = 0.9
EPSILON = 1e-5

Initializer = Callable[[tuple[int, ...], str], np.ndarray]
MeanOverReplicas = Callable[[tf.Tensor], tf.Tensor]


def normalize(images: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    """Raw pixels to float32 with a mean of 0 and a variance of 1."""
    scale = 1 / np.array(preprocessing.std, np.float32)
    return (tf.cast(images, tf.float32) - preprocessing.mean) * scale


class Conv(keras.layers.Layer):
    """A square convolution on [batch, height, width, channels], padded evenly at any stride."""

    def __init__(
        self,
        width: int,
        size: int,
        stride: int = 1,
        *,
        padded: bool = True,
        bias: bool = False,
        groups: int = 1,
        initializer: Initializer,
        name: str,
    ) -> None:
        super().__init__(name=name)
        self.width, self.size, self.stride = width, size, stride
        self.padding = size // 2 if padded else 0
        self.use_bias, self.groups, self.initializer = bias, groups, initializer

    def build(self, shape: tuple[int, ...]) -> None:
        sides = ((side + 2 * self.padding - self.size) // self.stride + 1 for side in shape[1:3])
        self.outputs = math.prod(sides) * self.width
        kernel_shape = (self.size, self.size, shape[-1] // self.groups, self.width)
        self.kernel = self.add_weight(kernel_shape, self.initializer, name="kernel")
        if self.use_bias:
            self.bias = self.add_weight((self.width,), "zeros", name="bias")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        y = quickest(x, tf.convert_to_tensor(self.kernel), self.stride, self.padding, training)
        return tf.nn.bias_add(y, self.bias) if self.use_bias else y


def quickest(x: tf.Tensor, kernel: tf.Tensor, stride: int, pad: int, training: bool) -> tf.Tensor:
    """`convolve`, or Winograd's algorithm where that pays."""
    if winograd.pays(x, kernel.shape, stride, pad, training):
        return winograd.trainable(x, kernel)
    return convolve(x, kernel, stride, pad)


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int, pad: int) -> tf.Tensor:
    """`kernel` is [size, size, a group's channels, width], and `pad` zeros go on every side."""
    sides, size, width = x.shape[1:3], kernel.shape[0], kernel.shape[3]
    if x.shape[0] == 1:  # oneDNN takes hundreds of times longer over one image than over two.
        return convolve(tf.concat([x, x], 0), kernel, stride, pad)[:1]
    if size == 1 and stride > 1 and x.shape[3] % 16:
        # On channels that do not fill its blocks, oneDNN gets this kernel's gradient wrong.
        return convolve(tf.nn.avg_pool2d(x, 1, stride, "VALID"), kernel, 1, 0)
    if sides[0] == sides[1] == size - 2 * pad and x.shape[3] == kernel.shape[2]:
        # With one output, the taps that do not meet padding are a fully connected layer.
        taps = tf.reshape(kernel[pad : size - pad, pad : size - pad], [-1, width])
        return tf.reshape(tf.reshape(x, [-1, taps.shape[0]]) @ taps, [-1, 1, 1, width])
    if patches.pays(x, kernel.shape):
        return patches.convolve(x, kernel, stride, pad)
    if stride == 1 and size == 2 * pad + 1 and min(sides) >= size:
        return tf.nn.conv2d(x, kernel, 1, "SAME")
    # SAME is lopsided at stride 2, and on a map smaller than the kernel oneDNN takes up to 70
    # times longer over its gradient.
    x = tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]]) if pad else x
    return tf.nn.conv2d(x, kernel, stride, "VALID")


class BatchNorm(keras.layers.Layer):
    """Fused batch norm. Each replica keeps moving statistics of its own, unless synchronised."""

    def __init__(
        self, *, synchronize: MeanOverReplicas | None, zero: bool = False, name: str
    ) -> None:
        super().__init__(name=name)
        self.synchronize, self.zero = synchronize, zero

    def build(self, shape: tuple[int, ...]) -> None:
        def vector(name: str, initializer: str, trainable: bool) -> keras.Variable:
            return self.add_weight(
                shape[-1:], initializer, trainable=trainable, autocast=False, name=name
            )

        self.gamma = vector("gamma", "zeros" if self.zero else "ones", True)
        self.beta = vector("beta", "zeros", True)
        self.moving_mean = vector("moving_mean", "zeros", False)
        self.moving_variance = vector("moving_variance", "ones", False)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        gamma, beta = self.gamma.value, self.beta.value
        moving = self.moving_mean.value, self.moving_variance.value
        fused = tf.compat.v1.nn.fused_batch_norm
        if not training:
            return fused(x, gamma, beta, *moving, epsilon=EPSILON, is_training=False)[0]
        if self.synchronize:
            y, *statistics = _normalize_across_replicas(x, gamma, beta, self.synchronize)
        else:
            y, *statistics = fused(x, gamma, beta, epsilon=EPSILON)
        for average, value in zip(moving, statistics, strict=True):
            average.assign_sub((1 - MOMENTUM) * (average - value))
        return y


def _normalize_across_replicas(
    x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, mean_over_replicas: MeanOverReplicas
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns what the fused op would for the global batch: output, mean and unbiased variance."""
    wide = tf.cast(x, tf.float32)
    # One all-reduce in float64: E[x²] - E[x]² cancels badly in float32.
    mean, variance = (tf.cast(m, tf.float64) for m in tf.nn.moments(wide, [0, 1, 2]))
    mean, square = tf.unstack(mean_over_replicas(tf.stack([mean, variance + mean**2])))
    mean, variance = tf.cast(mean, tf.float32), tf.cast(square - mean**2, tf.float32)
    y = (wide - mean) * (gamma * tf.math.rsqrt(variance + EPSILON)) + beta
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    count = tf.cast(tf.size(x) // x.shape[-1] * replicas, tf.float32)
    return tf.cast(y, x.dtype), mean, variance * count / tf.maximum(count - 1, 1)
