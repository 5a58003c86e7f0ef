"""Update rules as pure functions, with PyTorch's semantics.

A rule maps (weight, gradient, its slots) to (new weight, new slots). Keras's optimizers are not
used, because `apply` always does an all-reduce of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from trainer.config import Config


@dataclass(frozen=True)
class Context:
    """What one weight's update depends on. `count` is this update's number, from 1."""

    config: Config
    rate: tf.Tensor
    count: tf.Tensor
    decay: float


def sgd(c: Context, weight: tf.Tensor, gradient: tf.Tensor, velocity: tf.Tensor) -> list[tf.Tensor]:
    """The rate stays outside the velocity, so a drop of the rate acts at once."""
    gradient += c.decay * weight
    velocity = c.config.momentum * velocity + gradient
    direction = gradient + c.config.momentum * velocity if c.config.nesterov else velocity
    return [weight - c.rate * direction, velocity]


def adam(c: Context, weight: tf.Tensor, gradient: tf.Tensor, *slots: tf.Tensor) -> list[tf.Tensor]:
    direction, *moments = _adam_direction(c, gradient + c.decay * weight, *slots)
    return [weight - c.rate * direction, *moments]


def adamw(c: Context, weight: tf.Tensor, gradient: tf.Tensor, *slots: tf.Tensor) -> list[tf.Tensor]:
    direction, *moments = _adam_direction(c, gradient, *slots)
    return [weight - c.rate * (direction + c.decay * weight), *moments]


def _adam_direction(
    c: Context, gradient: tf.Tensor, mean: tf.Tensor, square: tf.Tensor
) -> list[tf.Tensor]:
    beta1, beta2 = c.config.momentum, c.config.beta2
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient * gradient
    size = tf.sqrt(square / (1 - beta2**c.count)) + c.config.epsilon
    return [mean / (1 - beta1**c.count) / size, mean, square]


@dataclass(frozen=True)
class Optimizer:
    """A rule, and the names that its slots have in a checkpoint."""

    rule: Callable[..., list[tf.Tensor]]
    slots: tuple[str, ...]


OPTIMIZERS = {
    "sgd": Optimizer(sgd, ("velocity",)),
    "adam": Optimizer(adam, ("mean", "square")),
    "adamw": Optimizer(adamw, ("mean", "square")),
}


def decay_of(config: Config, rank: int) -> float:
    """The weight decay for a weight with `rank` axes: vectors are batch norm's, or biases."""
    least_rank = {"all": 1, "kernels": 2, "conv_kernels": 4}[config.weight_decay_on]
    return (config.weight_decay or 0.0) if rank >= least_rank else 0.0
