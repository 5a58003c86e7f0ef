"""How an image becomes the pixels that a model sees."""

import operator
from dataclasses import dataclass
from typing import Literal

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.images.sizes import Size
from pipeline.runtime.schema import derived, optional, parsed_by, setting

LARGEST_DEFAULT_SIZE, MIN_CROP_AREA = 224, 0.08
RESIZING_CROPS = ("resized", "stretched")  # They cut out a random box, and resize it.


@dataclass(frozen=True, kw_only=True)
class Levels:
    """The scale of images that are not of 8 bits."""

    pixel_range: tuple[float, ...] = optional(
        (),
        "LOW,HIGH: the values that become black and white in image files that are not of 8 bits. "
        "By default measured.",
    )

    def __post_init__(self) -> None:
        if len(self.pixel_range) % 2 or any(
            map(operator.ge, self.pixel_range[::2], self.pixel_range[1::2], strict=False)
        ):
            raise InputError(
                "pixel_range must be LOW,HIGH with LOW below HIGH, or a pair for each band."
            )


@dataclass(frozen=True, kw_only=True)
class Preprocessing(Levels):
    """Preprocessing, which stays with the trained model."""

    image_size: Size = parsed_by(
        sizes.parse,
        derived(
            "Side of the square that the model sees, or HEIGHTxWIDTH. By default the images' own, "
            "up to the area of 224x224. It is a square unless they share a shape far from one."
        ),
    )
    channels: int = derived(
        "1 for grey, 3 for colour. By default what the images have.", at_least=1
    )
    center_crop: float = derived(
        "Share of the short side that scoring keeps; 0 stretches the whole image. By default "
        "0.875 with resized crops, else 0.",
        at_least=0,
        at_most=1,
    )
    mean: tuple[float, ...] = derived(
        "Subtracted from each channel, in the pixels' units. By default measured."
    )
    std: tuple[float, ...] = derived("Divides each channel. By default measured.", above=0)
    interpolation: Literal["bilinear", "bicubic"] = derived(
        "The filter with which scoring resizes. By default bilinear."
    )

    @property
    def shape(self) -> tuple[int, int, int]:
        """An image's height, width and channels."""
        return *sizes.sides(self.image_size), self.channels


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Augmentation, in training only."""

    crop: Literal["resized", "stretched", "pad", "none"] = derived(
        "Random crop in training. By default resized for photos, stretched for wide or tall ones, "
        "pad for images under 80 px, and none for strips and for regression.",
    )
    min_crop_area: float = derived(
        "Smallest share of a photo that a resized crop keeps. By default 0.08.",
        above=0,
        at_most=1,
    )
    crop_padding: int = derived(
        "Largest shift of a pad crop, in pixels. By default an eighth of the image.",
        at_least=0,
        at_most=1024,
    )
    flip: bool = derived(
        "Mirror half of the training images. By default on, except for small grey images "
        "(digits, letters), strips and regression.",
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
