"""Looks at some of the training images, and works out the input settings that suit them."""

import logging
import math

import numpy as np

from pipeline.errors import InputError
from pipeline.images import crops, sizes
from pipeline.images.settings import LARGEST_DEFAULT_SIZE, MIN_CROP_AREA, RESIZING_CROPS
from pipeline.images.sizes import Size
from pipeline.index.dataset import Dataset, FileSplit, Split
from pipeline.loading.settings import InputSettings
from pipeline.runtime.schema import Values
from pipeline.sources import pixels

log = logging.getLogger(__name__)

BYTES_FOR_BLOCKS = 10**9
CENTER_CROP = 0.875
# Long side over short side. Beyond WIDE a middle square leaves out nearly half of an image, so
# all of it is stretched to the square. From STRIP on (text lines, spectrograms, scans), what
# matters may lie anywhere and have a direction, so it is neither cropped nor mirrored.
WIDE, STRIP = 1.6, 2.0


def defaults_for(
    dataset: Dataset,
    given: Values,
    strength: float = 1.0,
    center_crop: float = CENTER_CROP,
    usual_size: Size = 0,
) -> Values:
    """`given`, with a value for every setting of `InputSettings` that it leaves open.

    A `strength` below 1 makes the default crops gentler. `center_crop` is the default for photos.
    The default size has the area of `usual_size`, if there is one.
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
    size = given.get("image_size") or _shared_shape(images, usual_size) or usual_size
    size = size or min(int(side), LARGEST_DEFAULT_SIZE)
    thinned = (image[:: 1 + len(image) // 64, :: 1 + len(image) // 64] for image in images)
    planes = (crops.with_channels(image, channels).reshape(-1, channels) for image in thinned)
    levels = np.concatenate(list(planes), dtype=np.float64)
    return {
        "image_size": size,
        "min_crop_area": round(1 - (1 - MIN_CROP_AREA) * strength, 2),
        "crop_padding": int(min(sizes.sides(size)) / 8 * strength),
        "interpolation": "bilinear",
        "center_crop": center_crop if crop == "resized" else 0.0,
        "mean": tuple(float(f"{value:.6g}") for value in levels.mean(0)),
        "std": tuple(float(f"{value:.6g}") or 1.0 for value in levels.std(0)),
    } | values


def _shared_shape(images: list[np.ndarray], usual_size: Size) -> Size | None:
    """A rectangle, if four in five of the images have about one shape that is far from square."""
    height, width = np.median([image.shape[:2] for image in images], axis=0)
    ratios = np.array([image.shape[1] / image.shape[0] for image in images]) * height / width
    if max(height / width, width / height) <= WIDE or np.mean(abs(np.log(ratios)) < 0.15) < 0.8:
        return None
    scale = math.sqrt(sizes.area(usual_size or LARGEST_DEFAULT_SIZE) / (height * width))
    if scale >= 1 and not usual_size and max(height, width) <= sizes.LARGEST_SIDE:
        return sizes.of(int(height), int(width))
    return sizes.of(
        *(min(8 * max(round(x * scale / 8), 1), sizes.LARGEST_SIDE) for x in (height, width))
    )


def warn_of_enlarging(dataset: Dataset, settings: InputSettings) -> None:
    """Where `pipeline.prepare` has left out pixels that training could use."""
    if not (side := dataset.reading.shrunk_to):
        return
    own, size = settings.augmentation, settings.preprocessing.image_size
    wanted = crops.short_side_for(size, own.min_crop_area if own.crop in RESIZING_CROPS else 1)
    if side < wanted:
        log.warning(
            "The images were prepared at a short side of %d px, so training at %s px enlarges "
            "some of its crops. --short_side=%d keeps their detail.",
            side,
            size,
            wanted,
        )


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
