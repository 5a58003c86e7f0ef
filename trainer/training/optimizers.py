"""Update rules as pure functions, with PyTorch's semantics.

A rule maps (weight, gradient, its slots) to (new weight, new slots). Keras's optimizers are not
used, because `apply` always does an all-reduce of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from trainer.config.settings import OptimizerSettings

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 3


@dataclass(frozen=True)
class Context:
    """What one weight's update depends on. `count` is this update's number, from 1.

    `products` is the type in which a rule multiplies matrices.
    """

    settings: OptimizerSettings
    rate: tf.Tensor
    count: tf.Tensor
    decay: float
    products: str = "float32"


def sgd(c: Context, weight: tf.Tensor, gradient: tf.Tensor, velocity: tf.Tensor) -> list[tf.Tensor]:
    """The rate stays outside the velocity, so a drop of the rate acts at once."""
    gradient += c.decay * weight
    velocity = c.settings.momentum * velocity + gradient
    direction = gradient + c.settings.momentum * velocity if c.settings.nesterov else velocity
    return [weight - c.rate * direction, velocity]


def adam(c: Context, weight: tf.Tensor, gradient: tf.Tensor, *slots: tf.Tensor) -> list[tf.Tensor]:
    direction, *moments = _adam_direction(c, gradient + c.decay * weight, *slots)
    return [weight - c.rate * direction, *moments]


def adamw(c: Context, weight: tf.Tensor, gradient: tf.Tensor, *slots: tf.Tensor) -> list[tf.Tensor]:
    direction, *moments = _adam_direction(c, gradient, *slots)
    return [weight - c.rate * (direction + c.decay * weight), *moments]


def lamb(c: Context, weight: tf.Tensor, gradient: tf.Tensor, *slots: tf.Tensor) -> list[tf.Tensor]:
    """AdamW's step, scaled to the kernel's own norm (You et al., 2019)."""
    direction, *moments = _adam_direction(c, gradient, *slots)
    direction += c.decay * weight
    own, step = tf.norm(weight), tf.norm(direction)
    return [weight - c.rate * tf.where(own * step > 0, own / step, 1.0) * direction, *moments]


def muon(
    c: Context, weight: tf.Tensor, gradient: tf.Tensor, velocity: tf.Tensor
) -> list[tf.Tensor]:
    """Nesterov momentum, with all its singular values brought near 1 (Jordan et al., 2024)."""
    velocity = c.settings.momentum * velocity + gradient
    # A depthwise kernel ends in an axis of 1, and has its outputs before that.
    width = next((n for n in reversed(weight.shape[-2:]) if n > 1 or len(weight.shape) == 2), 1)
    matrix = tf.reshape(gradient + c.settings.momentum * velocity, [-1, width])
    inputs, outputs = matrix.shape
    if inputs >= outputs:
        direction = _orthogonalize(matrix, c.products)
    else:  # Each output's weights again move by about 1.
        turned = _orthogonalize(tf.transpose(matrix), c.products)
        direction = tf.transpose(turned) * (outputs / inputs) ** 0.5
    return [weight - c.rate * (tf.reshape(direction, weight.shape) + c.decay * weight), velocity]


def _orthogonalize(tall: tf.Tensor, dtype: str) -> tf.Tensor:
    """Newton-Schulz steps X <- X p(X'X), worked out on the small Gram matrix X'X.

    X itself is then multiplied twice in all, not twice a step, which halves the work for a 3x3
    kernel. More steps would let rounding errors in the Gram matrix grow too far.
    """
    a, b, c = NEWTON_SCHULZ
    # Its fourth power must fit in float32.
    tall = tf.cast(tall * (1 / (tf.reduce_max(tf.abs(tall)) + 1e-30)), dtype)
    gram = tf.cast(tf.matmul(tall, tall, transpose_a=True), tf.float32)
    bound = tf.norm(gram) + 1e-12  # No squared singular value is larger.
    gram, identity = tf.cast(gram / bound, dtype), tf.eye(tall.shape[1], dtype=dtype)
    product = factor = a * identity + b * gram + c * (gram @ gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = a * identity + b * gram + c * (gram @ gram)
        product @= factor
    return tf.cast(tall @ (product * tf.cast(tf.math.rsqrt(bound), dtype)), tf.float32)


def _adam_direction(
    c: Context, gradient: tf.Tensor, mean: tf.Tensor, square: tf.Tensor
) -> list[tf.Tensor]:
    beta1, beta2 = c.settings.momentum, c.settings.beta2
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient * gradient
    size = tf.sqrt(square / (1 - beta2**c.count)) + c.settings.epsilon
    return [mean / (1 - beta1**c.count) / size, mean, square]


@dataclass(frozen=True)
class Optimizer:
    """A rule, and the names that its slots have in a checkpoint.

    A rule that is only for kernels names the optimizer that takes the vectors. One that
    `multiplies` matrices is quicker on a CPU's own kernels than compiled.
    """

    rule: Callable[..., list[tf.Tensor]]
    slots: tuple[str, ...]
    vectors: str | None = None
    multiplies: bool = False


OPTIMIZERS = {
    "sgd": Optimizer(sgd, ("velocity",)),
    "adam": Optimizer(adam, ("mean", "square")),
    "adamw": Optimizer(adamw, ("mean", "square")),
    "lamb": Optimizer(lamb, ("mean", "square"), vectors="adamw"),
    "muon": Optimizer(muon, ("velocity",), vectors="adamw", multiplies=True),
}


def optimizer_of(settings: OptimizerSettings, rank: int) -> Optimizer:
    """The optimizer for a weight with `rank` axes."""
    chosen = OPTIMIZERS[settings.optimizer]
    return OPTIMIZERS[chosen.vectors] if chosen.vectors and rank < 2 else chosen


def decay_of(settings: OptimizerSettings, rank: int) -> float:
    """The weight decay for a weight with `rank` axes: vectors are batch norm's, or biases."""
    least_rank = {"all": 0, "kernels": 2, "conv_kernels": 4}[settings.weight_decay_on]
    return settings.weight_decay if rank >= least_rank else 0.0
