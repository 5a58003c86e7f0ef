"""Splits a batch that does not fit in a device's memory into as few passes as do."""

import logging
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from pipeline.errors import InputError
from pipeline.index.dataset import Split
from pipeline.runtime import machine
from trainer.config import batch_size
from trainer.config.settings import Settings
from trainer.distributed.devices import Devices
from trainer.training.step import Step

log = logging.getLogger(__name__)

HOST_SHARE = 2 / 3  # Of a machine's memory, what a pass that has been split may take.
SPARE_COPIES = 3  # Of the weights: room for the messages and the update, which are not rehearsed.


def is_shortage(error: BaseException) -> bool:
    """XLA and cuDNN report a lack of memory under other errors too."""
    text = str(error).lower().replace("_", " ")
    says_so = any(x in text for x in ("out of memory", "resource exhausted", "alloc failed"))
    return isinstance(error, tf.errors.ResourceExhaustedError) or (
        isinstance(error, tf.errors.OpError) and says_so
    )


def fewest_passes(step: Step, split: Split, replicas: Devices) -> int:
    """For this worker, and at least as many as the settings have. It leaves the model as it was."""
    for passes in _choices(step.settings, replicas.replicas):
        each = step.settings.sampling.batch_size // replicas.replicas // passes
        if _rehearse(step, split, each) if replicas.on_gpu else _fits_host(step, each, replicas):
            return passes
    raise InputError(
        "Even the smallest part of a batch does not fit in the device's memory. Lower "
        "--image_size, or choose a smaller --model."
    )


def too_large(settings: Settings, replicas: int) -> InputError:
    """For a shortage that the rehearsal did not show."""
    passes = settings.devices.accumulation_steps
    more = next((n for n in _choices(settings, replicas) if n >= 2 * passes), None)
    fix = f"Pass --accumulation_steps={more}, which keeps the batch size" if more else None
    return InputError(
        f"{settings.sampling.batch_size // replicas // passes} images at a time do not fit in the "
        f"device's memory. {fix or 'Lower --image_size, or choose a smaller --model'}."
    )


def _choices(settings: Settings, replicas: int) -> Iterator[int]:
    """Each is half as many again as the last, or more, since every rehearsal compiles anew."""
    batch, least = settings.sampling.batch_size, settings.devices.accumulation_steps
    for passes in range(least, batch // replicas + 1):
        if passes >= least and batch_size.divides(
            batch, replicas, passes, settings.augmentation.mixes
        ):
            least = passes + (passes + 1) // 2
            yield passes


def _fits_host(step: Step, each: int, replicas: Devices) -> bool:
    """A GPU reports that it is full, but on a CPU the process would be killed without a word."""
    settings, images = step.settings, each * replicas.replicas // replicas.cluster.size
    needed = images * step.model.activations() * (4 if settings.model.precision == "float32" else 2)
    is_split = each * replicas.replicas * step.passes < settings.sampling.batch_size
    return settings.model.freeze or needed <= machine.memory() * (HOST_SHARE if is_split else 1)


def _rehearse(step: Step, split: Split, each: int) -> bool:
    """Runs a pass at the full size and depth, without an all-reduce, which a failure would end."""
    own, backward = step.settings.preprocessing, step.backward
    if step.settings.model.sync_bn:  # It has few images at a time, and all-reduces of its own.
        return True
    dtype = getattr(split, "images", np.uint8(0)).dtype

    def replica() -> list[tf.Tensor]:
        batch = {
            "images": tf.zeros([each, *own.shape], dtype),
            "targets": tf.zeros([each, *split.targets.shape[1:]], split.targets.dtype),
            **({"mix": tf.zeros([each, 5])} if step.settings.augmentation.mixes else {}),
            **({"draws": tf.ones([each, backward.draws])} if backward.draws else {}),
        }
        return backward(batch, None, False, step.settings.model.reduce_precision)

    statistics = [(x.value, x.numpy()) for x in step.model.non_trainable_weights]
    size = sum(weight.shape.num_elements() for weight in step.weights.values())
    try:
        _spare = step.strategy.run(lambda: tf.ones([SPARE_COPIES, size]))
        sums = tf.function(lambda: step.strategy.run(replica), autograph=False)()
        for *_, metrics in step.strategy.experimental_local_results(sums):
            metrics.numpy()
    except tf.errors.OpError as error:
        if not is_shortage(error):
            raise
        return False
    finally:
        for variable, value in statistics:
            variable.assign(value)
    return True
