"""What to do about a batch that does not fit in a device's memory."""

from pipeline.errors import InputError
from pipeline.runtime import machine
from trainer.config.settings import Settings
from trainer.models.blocks import Model


def too_large(settings: Settings, replicas: int, factor: float = 2) -> InputError:
    """Names the fewest accumulation steps that cut the images at a time by `factor`."""
    each, passes = settings.sampling.batch_size // replicas, settings.devices.accumulation_steps
    unit = 2 if settings.augmentation.mixes else 1
    fits = (n for n in range(passes, each + 1) if n >= factor * passes and each % (n * unit) == 0)
    more = next(fits, None)
    fix = f"Pass --accumulation_steps={more}, which keeps the batch size" if more else None
    return InputError(
        f"{each // passes} images at a time do not fit in the device's memory. "
        f"{fix or 'Lower --image_size, or choose a smaller --model'}."
    )


def check_host(model: Model, settings: Settings, replicas: int, workers: int) -> None:
    """A GPU reports that it is full, but on a CPU the process would be killed without a word."""
    images = settings.sampling.batch_size // settings.devices.accumulation_steps // workers
    needed = images * model.activations() * (4 if settings.model.precision == "float32" else 2)
    if needed > machine.memory():
        raise too_large(settings, replicas, 1.5 * needed / machine.memory())
