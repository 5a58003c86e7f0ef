"""The settings of the input pipeline. Those left at None are filled in from the data."""

from dataclasses import dataclass
from typing import Literal

from pipeline.schema import setting


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Which data, and how its labels are read."""

    data: str | None = setting(
        None, "The data: a folder or a file, or 'sample'. See docs/data.md.", resumable=True
    )
    task: Literal["classification", "regression"] | None = setting(
        None, "What the targets are. By default, what they look like."
    )
    holdout: float = setting(
        0.1,
        "Share of the images that becomes the validation split where there is none.",
        at_least=0,
        below=1,
    )
    cache_dir: str | None = setting(
        None, "Where indexes are kept. By default ~/.cache/resnet-trainer.", resumable=True
    )


@dataclass(frozen=True, kw_only=True)
class InputSettings(DataSettings):
    """How examples become batches of pixels."""

    seed: int = setting(
        0, "Seeds the order, the augmentation and the initial weights.", at_least=0, below=2**53
    )
    batch_size: int | None = setting(
        None,
        "Images in a step, over all replicas. By default 16 to 256, by the size of the data.",
        at_least=1,
        at_most=2**20,
    )
    image_size: int | None = setting(
        None,
        "Side of the square that the model sees. By default the images' own, up to 224.",
        at_least=1,
        at_most=4096,
    )
    channels: int | None = setting(
        None, "1 for grey, 3 for colour. By default what the images have.", at_least=1
    )
    mean: tuple[float, ...] | None = setting(
        None, "Subtracted from each channel, in the pixels' units. By default measured."
    )
    std: tuple[float, ...] | None = setting(
        None, "Divides each channel. By default measured.", above=0
    )
    crop: Literal["resized", "pad", "none"] | None = setting(
        None,
        "Random crop in training. By default resized for photos, pad for images under 80 px, "
        "and none for regression.",
    )
    min_crop_area: float = setting(
        0.08, "Smallest share of a photo that a resized crop keeps.", above=0, at_most=1
    )
    crop_padding: int | None = setting(
        None,
        "Largest shift of a pad crop, in pixels. By default an eighth of the image.",
        at_least=0,
        at_most=1024,
    )
    flip: bool | None = setting(
        None,
        "Mirror half of the training images. By default on, except for small grey images "
        "(digits, letters) and regression.",
    )
    center_crop: float | None = setting(
        None,
        "Share of the short side that scoring keeps; 0 stretches the whole image. By default "
        "0.875 with resized crops, else 0.",
        at_least=0,
        at_most=1,
    )
