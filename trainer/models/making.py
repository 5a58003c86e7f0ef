"""Where a Keras model that is not ours comes from: a name, a function, an object or a config."""

import contextlib
import importlib
import json
import random
import re
import runpy
import sys
from collections.abc import Callable, Iterator

import keras
import numpy as np

from pipeline.errors import InputError
from pipeline.images.settings import Preprocessing
from trainer.config import networks
from trainer.config.networks import KerasNetwork

Shape = tuple[int, int, int]
Maker = Callable[[Shape, int], keras.Model]  # From the shape of an image, and the outputs.

_NEEDS_CODE = "Pass --model=MODULE:FUNCTION, or model= in Python, with the function that makes it."


def make(
    network: KerasNetwork, given: Maker | None, own: Preprocessing, outputs: int, seed: int
) -> keras.Model:
    """A new model, whose initial weights follow from the seed. Only the user ever names code."""
    with seeded(seed):
        if given is None and network.is_code:
            given = _function(network.source)
        if given is not None:
            if not isinstance(model := given(own.shape, outputs), keras.Model):
                raise InputError(f"{network.source} must return a keras.Model, not {model!r}.")
            return model
        if network.takes_any_size:
            return _application(network.source.removeprefix(networks.APPLICATION), own, outputs)
        stored = from_config(network.config)
        is_other = stored.built and getattr(stored, "output_shape", [outputs])[-1] != outputs
        return from_config(_with_outputs(network.config, outputs)) if is_other else stored


def as_maker(given: keras.Model | Maker) -> Maker:
    """A model that is already built is copied, as it is now, and is itself left alone."""
    if not isinstance(given, keras.Layer):
        return given
    if not isinstance(given, keras.Model):
        raise InputError(f"model= takes a keras.Model, or a function that makes one, not {given}.")
    values = given.get_weights()
    return lambda shape, outputs: copy_of(given, shape, values)


def copy_of_layer(layer: keras.Layer, shape: Shape) -> keras.Layer:
    """Built, and with random states of its own, which belong to the current strategy."""
    try:
        copy = (
            keras.models.clone_model(layer)
            if isinstance(layer, keras.Model)
            else type(layer).from_config(layer.get_config())
        )
    except (NotImplementedError, TypeError, ValueError) as error:
        raise InputError(
            f"{layer.name} cannot be copied onto the devices: {str(error).strip()[:200]}"
        ) from error
    copy(keras.Input(shape))
    return copy


def copy_of(model: keras.Model, shape: Shape, values: list[np.ndarray]) -> keras.Model:
    """With variables of its own, which belong to the current strategy."""
    try:
        copy = keras.models.clone_model(model)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise InputError(
            f"The model cannot be copied onto the devices ({str(error).strip()[:200]}). Pass a "
            "function that makes it and all its layers."
        ) from error
    if model.built:
        if not copy.built:
            copy(np.zeros((2, *shape), np.float32))
        for theirs, ours, value in zip(model.weights, copy.weights, values, strict=True):
            ours.assign(value)
            ours.trainable = theirs.trainable
        refresh(copy)
    return copy


def refresh(model: keras.Layer) -> None:
    """After new weights. Keras's Normalization computes with copies of its own."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def config_of(model: keras.Model) -> str:
    """Empty if the model has none."""
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        return json.dumps(keras.saving.serialize_keras_object(model))
    return ""


def from_config(config: str, remedy: str = _NEEDS_CODE) -> keras.Model:
    """Keras's safe mode imports nothing but Keras and its sister packages, which we rule out."""
    with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
        plain = json.loads(config) | {"compile_config": {}}
        if sys.modules.keys() >= set(re.findall(r'"module": "(keras_\w+)', json.dumps(plain))):
            return keras.saving.deserialize_keras_object(plain, safe_mode=True)
    raise InputError(f"The model has custom layers, whose code is not stored. {remedy}")


def _with_outputs(config: str, outputs: int) -> str:
    """The config with so many outputs in its last dense or convolutional layer."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        whole = json.loads(config)
        dense = [x for x in _layers_in(whole) if {"units", "filters"} & x["config"].keys()][-1:]
        for layer in dense:
            layer["config"]["units" if "units" in layer["config"] else "filters"] = outputs
        return json.dumps(whole)
    return config


def _layers_in(config: dict) -> Iterator[dict]:
    yield config
    for layer in config["config"].get("layers", ()):
        yield from _layers_in(layer)


def _function(source: str) -> Maker:
    if source == networks.GIVEN:
        raise InputError(f"The model was given in Python. {_NEEDS_CODE}")
    place, _, name = source.rpartition(":")
    try:
        names = (
            runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
        )
    except (ImportError, OSError, TypeError) as error:
        raise InputError(f"Cannot import {place} for --model={source}: {error}.") from error
    if not callable(names.get(name)):
        raise InputError(f"{place} has no function {name}(input_shape, outputs).")
    return names[name]


def _application(name: str, own: Preprocessing, outputs: int) -> keras.Model:
    """It undoes our normalisation, and applies its own, which is linear."""
    function = getattr(keras.applications, name)
    try:
        inner = function(
            weights=None,
            input_shape=(*own.shape[:2], 3),
            classes=outputs,
            classifier_activation=None,
        )
    except ValueError as error:
        raise InputError(
            f"keras:{name} does not take {own.image_size} px images: {error}"
        ) from None
    probes = np.vstack([np.zeros(3), 255 * np.eye(3)]).reshape(1, 1, 4, 3)
    black, *colours = np.asarray(sys.modules[function.__module__].preprocess_input(probes))[0, 0]
    matrix = (np.array(colours) - black) / 255
    scale, source = matrix.sum(0), np.abs(matrix).argmax(0)
    x = images = keras.Input(own.shape)
    x = x if source[0] == 0 else keras.ops.flip(x, -1)  # Some were trained on BGR.
    middle = networks.APPLICATION_MEAN
    x = keras.layers.Rescaling((middle * scale).tolist(), (middle * scale + black).tolist())(x)
    return keras.Model(images, inner(x))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras takes its layers' seeds from Python's generator, which is the user's too."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
