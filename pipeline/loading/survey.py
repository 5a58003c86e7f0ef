"""Looks at some of the training images, and works out the input settings that suit them."""

import logging

import numpy as np

from pipeline.errors import InputError
from pipeline.images import crops
from pipeline.images.settings import RESIZING_CROPS
from pipeline.index.dataset import Dataset, FileSplit, Split
from pipeline.runtime.schema import Values
from pipeline.sources import pixels

log = logging.getLogger(__name__)

LARGEST_DEFAULT_SIZE = 224
MIN_CROP_AREA = 0.08
BYTES_FOR_BLOCKS = 10**9
CENTER_CROP = 0.875
# Long side over short side. Beyond WIDE a middle square leaves out nearly half of an image, so
# all of it is stretched to the square. From STRIP on (text lines, spectrograms, scans), what
# matters may lie anywhere and have a direction, so it is neither cropped nor mirrored.
WIDE, STRIP = 1.6, 2.0


def defaults_for(
    dataset: Dataset, given: Values, strength: float = 1.0, center_crop: float = CENTER_CROP
) -> Values:
    """`given`, with a value for every setting of `InputSettings` that it leaves open.

    A `strength` below 1 makes the default crops gentler. `center_crop` is the default for photos.
    """
    if "pixel_range" not in given:
        given = {"pixel_range": pixels.pixel_range(dataset)} | given
    images = pixels.some_images(dataset.train, given["pixel_range"])
    native, aspect = max(image.shape[2] for image in images), _aspect(images)
    short, long = np.median([sorted(image.shape[:2]) for image in images], axis=0).astype(int)
    is_photo = bool(short >= crops.PHOTO_SIDE)
    may_vary = dataset.task != "regression" and aspect < STRIP  # A crop may change an amount.
    photo_crop = "stretched" if aspect > WIDE else "resized"
    values: Values = {
        "channels": pixels.usual_channels(dataset.train, images),
        "crop": (photo_crop if is_photo else "pad") if may_vary else "none",
        "flip": may_vary and (is_photo or native > 1),
        "batch_size": batch_size(len(dataset.train)),
        "shuffle": _shuffle(dataset.train),
    } | given
    channels, crop = values["channels"], values["crop"]
    crops.check_channels(channels, native)
    if channels < native == 4:
        log.info("The images have a fourth band, which is left out. --channels=4 trains on it too.")
    is_ordinary = images[0].dtype == np.uint8 and channels in (1, 3)
    if (given.get("randaugment") or given.get("color_jitter")) and not is_ordinary:
        raise InputError("randaugment and color_jitter need 8-bit grey or colour images.")
    for name in given.keys() & {"mean", "std"}:
        if len(given[name]) not in (1, channels):
            raise InputError(f"{name} needs one value, or one for each of {channels} channels.")
    side = short if crop in RESIZING_CROPS else long
    size = given.get("image_size") or min(int(side), LARGEST_DEFAULT_SIZE)
    thinned = (image[:: 1 + len(image) // 64, :: 1 + len(image) // 64] for image in images)
    planes = (crops.with_channels(image, channels).reshape(-1, channels) for image in thinned)
    levels = np.concatenate(list(planes), dtype=np.float64)
    return {
        "image_size": size,
        "min_crop_area": round(1 - (1 - MIN_CROP_AREA) * strength, 2),
        "crop_padding": int(size / 8 * strength),
        "interpolation": "bilinear",
        "center_crop": center_crop if crop == "resized" else 0.0,
        "mean": tuple(float(f"{value:.6g}") for value in levels.mean(0)),
        "std": tuple(float(f"{value:.6g}") or 1.0 for value in levels.std(0)),
    } | values


def _shuffle(split: Split) -> str:
    is_streamed = isinstance(split, FileSplit) and split.ranges
    return "blocks" if is_streamed and split.rows["length"].sum() >= BYTES_FOR_BLOCKS else "global"


def is_wide(split: Split) -> bool:
    """Whether the images are too wide, or too tall, for their middle square to stand for them."""
    return _aspect(pixels.some_images(split)) > WIDE


def _aspect(images: list[np.ndarray]) -> float:
    """The long side over the short side that a fifth of the images reach."""
    ratios = [max(image.shape[:2]) / min(image.shape[:2]) for image in images]
    return float(np.quantile(ratios, 0.8, method="higher"))


def batch_size(examples: int) -> int:
    """Small data sets get small batches, so that an epoch still has some steps."""
    sizes = ((100_000, 256), (20_000, 128), (2_000, 64), (200, 32), (0, 16))
    return next(size for least, size in sizes if examples >= least)
