"""Puts trained weights into a model, which may be deeper or have other outputs."""

import logging
from collections.abc import Mapping

import numpy as np

from pipeline.errors import InputError
from trainer import classes, published
from trainer.models import Model, ResidualBlock, build_model, weight_name
from trainer.objective import Classification, Objective, Regression
from trainer.weights import Trained

log = logging.getLogger(__name__)

_KERNEL, _BIAS = "head/dense/kernel", "head/dense/bias"


def objective_of(trained: Trained) -> Objective:
    if trained.classes:
        return Classification(trained.classes)
    return Regression(trained.target_mean, trained.target_std)


def rebuild(trained: Trained) -> Model:
    """The model itself, in float32."""
    view = trained.view
    model = build_model(trained.network, view.image_size, view.channels, trained.outputs)
    _assign(model, trained.arrays)
    return model


def start_from(
    model: Model, trained: Trained, objective: Objective, same_images: bool = False
) -> None:
    """Blocks that `trained` lacks start as the identity, and the head keeps what still applies.

    `same_images` says that the weights were trained on some of the new run's images.
    """
    known = {name.partition("/")[0] for name in trained.arrays}
    added = [block for block in model.chain if block.weights and block.name not in known]
    for block in added:
        if isinstance(block, ResidualBlock):
            block.silence()
    if added:
        exact = isinstance(added[0], ResidualBlock)
        effect = "start as the identity" if exact else "have no shortcuts, and so start at random"
        log.info("The %d blocks that the weights lack %s.", len(added), effect)
    own = {weight_name(weight): weight.numpy() for block in added for weight in block.weights}
    shape = tuple(model.chain[-1].chain[-1].kernel.shape)
    _assign(model, trained.arrays | own | _head(trained, objective, shape, same_images))


def _head(
    trained: Trained, objective: Objective, shape: tuple[int, ...], same_images: bool
) -> dict[str, np.ndarray]:
    kernel, bias = trained.arrays[_KERNEL], trained.arrays[_BIAS]
    is_alike = type(objective) is type(objective_of(trained)) and len(kernel) == shape[0]
    if is_alike and objective == objective_of(trained):
        return {}
    if is_alike and isinstance(objective, Regression) and same_images and len(bias) == shape[1]:
        # The same outputs in the targets' units, although their mean and deviation have moved.
        scale = np.divide(trained.target_std, objective.target_std)
        shift = np.subtract(trained.target_mean, objective.target_mean) / objective.target_std
        return {_KERNEL: kernel * scale, _BIAS: bias * scale + shift}
    if is_alike and isinstance(objective, Classification):
        columns = classes.match(objective.classes, trained.classes)
        known = len(columns) - columns.count(None)
        # Numbers may stand for anything, so they count only where the data is the weights' own.
        is_own = same_images or known == len(trained.classes)
        if known and (is_own or not classes.numbered(objective.classes)):
            log.info("The head keeps the %d of %d classes that it knows.", known, len(columns))
            # A new class starts as the average one: at zero it might outscore all the others.
            picks = [-1 if column is None else column for column in columns]
            return {
                name: np.concatenate([array, array.mean(-1, keepdims=True)], -1)[..., picks]
                for name, array in ((_KERNEL, kernel), (_BIAS, bias))
            }
    log.info("The data's targets are not those of the weights, so the head is new.")
    return {_KERNEL: np.zeros(shape, np.float32), _BIAS: np.zeros(shape[1], np.float32)}


def _assign(model: Model, arrays: Mapping[str, np.ndarray]) -> None:
    weights = {weight_name(weight): weight for weight in model.weights}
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
        weights[name].assign(arrays[name])
