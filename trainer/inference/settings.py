"""The settings that `evaluate` and `predict` share."""

from dataclasses import dataclass
from typing import Literal

from pipeline.images import sizes
from pipeline.images.sizes import Size
from pipeline.runtime.schema import optional, setting
from trainer.weights.opening import WeightsSettings

# A CPU is quickest while a batch's maps stay near its cache, and a GPU needs enough to fill it.
_CPU_PIXELS, _GPU_PIXELS = 16 * 224**2, 128 * 224**2


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(WeightsSettings):
    """The model, and how it is run."""

    flip_average: bool = setting(False, "Average the outputs for each image and its mirror image.")
    precision: Literal["float32", "bfloat16", "float16"] = setting(
        "float32",
        "Type of the activations. 16 bits are quicker on devices that have them, and less exact.",
    )
    batch_size: int = optional(
        0,
        "Images at a time on each device. By default by their size.",
        at_least=1,
        at_most=2**16,
    )
    json: bool = setting(False, "Print JSON.")


def batch_size(settings: InferenceSettings, size: Size, images: int, on_gpu: bool) -> int:
    """Batches are padded to one size, so a default one is no larger than it must be."""
    most = min(max((_GPU_PIXELS if on_gpu else _CPU_PIXELS) // sizes.area(size), 2), 512)
    # oneDNN can take hundreds of times longer over one image than over two.
    return max(min(settings.batch_size or -(-images // -(-images // most)), images), 2)
