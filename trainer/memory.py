"""What to do about a batch that does not fit in a device's memory."""

from typing import Any

import keras

from pipeline import machine
from pipeline.errors import InputError
from trainer.models import activations


def too_large(config: Any, replicas: int, factor: float = 2) -> InputError:
    """Names the fewest accumulation steps that cut the images at a time by `factor`."""
    each, passes = config.batch_size // replicas, config.accumulation_steps
    unit = 2 if config.mixes else 1
    fits = (n for n in range(passes, each + 1) if n >= factor * passes and each % (n * unit) == 0)
    more = next(fits, None)
    fix = f"Pass --accumulation_steps={more}, which keeps the batch size" if more else None
    return InputError(
        f"{each // passes} images at a time do not fit in the device's memory. "
        f"{fix or 'Lower --image_size, or choose a smaller --model'}."
    )


def check_host(model: keras.Layer, config: Any, replicas: int, workers: int) -> None:
    """A GPU reports that it is full, but on a CPU the process would be killed without a word."""
    images = config.batch_size // config.accumulation_steps // workers
    needed = images * activations(model) * (4 if config.precision == "float32" else 2)
    if needed > machine.memory():
        raise too_large(config, replicas, 1.5 * needed / machine.memory())
