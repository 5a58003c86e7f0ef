"""The settings of the input pipeline. Those left at None are filled in from the data."""

from dataclasses import dataclass
from typing import Literal

from pipeline.schema import setting

Interpolation = Literal["bilinear", "bicubic"]


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """What every command that may download or convert needs."""

    cache_dir: str | None = setting(
        None,
        "Where indexes, conversions and downloads are kept. By default ~/.cache/resnet-trainer.",
        resumable=True,
    )


@dataclass(frozen=True, kw_only=True)
class DataSettings(CacheSettings):
    """Which data, and how its labels are read."""

    data: str | None = setting(
        None,
        "A folder or a file, gs://BUCKET/PATH, tfds:NAME or 'sample'. See docs/data.md.",
        resumable=True,
    )
    task: Literal["classification", "regression"] | None = setting(
        None, "What the targets are. By default, what they look like."
    )
    target_columns: tuple[str, ...] | None = setting(
        None, "The columns of a CSV or Parquet file that hold the targets, if that is unclear."
    )
    holdout: float = setting(
        0.1,
        "Share of the images that becomes the validation split where there is none.",
        at_least=0,
        below=1,
    )


@dataclass(frozen=True, kw_only=True)
class InputSettings(DataSettings):
    """How examples become batches of pixels."""

    seed: int = setting(
        0, "Seeds the order, the augmentation and the initial weights.", at_least=0, below=2**53
    )
    batch_size: int | None = setting(
        None,
        "Images in a step, over all replicas. By default 16 to 256, by the size of the data, or "
        "more for many replicas.",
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
    crop: Literal["resized", "stretched", "pad", "none"] | None = setting(
        None,
        "Random crop in training. By default resized for photos, stretched for wide or tall ones, "
        "pad for images under 80 px, and none for strips and for regression.",
    )
    min_crop_area: float | None = setting(
        None,
        "Smallest share of a photo that a resized crop keeps. By default 0.08.",
        above=0,
        at_most=1,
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
        "(digits, letters), strips and regression.",
    )
    center_crop: float | None = setting(
        None,
        "Share of the short side that scoring keeps; 0 stretches the whole image. By default "
        "0.875 with resized crops, else 0.",
        at_least=0,
        at_most=1,
    )
    interpolation: Interpolation | None = setting(
        None, "The filter with which scoring resizes. By default bilinear."
    )
    repeats: int = setting(
        1, "Differently augmented copies of each image in a batch.", at_least=1, at_most=64
    )
    randaugment: float = setting(
        0.0, "RandAugment's magnitude; 0 for none.", at_least=0, at_most=10
    )
    randaugment_ops: int = setting(
        2, "Operations that RandAugment draws, each applied half the time.", at_least=1, at_most=16
    )
    color_jitter: float = setting(
        0.0, "Largest change of brightness, contrast and saturation.", at_least=0, at_most=1
    )
    random_erasing: float = setting(
        0.0, "Share of the images in which a box turns to noise.", at_least=0, at_most=1
    )
    mixup: float = setting(0.0, "Mixup's alpha; 0 for none.", at_least=0, at_most=2)
    cutmix: float = setting(
        0.0,
        "CutMix's alpha; 0 for none. With mixup, each gets half the pairs.",
        at_least=0,
        at_most=2,
    )

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)
