"""A short cut through the decoding rule for plain JPEGs: decode only the crop, at a small scale."""

import functools
import io
import threading
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from PIL import Image

from pipeline.images import decode
from pipeline.images.crops import Box

GROUP = 32  # Crops for each call into TensorFlow, which runs without the interpreter's lock.
_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_EXIF = 0xE1
_TRACING = threading.Lock()  # Or every thread would trace the same graph at the start.


def plain_shape(data: bytes) -> tuple[int, int] | None:
    """(height, width) of a whole, upright, 8-bit grey or colour JPEG; None for anything else."""
    if not (data.startswith(decode.JPEG_START) and data.endswith(decode.JPEG_END)):
        return None
    segments = decode.jpeg_segments(data)
    at = next((segments[marker] for marker in _FRAMES if marker in segments), None)
    if at is None or 0xDA not in segments or data[at + 4] != 8 or data[at + 9] not in (1, 3):
        return None
    if _EXIF in segments and _may_be_turned(data[segments[_EXIF] : segments[0xDA]]):
        return None
    height, width = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8]
    return (height, width) if 0 < height * width <= decode.MAX_PIXELS else None


def _may_be_turned(metadata: bytes) -> bool:
    """Looks for any orientation but "upright". A false alarm only costs the slower path."""
    for tag, upright in (
        (b"\x01\x12\0\x03\0\0\0\x01", b"\0\x01"),  # EXIF tag 0x112, one short, big-endian,
        (b"\x12\x01\x03\0\x01\0\0\0", b"\x01\0"),  # and little-endian.
        (b"\x01\x12\0\x04\0\0\0\x01", b"\0\0\0\x01"),  # Some cameras write a long.
        (b"\x12\x01\x04\0\x01\0\0\0", b"\x01\0\0\0"),
        (b"tiff:Orientation=", b'"1'),  # XMP, as an attribute or an element.
        (b"<tiff:Orientation>", b"1"),
    ):
        at = metadata.find(tag)
        if at >= 0 and not metadata.startswith(upright, at + len(tag)):
            return True
    return False


def decode_crops(
    jobs: dict[int, tuple[bytes, Box]], size: int, channels: int
) -> dict[int, np.ndarray]:
    """Decodes up to GROUP crops, each to no less than `size` a side. Leaves out those that fail."""
    by_ratio: dict[int, list[int]] = defaultdict(list)
    for key, (_, (_, _, height, width)) in jobs.items():
        by_ratio[next(r for r in (8, 4, 2, 1) if r == 1 or min(height, width) >= r * size)].append(
            key
        )
    crops: dict[int, np.ndarray] = {}
    try:
        for ratio, keys in by_ratio.items():
            decoded = _decode_group([jobs[key] for key in keys], ratio, channels)
            crops.update(zip(keys, decoded, strict=False))
    except tf.errors.InvalidArgumentError:
        # One at a time, so that no image's pixels depend on its neighbours.
        for key in jobs.keys() - crops.keys() if len(jobs) > 1 else ():
            crops.update(decode_crops({key: jobs[key]}, size, channels))
    return crops


def _decode_group(jobs: list[tuple[bytes, Box]], ratio: int, channels: int) -> list[np.ndarray]:
    count = 1 << (len(jobs) - 1).bit_length()  # Few graphs, and little padding.
    contents = [data for data, _ in jobs] + [_filler()] * (count - len(jobs))
    boxes = np.array([box for _, box in jobs] + [(0, 0, 8, 8)] * (count - len(jobs)), np.int32)
    # In this thread, so that decoding neither waits for the training step nor delays it.
    with tf.device("CPU:0"), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        with _TRACING:
            graph = _graph(count, ratio, channels)
        crops = graph(tf.constant(contents), tf.constant(boxes // ratio))
    return [np.asarray(memoryview(crop)) for crop in crops]


@functools.cache
def _graph(count: int, ratio: int, channels: int) -> Callable[..., list[tf.Tensor]]:
    def decode_all(contents: tf.Tensor, boxes: tf.Tensor) -> list[tf.Tensor]:
        return [
            tf.io.decode_and_crop_jpeg(
                data, box, channels, ratio, fancy_upscaling=False, dct_method="INTEGER_FAST"
            )
            for data, box in zip(tf.unstack(contents), tf.unstack(boxes), strict=True)
        ]

    specs = tf.TensorSpec([count], tf.string), tf.TensorSpec([count, 4], tf.int32)
    return tf.function(decode_all, autograph=False).get_concrete_function(*specs)


@functools.cache
def _filler() -> bytes:
    file = io.BytesIO()
    Image.new("L", (8, 8)).save(file, "JPEG")
    return file.getvalue()
