"""Looks at some of a split's images, for their channels and the range of their values."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from pipeline.errors import InputError
from pipeline.images import decode, jpeg, levels
from pipeline.index.dataset import ArraySplit, Dataset, FileSplit, Split
from pipeline.runtime import randomness
from pipeline.runtime.threads import in_threads

log = logging.getLogger(__name__)

FILES, ARRAYS = 64, 512  # How many are looked at.
SIDE = 224  # Large images come scaled down, to no less than this.


def some_images(split: Split, pixel_range: Sequence[float] = ()) -> list[np.ndarray]:
    """A fixed draw of [height, width, channels] images."""
    if isinstance(split, ArraySplit):
        return list(split.images[split.rows[_draw(len(split), ARRAYS)]])
    images = []
    for data in _read(split, _draw(len(split), FILES)):
        with suppress(decode.Unreadable):
            images.append(_shrunk(decode.decode(data, SIDE, pixel_range)))
    if not images:
        raise InputError(f"No training image can be decoded, such as {split.name(0)}.")
    return images


def short_sides(split: Split) -> Iterator[int]:
    """Those of the same draw, at their full size."""
    if isinstance(split, ArraySplit):
        yield min(split.images.shape[1:3])
        return
    for data in _read(split, _draw(len(split), FILES)):
        with suppress(decode.Unreadable):
            yield min((jpeg.plain_frame(data) or decode.decode(data).shape)[:2])


def usual_channels(split: Split, images: list[np.ndarray]) -> int:
    """A file's fourth band is left out, so that colour works as it does everywhere."""
    most = max(image.shape[2] for image in images)
    return 3 if most == 4 and isinstance(split, FileSplit) else most


def pixel_range(dataset: Dataset) -> tuple[float, ...]:
    """That of the training images, or nothing if they are of 8 bits."""
    found = dataset.pixel_range or measure(some_files(dataset.train))
    if found and not dataset.pixel_range:
        log.info("The images are not of 8 bits. %s", describe(found))
    return found


def describe(found: Sequence[float]) -> str:
    values = (
        f"The values {found[0]:g} to {found[1]:g} become"
        if len(found) == 2
        else "Each band's range becomes"
    )
    return f"{values} black to white: see --pixel_range."


def measure(files: Iterable[bytes]) -> tuple[float, ...]:
    samples = []
    for data in files:
        with suppress(decode.Unreadable):
            if not data.startswith(decode.JPEG_START) and (raster := decode.values(data)).is_deep:
                samples.append(raster.sample())
    return levels.measure(samples)


def some_files(split: Split) -> Iterable[bytes]:
    """Some of each ending, so that a few TIFFs among many JPEGs are seen too."""
    if not isinstance(split, FileSplit) or not len(split):
        return ()
    last = (
        split.names.text[split.names.bounds[split.rows["member"] + 1] - 1] | 0x20
    )  # In lower case.
    before = split.names.text[split.names.bounds[split.rows["member"] + 1] - 2] | 0x20
    endings = np.where(before >= ord("a"), before.astype(int) << 8 | last, 0)
    found, counts = np.unique(endings, return_counts=True)
    kinds = (np.flatnonzero(endings == x) for x in found[np.argsort(-counts)[:8]])
    return (data for kind in kinds for data in _read(split, kind[_draw(len(kind), FILES)]))


def _read(split: FileSplit, examples: np.ndarray) -> Iterable[bytes]:
    if split.ranges:  # One after another, they would take seconds.
        return in_threads(split.read, examples.tolist(), FILES // 2)
    return map(split.read, examples.tolist())


def _draw(size: int, count: int) -> np.ndarray:
    return np.unique(randomness.hashes(0, randomness.Purpose.ORDER, np.arange(count)) % size)


def _shrunk(pixels: np.ndarray) -> np.ndarray:
    if max(pixels.shape[:2]) <= 4 * SIDE:
        return pixels
    if pixels.shape[2] not in (1, 3):
        step = max(pixels.shape[:2]) // (2 * SIDE)
        return pixels[::step, ::step].copy()
    image = decode.to_pillow(pixels)
    image.thumbnail((4 * SIDE,) * 2)
    return np.atleast_3d(np.asarray(image))
