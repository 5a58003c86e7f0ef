"""3x3 convolution by Winograd's algorithm (Lavin and Gray, 2016), for a CPU.

In tiles of 4x4 it takes a quarter of the multiplications, and oneDNN has no such kernel for these
processors. A tile's span is the two more pixels a side that it depends on.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from pipeline.runtime import machine

# The polynomials are evaluated here and at infinity. These round less than 0, ±1 and ±2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
_LARGEST_TILE = len(_POINTS) - 1


def pays(x: tf.Tensor, kernel: tuple[int, ...], stride: int, pad: int, training: bool) -> bool:
    """With fewer channels or pixels, moving the data costs more than the arithmetic saves.

    Training gains sooner, since the direct gradient of a kernel is slow.
    """
    batch, side, _, channels = x.shape
    fits = batch and x.dtype == tf.float32 and (kernel[0], stride, pad) == (3, 1, 1)
    if not fits or machine.has_gpu():
        return False
    wide = min(channels, kernel[3]) >= (64 if training else 128)
    return wide and side > 1 and batch >= 8 and batch * side**2 >= 192


@tf.custom_gradient
def trainable(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """`convolve` with a plain kernel. It keeps only `x` for the gradient, not its larger spans."""

    def gradients(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Without the dependency, every layer would fill memory long before its turn.
        with tf.control_dependencies([dy]):
            with tf.GradientTape() as tape:
                tape.watch(kernel)
                turned = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
                dx = convolve(dy, transform(turned, x.shape[1]))
            return dx, tape.gradient(dx, kernel, x)  # The product of dx and x is that of dy and y.

    with tf.control_dependencies([x]):
        return convolve(x, transform(kernel, x.shape[1])), gradients


def transform(kernel: tf.Tensor, side: int) -> tf.Tensor:
    """[3, 3, channels, width] to [span * span, channels, width], for maps of this side."""
    span = _tiling(side)[1] + 2
    # The leading 1, here and below, picks oneDNN's batched product, which is the quicker.
    values = tf.matmul(_on_both_axes(_powers(span, 3)), tf.reshape(kernel, [1, 9, -1]))
    return tf.reshape(values, [span**2, *kernel.shape[2:]])


def convolve(x: tf.Tensor, transformed: tf.Tensor) -> tf.Tensor:
    """With a padding of 1."""
    batch, side, _, channels = x.shape
    tiles, tile = _tiling(side)
    span = tile + 2
    # Spans overlap, so one banded matrix pads, cuts and transforms all of them along an axis.
    band = np.zeros((span, tiles, tile * tiles + 2), np.float32)
    for n in range(tiles):
        band[:, n, n * tile : n * tile + span] = np.linalg.inv(_powers(span, span)).T
    into = band.reshape(span * tiles, -1)[:, 1 : side + 1]
    y = tf.matmul(into, tf.reshape(x, [batch, side, -1]))
    y = tf.matmul(into, tf.reshape(y, [-1, side, channels]))
    y = tf.transpose(tf.reshape(y, [batch, span, tiles, span, -1]), [1, 3, 0, 2, 4])
    y = tf.reshape(y, [span**2, -1, channels]) @ transformed
    y = tf.matmul(_on_both_axes(_powers(span, tile).T), tf.reshape(y, [1, span**2, -1]))
    y = tf.transpose(tf.reshape(y, [tile, tile, batch * tiles, tiles, -1]), [2, 0, 3, 1, 4])
    y = tf.reshape(y, [batch, tile * tiles, tile * tiles, -1])
    return tf.slice(y, [0] * 4, [batch, side, side, y.shape[3]]) if side < tile * tiles else y


def _tiling(side: int) -> tuple[int, int]:
    """The fewest tiles that cover a side, and the smallest size at which they do."""
    tiles = -(-side // _LARGEST_TILE)
    return tiles, -(-side // tiles)


def _on_both_axes(matrix: np.ndarray) -> np.ndarray:
    """The same map, applied to the rows and the columns of a flattened square."""
    return np.kron(matrix, matrix).astype(np.float32)


def _powers(points: int, count: int) -> np.ndarray:
    """[points, count]: maps a polynomial's coefficients to its values."""
    finite = np.vander(_POINTS[: points - 1], count, increasing=True)
    return np.vstack([finite, np.eye(count)[-1]])
