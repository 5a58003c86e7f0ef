"""3x3 convolution by Winograd's algorithm (Lavin and Gray, 2016), for a CPU.

In tiles of 4x4 it takes a quarter of the multiplications, and oneDNN has no such kernel for these
processors. A tile's span is the two more pixels a side that it depends on.
"""

from collections.abc import Callable, Sequence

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
    batch, height, width, channels = x.shape
    fits = (
        batch
        and x.dtype == tf.float32
        and (kernel[0], kernel[2], stride, pad) == (3, channels, 1, 1)
    )
    if not fits or machine.has_gpu():
        return False
    wide = min(channels, kernel[3]) >= (64 if training else 128)
    return wide and min(height, width) > 1 and batch >= 8 and batch * height * width >= 192


@tf.custom_gradient
def trainable(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """`convolve` with a plain kernel. It keeps only `x` for the gradient, not its larger spans."""

    def gradients(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Without the dependency, every layer would fill memory long before its turn.
        with tf.control_dependencies([dy]):
            with tf.GradientTape() as tape:
                tape.watch(kernel)
                turned = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
                dx = convolve(dy, transform(turned, x.shape[1:3]))
            return dx, tape.gradient(dx, kernel, x)  # The product of dx and x is that of dy and y.

    with tf.control_dependencies([x]):
        return convolve(x, transform(kernel, x.shape[1:3])), gradients


def transform(kernel: tf.Tensor, sides: Sequence[int]) -> tf.Tensor:
    """[3, 3, channels, width] to [pixels of a span, channels, width], for maps with these sides."""
    matrix = _on_both_axes(*(_powers(_tiling(side)[1] + 2, 3) for side in sides))
    # The leading 1, here and below, picks oneDNN's batched product, which is the quicker.
    values = tf.matmul(matrix, tf.reshape(kernel, [1, 9, -1]))
    return tf.reshape(values, [len(matrix), *kernel.shape[2:]])


def convolve(x: tf.Tensor, transformed: tf.Tensor) -> tf.Tensor:
    """With a padding of 1."""
    batch, height, width, channels = x.shape
    (rows, tall), (columns, wide) = _tiling(height), _tiling(width)
    y = tf.matmul(_into_spans(height), tf.reshape(x, [batch, height, -1]))
    y = tf.matmul(_into_spans(width), tf.reshape(y, [-1, width, channels]))
    y = tf.transpose(tf.reshape(y, [batch, tall + 2, rows, wide + 2, -1]), [1, 3, 0, 2, 4])
    y = tf.reshape(y, [transformed.shape[0], -1, channels]) @ transformed
    back = _on_both_axes(_powers(tall + 2, tall).T, _powers(wide + 2, wide).T)
    y = tf.matmul(back, tf.reshape(y, [1, transformed.shape[0], -1]))
    y = tf.transpose(tf.reshape(y, [tall, wide, batch * rows, columns, -1]), [2, 0, 3, 1, 4])
    y = tf.reshape(y, [batch, tall * rows, wide * columns, -1])
    return (
        y
        if y.shape[1:3] == (height, width)
        else tf.slice(y, [0] * 4, [batch, height, width, y.shape[3]])
    )


def _into_spans(side: int) -> np.ndarray:
    """Spans overlap, so one banded matrix pads, cuts and transforms all of them along an axis."""
    tiles, tile = _tiling(side)
    span = tile + 2
    band = np.zeros((span, tiles, tile * tiles + 2), np.float32)
    for n in range(tiles):
        band[:, n, n * tile : n * tile + span] = np.linalg.inv(_powers(span, span)).T
    return band.reshape(span * tiles, -1)[:, 1 : side + 1]


def _tiling(side: int) -> tuple[int, int]:
    """The fewest tiles that cover a side, and the smallest size at which they do."""
    tiles = -(-side // _LARGEST_TILE)
    return tiles, -(-side // tiles)


def _on_both_axes(on_rows: np.ndarray, on_columns: np.ndarray) -> np.ndarray:
    """Two maps as one, for a flattened rectangle."""
    return np.kron(on_rows, on_columns).astype(np.float32)


def _powers(points: int, count: int) -> np.ndarray:
    """[points, count]: maps a polynomial's coefficients to its values."""
    finite = np.vander(_POINTS[: points - 1], count, increasing=True)
    return np.vstack([finite, np.eye(count)[-1]])
