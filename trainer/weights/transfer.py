"""Puts trained weights into a model, which may be deeper or have other outputs."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.errors import InputError
from trainer.config.networks import KerasNetwork
from trainer.models import foreign, making
from trainer.models.blocks import Chain, Model, ResidualBlock, by_name
from trainer.models.builder import build_model
from trainer.tasks.task import Task
from trainer.weights.trained import TrainedModel

log = logging.getLogger(__name__)


def rebuild(trained: TrainedModel, precision: str = "float32") -> Model:
    """The model itself."""
    own, task = trained.preprocessing, trained.task
    if isinstance(trained.network, KerasNetwork):
        model: Model = foreign.build(
            trained.network,
            trained.given,
            own,
            task.outputs,
            precision=precision,
            gives_logits=bool(task.classes),
        )
    else:
        model = build_model(
            trained.network, own.image_size, own.channels, task.outputs, precision=precision
        )
    assign(model, _by_our_names(model, trained))
    return model


def _by_our_names(model: Model, trained: TrainedModel) -> dict[str, np.ndarray]:
    """The same Keras model may have been saved under other names, but has its weights in order."""
    names = list(by_name(model.weights))
    is_renamed = isinstance(model, foreign.Foreign) and set(names) != trained.arrays.keys()
    if is_renamed and len(names) == len(trained.arrays):
        return dict(zip(names, trained.arrays.values(), strict=True))
    return trained.arrays


def start_from(model: Model, trained: TrainedModel, task: Task, same_images: bool = False) -> None:
    """Blocks that `trained` lacks start as the identity, and the head keeps what still applies.

    `same_images` says that the weights were trained on some of the new run's images.
    """
    trained = replace(trained, arrays=_by_our_names(model, trained))
    added = [
        x
        for x in model.chain
        if isinstance(x, Chain)
        and x.weights
        and not by_name(x.weights).keys() & trained.arrays.keys()
    ]
    for block in added:
        if isinstance(block, ResidualBlock):
            block.zero_branch()
    if added:
        exact = isinstance(added[0], ResidualBlock)
        effect = "start as the identity" if exact else "have no shortcuts, and so start at random"
        log.info("The %d blocks that the weights lack %s.", len(added), effect)
    own = {name: v.numpy() for block in added for name, v in by_name(block.weights).items()}
    assign(model, trained.arrays | own | _head(model, trained, task, same_images))


def _head(
    model: Model, trained: TrainedModel, task: Task, same_images: bool
) -> dict[str, np.ndarray]:
    if (
        not model.head
        or not (weights := by_name(model.head.weights)).keys() <= trained.arrays.keys()
    ):
        return {}
    (kernel, *bias), (ours, *own_bias) = (
        [trained.arrays[name] for name in weights],
        weights.values(),
    )
    if kernel.shape[:-1] == tuple(ours.shape[:-1]):
        if task == trained.task:
            return {}
        theirs = (
            kernel.reshape(-1, kernel.shape[-1]),
            bias[0] if bias else np.zeros(kernel.shape[-1]),
        )
        if head := task.head_from(trained.task, theirs, same_images):
            return dict(zip(weights, (head[0].reshape(ours.shape), head[1]), strict=False))
    log.info("The data's targets are not those of the weights, so the head is new.")
    return dict(zip(weights, (np.zeros(ours.shape), *(x.numpy() for x in own_bias)), strict=True))


def assign(model: Model, arrays: Mapping[str, np.ndarray]) -> None:
    weights = by_name(model.weights)
    for name in sorted(weights.keys() | arrays.keys()):
        wanted, found = (
            list(side[name].shape) if name in side else None for side in (weights, arrays)
        )
        if wanted != found:
            raise InputError(
                f"The weights do not fit their network: {name} should have the shape {wanted}, "
                f"not {found}."
            )
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"The weights hold NaN or infinity, in {name}.")
        weights[name].assign(np.asarray(arrays[name], weights[name].dtype.as_numpy_dtype))
    making.refresh(model)
