"""Builds the Keras model that a `Network` describes."""

import itertools
import math

import keras
import numpy as np

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.images.sizes import Size
from trainer.config.networks import Network, Stage, Stem, check_size
from trainer.models.blocks import Chain, DenseBlock, Excitation, Model, ResidualBlock, Transition
from trainer.models.layers import BatchNorm, Conv, Initializer, MeanOverReplicas

EXPANSION = 4  # A bottleneck's outer width over its inner width.


class Parts:
    """Makes the layers of one model, each with initial weights that follow from the seed."""

    def __init__(
        self, network: Network, seed: int, synchronize: MeanOverReplicas | None, zero_init: bool
    ) -> None:
        self.network, self.synchronize, self.zero_init = network, synchronize, zero_init
        self.seeds = ([seed, layer] for layer in itertools.count())

    def initializer(self, gain: float, fan_out: bool = False) -> Initializer:
        """Normal, with variance `gain` over the fan."""
        seed = next(self.seeds)

        def initialize(shape: tuple[int, ...], dtype: str) -> np.ndarray:
            fan = math.prod(shape[:-2]) * shape[-1 if fan_out else -2]
            normal = np.random.default_rng(seed).standard_normal(shape, np.float32)
            return normal * math.sqrt(gain / fan)

        return initialize

    def norm(self, name: str, zero: bool = False) -> list[keras.Layer]:
        """A batch norm, if the network has them."""
        if not self.network.normalize:
            return []
        return [BatchNorm(synchronize=self.synchronize, zero=zero, name=name)]

    def conv(
        self,
        suffix: str,
        width: int,
        size: int,
        stride: int = 1,
        last: bool = False,
        groups: int = 1,
    ) -> list[keras.Layer]:
        """A convolution with its batch norm or bias. The `last` of a branch may start at zero."""
        closes = last and self.network.shortcut != "none"
        norm = self.norm(f"norm{suffix}", zero=closes and self.zero_init)
        # Without batch norm, the weights alone must keep the activations' scale: by the fan-in,
        # and by small branches, since each sum would otherwise double the variance.
        depth = sum(stage.blocks for stage in self.network.stages)
        gain = 2 if norm or not closes else 0 if self.zero_init else 1 / depth
        initializer = self.initializer(gain, fan_out=bool(norm))
        name = f"conv{suffix}"
        return [
            Conv(
                width,
                size,
                stride,
                bias=not norm,
                groups=groups,
                initializer=initializer,
                name=name,
            ),
            *norm,
        ]

    def preactivated(self, suffix: str, width: int, size: int) -> list[keras.Layer]:
        """Batch norm, ReLU, then a convolution: the order within a DenseNet."""
        conv = Conv(width, size, initializer=self.initializer(2), name=f"conv{suffix}")
        return [*self.norm(f"norm{suffix}"), _relu(suffix), conv]


def build_model(
    network: Network,
    image_size: Size,
    channels: int,
    outputs: int,
    *,
    seed: int = 0,
    precision: str = "float32",
    synchronize: MeanOverReplicas | None = None,
    zero_init_residual: bool = False,
) -> Model:
    """Maps normalised images [batch, height, width, channels] to float32 [batch, outputs]."""
    check_size(network, image_size, image_size)
    parts = Parts(network, seed, synchronize, zero_init_residual)
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        stem = [_stem(parts, network.stem)] if network.stem else []
        stages = _dense_stages if network.shortcut == "concat" else _residual_stages
        blocks = stages(parts, network.stem.width if network.stem else channels)
        model = Model([*stem, *blocks, _head(parts, outputs)], name="model")
    finally:
        keras.config.set_dtype_policy(previous)
    model(keras.Input((*sizes.sides(image_size), channels)))
    return model


def _relu(suffix: str = "") -> keras.Layer:
    return keras.layers.ReLU(name=f"relu{suffix}")


def _stem(parts: Parts, stem: Stem) -> Chain:
    layers: list[keras.Layer] = []
    for number, width in enumerate((*stem.inner, stem.width), 1):
        suffix = str(number) * (number <= len(stem.inner))
        norm = parts.norm(f"norm{suffix}") if stem.normalize else []
        conv = Conv(
            width,
            stem.kernel,
            stem.stride if number == 1 else 1,
            padded=stem.padded,
            bias=not norm,
            initializer=parts.initializer(2, fan_out=bool(norm)),
            name=f"conv{suffix}",
        )
        layers += [conv, *norm, _relu(suffix)]
    # After a ReLU, padding with zeros cannot change a maximum.
    pool = [keras.layers.ZeroPadding2D(1, name="pad"), keras.layers.MaxPool2D(3, 2, name="pool")]
    return Chain([*layers, *(pool if stem.max_pool else [])], "stem")


def _residual_stages(parts: Parts, channels: int) -> list[Chain]:
    network, blocks = parts.network, []
    for number, stage in enumerate(network.stages, 1):
        width = stage.width * (EXPANSION if network.block == "bottleneck" else 1)
        if network.shortcut == "pad" and width < channels:
            raise InputError(f"A pad shortcut cannot narrow {channels} channels to {width}.")
        for block in range(1, stage.blocks + 1):
            name, stride = f"stage{number}_block{block}", stage.stride if block == 1 else 1
            branch = _branch(parts, stage, stride)
            branch += [_excitation(parts, width)] if network.squeeze else []
            if network.shortcut == "none":
                blocks.append(Chain(branch + ([_relu()] if network.relu_after_sum else []), name))
                continue
            reshapes = stride > 1 or width != channels
            projects = {"project": reshapes, "project_all": True, "pad": False}[network.shortcut]
            projection = _projection(parts, width, stride) if projects else []
            relu, skippable = network.relu_after_sum, block > 1 and not projects
            blocks.append(ResidualBlock(branch, projection, stride, relu, skippable, name))
            channels = width
    return blocks


def _projection(parts: Parts, width: int, stride: int) -> list[keras.Layer]:
    if stride == 1 or not parts.network.average_shortcut:
        return parts.conv("_shortcut", width, 1, stride)
    pool = keras.layers.AveragePooling2D(stride, stride, "same", name="pool_shortcut")
    return [pool, *parts.conv("_shortcut", width, 1)]


def _excitation(parts: Parts, width: int) -> Excitation:
    inner = max(
        (width + 64) // 128 * 8, 8
    )  # A sixteenth, to the nearest multiple of 8, as in timm.
    first, second = (
        Conv(own, 1, bias=True, initializer=parts.initializer(2, fan_out=True), name=f"conv{n}")
        for n, own in enumerate((inner, width), 1)
    )
    return Excitation([first, _relu(), second], "excitation")


def _branch(parts: Parts, stage: Stage, stride: int) -> list[keras.Layer]:
    size = parts.network.kernel
    if parts.network.block == "basic":
        first = parts.conv("1", stage.width, size, stride)
        return [*first, _relu("1"), *parts.conv("2", stage.width, size, last=True)]
    groups = parts.network.groups
    inner = max(stage.width * parts.network.group_width // 64, 1) * groups
    return [
        *parts.conv("1", inner, 1),
        _relu("1"),
        *parts.conv("2", inner, size, stride, groups=groups),
        _relu("2"),
        *parts.conv("3", stage.width * EXPANSION, 1, last=True),
    ]


def _dense_stages(parts: Parts, channels: int) -> list[Chain]:
    blocks: list[Chain] = []
    for number, stage in enumerate(parts.network.stages, 1):
        if stage.stride > 1:
            channels = max(channels // 2, 1)
            layers = parts.preactivated("", channels, 1)
            blocks.append(Transition(layers, stage.stride, f"stage{number}_transition"))
        for block in range(1, stage.blocks + 1):
            narrows = parts.network.block == "bottleneck"
            branch = parts.preactivated("1", stage.width * EXPANSION, 1) if narrows else []
            branch += parts.preactivated("2", stage.width, parts.network.kernel)
            blocks.append(DenseBlock(branch, f"stage{number}_block{block}"))
            channels += stage.width
    return [*blocks, Chain([*parts.norm("norm"), _relu()], "final")]


def _head(parts: Parts, outputs: int) -> Chain:
    pools = parts.network.head == "pool"
    gather = keras.layers.GlobalAveragePooling2D if pools else keras.layers.Flatten
    # The variance of PyTorch's default, which the published recipes were tuned with.
    initializer = parts.initializer(1 / 3)
    dense = keras.layers.Dense(
        outputs, kernel_initializer=initializer, dtype="float32", name="dense"
    )
    return Chain([gather(name=parts.network.head), dense], "head")
