"""Looks at some of the training images, and fills in the input settings that suit them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from pipeline import crops, decode, order
from pipeline.errors import InputError
from pipeline.index import ArraySplit, Dataset, Split
from pipeline.settings import InputSettings, Interpolation

S = TypeVar("S")

PHOTO_SIDE = 80  # Images whose short side is below this are shifted, not cropped and resized.
LARGEST_DEFAULT_SIZE = 224
MIN_CROP_AREA = 0.08
CENTER_CROP = 0.875
# Long side over short side. Beyond WIDE a middle square leaves out nearly half of an image, so
# all of it is stretched to the square. From STRIP on (text lines, spectrograms, scans), what
# matters may lie anywhere and have a direction, so it is neither cropped nor mirrored.
WIDE, STRIP = 1.6, 2.0


@dataclass(frozen=True)
class Preprocessing:
    """All that must be done to an image before a trained model sees it."""

    image_size: int
    channels: int
    center_crop: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: Interpolation = "bilinear"

    @classmethod
    def of(cls, settings: InputSettings) -> "Preprocessing":
        """From settings that `suit` has filled in."""
        return cls(**{name: getattr(settings, name) for name in cls.__annotations__})


def fill(settings: S, **defaults: Any) -> S:
    """Gives each setting that is still None its default."""
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **unset)  # type: ignore[type-var]


def suit(
    settings: Any, dataset: Dataset, strength: float = 1.0, center_crop: float = CENTER_CROP
) -> Any:
    """Returns `settings` (InputSettings or a subclass) with no input setting left at None.

    A `strength` below 1 makes the default crops gentler. `center_crop` is the default for photos.
    """
    images = _some_images(dataset.train)
    native = max(image.shape[2] for image in images)
    short, long = np.median([sorted(image.shape[:2]) for image in images], axis=0).astype(int)
    is_photo, classifies = bool(short >= PHOTO_SIDE), bool(dataset.classes)
    aspect = _aspect(images)
    is_varied = classifies and aspect < STRIP
    photo_crop = "stretched" if aspect > WIDE else "resized"
    settings = fill(
        settings,
        task="classification" if classifies else "regression",
        channels=native,
        crop=(photo_crop if is_photo else "pad") if is_varied else "none",
        flip=is_varied and (is_photo or native > 1),
        batch_size=batch_size(len(dataset.train)),
    )
    check_channels(settings.channels, native)
    ordinary = images[0].dtype == np.uint8 and settings.channels in (1, 3)
    if (settings.randaugment or settings.color_jitter) and not ordinary:
        raise InputError("randaugment and color_jitter need 8-bit grey or colour images.")
    side = short if settings.crop in ("resized", "stretched") else long
    size = settings.image_size or min(int(side), LARGEST_DEFAULT_SIZE)
    thinned = (image[:: 1 + len(image) // 64, :: 1 + len(image) // 64] for image in images)
    planes = (crops.with_channels(image, settings.channels) for image in thinned)
    pixels = np.concatenate([p.reshape(-1, settings.channels) for p in planes], dtype=np.float64)
    settings = fill(
        settings,
        image_size=size,
        min_crop_area=round(1 - (1 - MIN_CROP_AREA) * strength, 2),
        crop_padding=int(size / 8 * strength),
        interpolation="bilinear",
        center_crop=center_crop if settings.crop == "resized" else 0.0,
        mean=tuple(float(f"{value:.6g}") for value in pixels.mean(0)),
        std=tuple(float(f"{value:.6g}") or 1.0 for value in pixels.std(0)),
    )
    for name in ("mean", "std"):
        if len(getattr(settings, name)) not in (1, settings.channels):
            raise InputError(
                f"{name} needs one value, or one for each of {settings.channels} channels."
            )
    return settings


def is_wide(split: Split) -> bool:
    """Whether the images are too wide, or too tall, for their middle square to stand for them."""
    return _aspect(_some_images(split)) > WIDE


def _aspect(images: list[np.ndarray]) -> float:
    """The long side over the short side that a fifth of the images reach."""
    ratios = [max(image.shape[:2]) / min(image.shape[:2]) for image in images]
    return float(np.quantile(ratios, 0.8, method="higher"))


def check_channels(wanted: int, native: int) -> None:
    """Only grey and colour can be turned into each other."""
    if wanted != native and {wanted, native} != {1, 3}:
        raise InputError(f"channels is {wanted}, but the images have {native}.")


def white(split: Split) -> float | None:
    """The value of a white pixel, or None for floats that are on no usual scale."""
    if not isinstance(split, ArraySplit) or split.images.dtype == np.uint8:
        return 255.0
    low, high = split.images.min(), split.images.max()
    return None if low < 0 or 1.01 < high < 64 or high > 256 else 1.0 if high < 64 else 255.0


def batch_size(examples: int) -> int:
    """Small data sets get small batches, so that an epoch still has some steps."""
    sizes = ((100_000, 256), (20_000, 128), (2_000, 64), (200, 32), (0, 16))
    return next(size for least, size in sizes if examples >= least)


def _some_images(split: Split) -> list[np.ndarray]:
    """A fixed draw of [height, width, channels] images. Large photos come scaled down."""
    count = 512 if isinstance(split, ArraySplit) else 64
    chosen = np.unique(order.hashes(0, order.Purpose.ORDER, np.arange(count)) % len(split))
    if isinstance(split, ArraySplit):
        return list(split.images[split.rows[chosen]])
    images = []
    for example in chosen.tolist():
        with suppress(decode.Unreadable):
            image = decode.decode(split.read(example), LARGEST_DEFAULT_SIZE)
            image.thumbnail((4 * LARGEST_DEFAULT_SIZE,) * 2)
            images.append(np.atleast_3d(np.asarray(image)))
    if not images:
        raise InputError(f"No training image can be decoded, such as {split.name(0)}.")
    return images
