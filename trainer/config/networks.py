"""Every network as data: a stem, stages, a kind of block and of shortcut, and a head."""

import importlib.util
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.images.sizes import Size
from pipeline.runtime.schema import optional, setting

APPLICATION = "keras:"
APPLICATION_MEAN = 127.5  # The mean and the deviation by which its images are normalised.
# What `model` holds for a Keras model that `trainer.train` was given, or that came with weights.
GIVEN, STORED = "python", "stored"


@dataclass(frozen=True)
class Stem:
    """The first convolution, followed by a ReLU."""

    kernel: int = setting(7, "Side of the kernel.", at_least=1, at_most=32)
    width: int = setting(64, "Output channels.", at_least=1, at_most=8192)
    stride: int = setting(2, "Stride.", at_least=1, at_most=32)
    padded: bool = setting(True, "Pad evenly by half the kernel.")
    normalize: bool = setting(True, "Batch norm, if the network has it.")
    max_pool: bool = setting(True, "End with a 3x3 max pool of stride 2.")
    inner: tuple[int, ...] = optional(
        (),
        "Widths of convolutions that come first. The first has the stride.",
        at_least=1,
        at_most=8192,
    )


@dataclass(frozen=True)
class Stage:
    """Blocks of one width, of which only the first changes the shape."""

    blocks: int = setting(1, "Number of blocks.", at_least=1, at_most=1000)
    width: int = setting(64, "Channels; with `concat`, the growth.", at_least=1, at_most=8192)
    stride: int = setting(1, "Stride of the first block.", at_least=1, at_most=4)


@dataclass(frozen=True)
class Network:
    """A whole network, short of its input shape and its number of outputs."""

    stem: Stem | None = setting(Stem(), "The stem, or null for none.")
    stages: tuple[Stage, ...] = setting((Stage(),), "The stages, in order.")
    block: Literal["basic", "bottleneck"] = setting("basic", "Kind of block.")
    kernel: int = setting(3, "Side of the blocks' kernels, which is odd.", at_least=1, at_most=15)
    shortcut: Literal["project", "project_all", "pad", "none", "concat"] = setting(
        "project", "How a block's input joins its output."
    )
    normalize: bool = setting(True, "Batch norm after each convolution, else a bias.")
    relu_after_sum: bool = setting(True, "End each block with a ReLU.")
    head: Literal["pool", "flatten"] = setting("pool", "What comes before the linear output.")
    groups: int = setting(
        1, "Groups of a bottleneck's middle convolution.", at_least=1, at_most=256
    )
    group_width: int = setting(
        64, "Channels in each of them, for each 64 of the stage's width.", at_least=1, at_most=1024
    )
    average_shortcut: bool = setting(False, "A projection pools, in place of its stride.")
    squeeze: bool = setting(False, "Each branch ends with squeeze and excitation.")

    def __post_init__(self) -> None:
        if self.kernel % 2 == 0:
            raise InputError(f"model.kernel must be odd, not {self.kernel}.")
        if self.block != "bottleneck" and (self.groups, self.group_width) != (1, 64):
            raise InputError("model.groups and model.group_width need block: bottleneck.")

    @property
    def takes_any_size(self) -> bool:
        return self.head == "pool"


@dataclass(frozen=True)
class KerasNetwork:
    """A Keras model that is not ours: `keras:NAME`, `MODULE:FUNCTION`, GIVEN or STORED.

    `config` is its Keras config as JSON, once that is known, and if it has one.
    """

    source: str
    config: str = ""

    normalize: ClassVar[bool] = False  # It has none of our batch norm.

    @property
    def takes_any_size(self) -> bool:
        """An application is built anew for each size. Its weights then show whether they fit."""
        return self.source.startswith(APPLICATION)

    @property
    def is_code(self) -> bool:
        return self.source != STORED and not self.source.startswith(APPLICATION)


def applications() -> list[str]:
    """The networks of `keras.applications`, found without the seconds that its import takes."""
    package = importlib.util.find_spec("keras")
    assert package and package.origin
    text = (Path(package.origin).parent / "applications" / "__init__.py").read_text()
    return re.findall(r" as ([A-Z]\w+)", text)


def halving_stages(blocks: tuple[int, ...], width: int) -> tuple[Stage, ...]:
    """Each stage after the first halves the map and doubles the channels."""
    return tuple(Stage(n, width << i, 2 if i else 1) for i, n in enumerate(blocks))


_RESIDUAL = {
    18: Network(stages=halving_stages((2, 2, 2, 2), 64)),
    34: Network(stages=halving_stages((3, 4, 6, 3), 64)),
    50: Network(stages=halving_stages((3, 4, 6, 3), 64), block="bottleneck"),
    101: Network(stages=halving_stages((3, 4, 23, 3), 64), block="bottleneck"),
    152: Network(stages=halving_stages((3, 8, 36, 3), 64), block="bottleneck"),
    **{
        6 * n + 2: Network(
            Stem(3, 16, 1, max_pool=False), halving_stages((n, n, n), 16), shortcut="pad"
        )
        for n in (3, 5, 7, 9, 18)
    },
}

_D = {"stem": Stem(3, inner=(32, 32)), "average_shortcut": True}

NETWORKS: dict[str, Network] = {
    **{f"resnet{depth}": network for depth, network in _RESIDUAL.items()},
    **{f"resnet{n}d": replace(_RESIDUAL[n], **_D) for n in (18, 34, 50, 101, 152)},  # type: ignore[arg-type]
    **{f"seresnet{n}": replace(_RESIDUAL[n], squeeze=True) for n in (18, 34, 50, 101, 152)},
    **{f"wide_resnet{n}_2": replace(_RESIDUAL[n], group_width=128) for n in (50, 101)},
    **{
        f"{se}resnext{n}_32x{width}d": replace(
            _RESIDUAL[n], groups=32, group_width=width, squeeze=bool(se)
        )
        for se in ("", "se")
        for n, width in ((50, 4), (101, 4), (101, 8))
    },
    **{f"plain{depth}": replace(network, shortcut="none") for depth, network in _RESIDUAL.items()},
    "resnet_mnist": Network(
        Stem(3, 16, 1, padded=False, normalize=False, max_pool=False),
        halving_stages((2, 2, 2), 16),
        head="flatten",
    ),
    "resnet26_projected": Network(
        Stem(max_pool=False), halving_stages((3, 3, 3, 3), 64), shortcut="project_all"
    ),
    "resnet_regressor": Network(
        None,
        (Stage(3, 8, 2), Stage(3, 16, 2)),
        normalize=False,
        relu_after_sum=False,
        head="flatten",
    ),
    "densenet121": Network(
        stages=(Stage(6, 32, 1), Stage(12, 32, 2), Stage(24, 32, 2), Stage(16, 32, 2)),
        block="bottleneck",
        shortcut="concat",
    ),
}


def find(model: str | Network) -> Network | KerasNetwork:
    """The description behind a setting that may be a name."""
    return (NETWORKS.get(model) or KerasNetwork(model)) if isinstance(model, str) else model


def name_of(network: Network) -> str | None:
    return next((name for name, known in NETWORKS.items() if known == network), None)


def as_setting(network: Network | KerasNetwork) -> str | Network:
    """What `model` holds for a network that came with weights. It never names code."""
    if isinstance(network, KerasNetwork):
        return STORED if network.is_code else network.source
    return name_of(network) or network


def check_size(network: Network | KerasNetwork, own: Size, wanted: Size) -> None:
    """Whether weights that were trained at the size `own` work at the size `wanted`."""
    if not network.takes_any_size and wanted != own:
        why = "flattens its last map" if isinstance(network, Network) else "was built for one size"
        raise InputError(f"This model {why}, so it only takes {own} px images.")
    if isinstance(network, KerasNetwork):
        return
    if network.stem and not network.stem.padded and min(sizes.sides(wanted)) < network.stem.kernel:
        raise InputError(
            f"image_size must be at least {network.stem.kernel} for this model's stem."
        )


def check_deepening(trained: Network | KerasNetwork, wanted: Network | KerasNetwork) -> None:
    """`wanted` must be `trained`, or the same with more blocks at the ends of its stages."""
    if isinstance(trained, KerasNetwork) or isinstance(wanted, KerasNetwork):
        if type(trained) is not type(wanted):  # Otherwise only the weights' shapes can tell.
            raise InputError(
                "--model must be the network of the weights. Leave it out to take that."
            )
        return
    pairs = zip(wanted.stages, trained.stages, strict=False)
    cut = tuple(replace(new, blocks=min(new.blocks, old.blocks)) for new, old in pairs)
    if len(wanted.stages) != len(cut) or replace(wanted, stages=cut) != trained:
        name = name_of(trained) or "a custom one"
        raise InputError(
            f"--model must be the network of the weights ({name}), or the same with more blocks "
            "in its stages. Pass --model=auto to take theirs."
        )
    if wanted != trained and wanted.shortcut in ("project_all", "concat"):
        raise InputError(f"A block with a {wanted.shortcut} shortcut cannot start as the identity.")
