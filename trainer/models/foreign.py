"""Any Keras model, behind the interface of our own."""

import collections
import logging
import math
import re
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from pipeline.errors import InputError
from pipeline.images.settings import Preprocessing
from trainer.config.networks import KerasNetwork
from trainer.models import making, stock_layers
from trainer.models.blocks import Chain, Model, RunRow, Tensor
from trainer.models.layers import MOMENTUM

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"_\d+$")
_SQUASHING = ("softmax", "sigmoid")
_IN_FLOAT32 = (
    keras.Model,
    keras.layers.InputLayer,
    keras.layers.Normalization,
    keras.layers.Rescaling,
)


class Foreign(Model):
    """It is one part, and so is neither folded nor cut into stages."""

    def __init__(self, inner: keras.Model, outputs: int) -> None:
        super().__init__([inner], name="model")
        self.built, self.config = True, making.config_of(inner)
        self._has_head = head_of(inner, outputs) is not None
        _name_weights(inner)

    @property
    def inner(self) -> keras.Model:
        return self.chain[0]

    @property
    def head(self) -> keras.Layer | None:
        return _last_with_weights(self.inner) if self._has_head else None

    @property
    def random_states(self) -> list[tf.Variable]:
        return random_states(self.inner)

    def own_loss(self) -> tf.Tensor | None:
        losses = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in self.inner.losses]
        return tf.add_n(losses) if losses else None

    def constrain(self) -> None:
        for weight in self.inner.trainable_weights:
            if weight.constraint:
                weight.value.assign(weight.constraint(weight.value))

    def parts(self, shallow: bool) -> list[Chain]:
        return [self]

    def wire(self, x: Tensor, run_row: RunRow) -> Tensor:
        return self.inner(x, training=False)

    def run_parts(
        self, parts: Sequence[Chain], x: tf.Tensor, training: bool, scales: tf.Tensor | None
    ) -> tf.Tensor:
        return tf.cast(self.inner(x, training=training), tf.float32)

    def activations(self) -> int:
        layers = (layer for layer in leaves(self.inner) if layer.trainable_weights)
        shapes = (getattr(getattr(layer, "output", None), "shape", ()) for layer in layers)
        return sum(math.prod(n or 1 for n in shape) for shape in shapes)


def build(
    network: KerasNetwork,
    given: making.Maker | None,
    own: Preprocessing,
    outputs: int,
    *,
    seed: int = 0,
    precision: str = "float32",
    gives_logits: bool = True,
    steps: int = 0,
) -> Foreign:
    """Maps normalised images to float32 [batch, outputs]. Call it in the strategy's scope.

    `steps` is the length of the run that it is for, if it is to train.
    """
    inner, pair = (
        making.make(network, given, own, outputs, seed),
        np.zeros((2, *own.shape), np.float32),
    )
    try:
        with making.seeded(seed):
            shape = getattr(inner(keras.Input(own.shape) if inner.built else pair), "shape", None)
    except ValueError as error:
        raise InputError(
            f"The model does not take images of the shape {own.shape}. Pass its own image_size and "
            f"channels. Keras says: {str(error).strip()[:400]}"
        ) from error
    if shape is None or tuple(shape[1:]) != (outputs,):
        raise InputError(
            f"The model must give one tensor of {outputs} values an image, not {shape}."
        )
    if gives_logits and (ending := squashing(inner)):
        log.info("The model ends in a %s, which is left out: the loss needs logits.", ending)
        inner = without_squashing(inner)
    extended = tf.distribute.get_strategy().extended
    if tf.distribute.has_strategy() and not all(
        extended.variable_created_in_scope(x.value) for x in inner.weights
    ):
        inner = making.copy_of(
            inner, own.shape, inner.get_weights()
        )  # The function has used layers that it had before.
    model = Foreign(inner, outputs)
    head = model.head
    for layer in inner._flatten_layers():
        if precision != "float32" and not (layer is head or isinstance(layer, _IN_FLOAT32)):
            layer.dtype_policy = f"mixed_{precision}"
        if steps:
            stock_layers.use_our_kernels(layer)
        if steps and isinstance(layer, keras.layers.BatchNormalization):
            # At Keras's 0.99 or 0.999, a short run would be scored with the initial statistics.
            layer.momentum = min(layer.momentum, max(MOMENTUM, 1 - 50 / steps))
    return model


def leaves(layer: keras.Layer) -> Iterator[keras.Layer]:
    """The layers of a model and of those within it, from the input on."""
    if isinstance(layer, keras.Model):
        for inner in layer.layers:
            yield from leaves(inner)
    else:
        yield layer


def head_of(model: keras.Model, outputs: int) -> keras.Layer | None:
    """The last layer with weights, if it is linear and gives the outputs."""
    last = _last_with_weights(model)
    is_linear = isinstance(last, keras.layers.Dense | keras.layers.Conv2D)
    return last if is_linear and last and last.kernel.shape[-1] == outputs else None


def squashing(model: keras.Model) -> str:
    """The activation that turns a model's outputs into probabilities, if it ends in one."""
    *_, last = None, *leaves(model)
    name = getattr(getattr(last, "activation", None), "__name__", type(last).__name__.lower())
    return name if name in _SQUASHING else ""


def without_squashing(model: keras.Model) -> keras.Model:
    *_, last = leaves(model)
    if hasattr(last, "activation"):
        last.activation = keras.activations.linear
        return model
    if model.layers[-1] is not last:
        raise InputError("The model must give logits. Leave out its last Softmax layer.")
    return keras.Model(model.inputs[0], last._inbound_nodes[-1].input_tensors[0])


def random_states(layer: keras.Layer) -> list[tf.Variable]:
    return [x.value for x in layer.variables if x.name == "seed_generator_state"]


def _last_with_weights(model: keras.Model) -> keras.Layer | None:
    return next((layer for layer in reversed(list(leaves(model))) if layer.weights), None)


def _name_weights(model: keras.Model) -> None:
    """Keras numbers layers by how many the process has made, and a checkpoint needs fixed names."""
    counts, named = collections.Counter[str](), set[int]()

    def unique(name: str) -> str:
        counts[name] += 1
        return name if counts[name] == 1 else f"{name}_{counts[name]}"

    for layer in (*leaves(model), model):
        if own := [weight for weight in layer.weights if id(weight) not in named]:
            prefix = unique(_NUMBER.sub("", layer.name))
            for weight in own:
                weight.stored_name = unique(f"{prefix}/{_NUMBER.sub('', weight.name)}")
                named.add(id(weight))
