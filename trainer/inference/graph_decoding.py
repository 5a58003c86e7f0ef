"""`decode.decode` and `crops.fit` in TensorFlow's operations, which a SavedModel can hold."""

import numpy as np
import tensorflow as tf

from pipeline.images.settings import Preprocessing

_PNG = b"\x89PNG"
# What precedes the EXIF data in JPEG, PNG and WebP, and the bytes between the two.
_EXIF_MARKS = ((b"Exif\0\0", 0), (b"eXIf", 0), (b"EXIF", 4))
_ORIENTATION, _ENTRY_BYTES, _MOST_EXIF = 0x0112, 12, 2**16
_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}
_GREY = (0.299, 0.587, 0.114)


def fitted(file: tf.Tensor, own: Preprocessing) -> tf.Tensor:
    """uint8 [height, width, channels], from a JPEG, PNG, WebP, GIF or BMP file."""
    image = _upright(_decoded(file, own.pixel_range), _orientation(file))
    if own.channels == 1:
        image = tf.round(tf.reduce_sum(image * _GREY, -1, keepdims=True))
    return tf.ensure_shape(tf.cast(_resized(image, own), tf.uint8), own.shape)


def _decoded(file: tf.Tensor, pixel_range: tuple[float, ...]) -> tf.Tensor:
    """float32 RGB from 0 to 255, with white behind transparent parts."""

    def jpeg() -> tf.Tensor:
        return tf.cast(tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE"), tf.float32)

    def deep_png() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(file, 4, tf.uint16), tf.float32)
        low, high = pixel_range[:2] or (0, 65535)
        levels = tf.clip_by_value((values[..., :3] - low) * (255 / (high - low)), 0, 255)
        return tf.concat([tf.round(levels), values[..., 3:] / 257], -1)

    def png() -> tf.Tensor:
        is_deep = tf.strings.substr(file, 24, 1) == b"\x10"
        return tf.cond(is_deep, deep_png, lambda: tf.cast(tf.io.decode_png(file, 4), tf.float32))

    def other() -> tf.Tensor:
        return tf.cast(tf.io.decode_image(file, expand_animations=False), tf.float32)

    image = tf.case([(_starts(file, b"\xff\xd8"), jpeg), (_starts(file, _PNG), png)], other)
    image = tf.ensure_shape(image, [None, None, None])
    bands = tf.shape(image)[2]
    colours = tf.gather(image, tf.range(3) * tf.cast(bands > 2, tf.int32), axis=2)
    return tf.cond(
        bands == 4, lambda: tf.round(255 - (255 - colours) * image[..., 3:] / 255), lambda: colours
    )


def _starts(text: tf.Tensor, start: bytes) -> tf.Tensor:
    return tf.strings.substr(text, 0, len(start)) == start


def _orientation(file: tf.Tensor) -> tf.Tensor:
    """From 1 to 8. EXIF data is a small TIFF file, whose first directory has it."""
    tiff = tf.constant(b"")
    for mark, gap in reversed(_EXIF_MARKS):
        after = tf.strings.split(file, mark, maxsplit=1)[-1] + b"\0" * gap
        after = tf.strings.substr(after, gap, _MOST_EXIF)
        is_tiff = (_starts(after, b"II*\0") | _starts(after, b"MM\0*")) & ~_starts(file, b"II*\0")
        tiff = tf.where(is_tiff, after, tiff)
    data = tf.cast(tf.io.decode_raw(tiff, tf.uint8, fixed_length=_MOST_EXIF), tf.int64)

    def number(at: tf.Tensor, length: int) -> tf.Tensor:
        powers = 256 ** np.arange(length)
        places = tf.minimum(at[..., None] + np.arange(length), _MOST_EXIF - 1)
        weights = tf.where(_starts(tiff, b"II"), powers, powers[::-1])
        return tf.reduce_sum(tf.gather(tf.reshape(data, [-1]), places) * weights, -1)

    directory = number(tf.constant(4, tf.int64), 4)
    entries = directory + 2 + _ENTRY_BYTES * tf.range(number(directory, 2))
    values = tf.where(number(entries, 2) == _ORIENTATION, number(entries + 8, 2), 1)
    found = tf.reduce_max(tf.concat([values, [1]], 0))
    return tf.cast(tf.where(found <= 8, found, 1), tf.int32)


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    image = tf.cond(orientation > 4, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    mirrored = tf.gather([[0, 0], [0, 1], [1, 1], [1, 0]], (orientation - 1) % 4)
    return tf.reverse(image, tf.where(mirrored > 0)[:, 0])


def _resized(image: tf.Tensor, own: Preprocessing) -> tf.Tensor:
    """As Pillow does it: first the width and then the height, and rounded after each."""
    sides, wanted = tf.shape(image, tf.int64)[:2], np.array(own.shape[:2])
    whole = tf.constant(wanted)
    if own.center_crop:
        least = (wanted / own.center_crop).astype(np.int64)
        whole = tf.maximum(least, sides * least[::-1] // sides[::-1])
    shift, scale = -tf.round((whole - wanted) / 2), whole / sides
    for axis in ([False, True], [True, False]):
        image = tf.raw_ops.ScaleAndTranslate(
            images=image[None],
            size=tf.where(axis, wanted.astype(np.int32), tf.shape(image)[:2]),
            scale=tf.cast(tf.where(axis, scale, 1), tf.float32),
            translation=tf.cast(tf.where(axis, shift, 0), tf.float32),
            kernel_type=_KERNELS[own.interpolation],
        )[0]
        image = tf.clip_by_value(tf.floor(image + 0.5), 0, 255)
    return image
