"""Convolution on a small map as two matrix products, for a CPU.

On a few pixels, oneDNN spends longer on rearranging a large kernel than on using it. A product
takes the kernel as it lies in memory, and so do the products of its gradients.
"""

import math

import numpy as np
import tensorflow as tf

from pipeline.runtime import machine

_CHANNELS_A_PIXEL = 8


def pays(x: tf.Tensor, kernel: tuple[int, ...]) -> bool:
    """Picking the patches costs as much as the convolution once there is a pixel a channel."""
    batch, height, width, channels = x.shape
    fits = batch and kernel[0] > 1 and kernel[2] == channels and x.dtype == tf.bfloat16
    return bool(fits) and _CHANNELS_A_PIXEL * height * width <= kernel[3] and not machine.has_gpu()


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int, pad: int) -> tf.Tensor:
    """As `layers.convolve`."""
    (batch, *sides, channels), size = x.shape, kernel.shape[0]
    rows, columns = (_picks(side, size, stride, pad) for side in sides)
    picks = np.einsum("aih,bjw->abijhw", rows, columns).reshape(-1, math.prod(sides))
    patches = tf.matmul(tf.constant(picks, x.dtype), tf.reshape(x, [batch, -1, channels]))
    taps = tf.reshape(kernel, [size * size * channels, -1])
    y = tf.reshape(patches, [-1, taps.shape[0]]) @ taps
    return tf.reshape(y, [batch, len(rows), len(columns), -1])


def _picks(side: int, size: int, stride: int, pad: int) -> np.ndarray:
    """[outputs, taps, side]: 1 at the pixel that each tap meets, unless it meets the padding."""
    met = np.arange(-pad, side + pad - size + 1, stride)[:, None] + np.arange(size)
    return (met[..., None] == np.arange(side)).astype(np.float32)
