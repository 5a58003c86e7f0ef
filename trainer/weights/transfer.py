"""Puts trained weights into a model, which may be deeper or have other outputs."""

import logging
from collections.abc import Mapping

import numpy as np

from pipeline.errors import InputError
from trainer.models.blocks import Model, ResidualBlock, by_name
from trainer.models.builder import build_model
from trainer.tasks.task import Task
from trainer.weights import published
from trainer.weights.trained import TrainedModel

log = logging.getLogger(__name__)


def rebuild(trained: TrainedModel) -> Model:
    """The model itself, in float32."""
    own = trained.preprocessing
    model = build_model(trained.network, own.image_size, own.channels, trained.task.outputs)
    _assign(model, trained.arrays)
    return model


def start_from(model: Model, trained: TrainedModel, task: Task, same_images: bool = False) -> None:
    """Blocks that `trained` lacks start as the identity, and the head keeps what still applies.

    `same_images` says that the weights were trained on some of the new run's images.
    """
    added = [
        x
        for x in model.chain
        if x.weights and not by_name(x.weights).keys() & trained.arrays.keys()
    ]
    for block in added:
        if isinstance(block, ResidualBlock):
            block.zero_branch()
    if added:
        exact = isinstance(added[0], ResidualBlock)
        effect = "start as the identity" if exact else "have no shortcuts, and so start at random"
        log.info("The %d blocks that the weights lack %s.", len(added), effect)
    own = {name: v.numpy() for block in added for name, v in by_name(block.weights).items()}
    _assign(model, trained.arrays | own | _head(model, trained, task, same_images))


def _head(
    model: Model, trained: TrainedModel, task: Task, same_images: bool
) -> dict[str, np.ndarray]:
    weights = by_name(model.head.weights)
    kernel, bias = (trained.arrays[name] for name in weights)
    if len(kernel) == model.head.kernel.shape[0]:
        if task == trained.task:
            return {}
        if head := task.head_from(trained.task, (kernel, bias), same_images):
            return dict(zip(weights, head, strict=True))
    log.info("The data's targets are not those of the weights, so the head is new.")
    return dict(
        zip(weights, (np.zeros(model.head.kernel.shape), model.head.bias.numpy()), strict=True)
    )


def _assign(model: Model, arrays: Mapping[str, np.ndarray]) -> None:
    weights = by_name(model.weights)
    for name in sorted(weights.keys() | arrays.keys()):
        wanted, found = (
            list(side[name].shape) if name in side else None for side in (weights, arrays)
        )
        if wanted != found:
            raise InputError(
                f"The weights do not fit their network: {name} should have the shape {wanted}, "
                f"not {found}. {published.SUPPORTED}"
            )
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"The weights hold NaN or infinity, in {name}.")
        weights[name].assign(np.asarray(arrays[name], np.float32))
