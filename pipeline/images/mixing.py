"""Mixup and CutMix between neighbouring samples: drawn on the host, applied on the device."""

from typing import TYPE_CHECKING

import numpy as np

from pipeline.images import sizes
from pipeline.images.settings import Augmentation
from pipeline.images.sizes import Size
from pipeline.runtime import lazy, randomness

if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = lazy.Module("tensorflow")  # The loader's workers only draw.

_TRIES = 64


def draw(
    samples: np.ndarray, examples: np.ndarray, seed: int, settings: Augmentation, size: Size
) -> np.ndarray:
    """float32 [n, 5]: the share that a pixel keeps, and a swapped box's top, left, bottom, right.

    Samples 2k and 2k + 1 are a pair and get the same row, on any number of replicas. A pair
    that shows one example twice, as it may where two epochs meet, is left unmixed.
    """
    draws = randomness.uniform(seed, randomness.Purpose.MIXING, samples // 2, 3 + 2 * _TRIES)
    cuts = draws[:, 0] < (0.5 if settings.mixup and settings.cutmix else bool(settings.cutmix))
    kept = _beta(np.where(cuts, settings.cutmix, settings.mixup), draws[:, 3:])
    sides = np.array(sizes.sides(size))
    half = np.where(cuts[:, None], np.sqrt(1 - kept)[:, None] * sides / 2, 0)
    middle = draws[:, 1:3] * sides
    box = np.hstack([middle - half, middle + half]).round().clip(0, np.tile(sides, 2))
    mix = np.column_stack([np.where(cuts, 1, kept), box]).astype(np.float32)
    mix[np.repeat(examples[::2] == examples[1::2], 2)] = 1, 0, 0, 0, 0
    return mix


def _beta(alpha: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Beta(alpha, alpha) by Jöhnk's method, in logarithms because a small alpha underflows."""
    x, y = np.split(np.log1p(-draws) / alpha[:, None], 2, axis=1)
    total = np.logaddexp(x, y)
    return np.exp(x - total)[np.arange(len(alpha)), (total <= 0).argmax(1)]


def partners(batch: tf.Tensor) -> tf.Tensor:
    """Swaps the two members of each pair along the first axis."""
    return tf.reshape(tf.reverse(tf.reshape(batch, [batch.shape[0] // 2, 2, -1]), [1]), batch.shape)


def apply(images: tf.Tensor, mix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mixed float32 images, and the share [n] of each that is still its own."""
    kept, top, left, bottom, right = (c[:, None, None, None] for c in tf.unstack(mix, axis=1))
    columns = tf.range(images.shape[2], dtype=tf.float32)[:, None]
    rows = tf.range(images.shape[1], dtype=tf.float32)[:, None, None]
    own = tf.where(
        (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right), 0.0, kept
    )
    images = tf.cast(images, tf.float32)
    return own * images + (1 - own) * partners(images), tf.reduce_mean(own, [1, 2, 3])
