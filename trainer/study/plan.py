"""The study's settings, and the runs that follow from them."""

from dataclasses import dataclass, replace
from typing import Literal

from pipeline.errors import InputError
from pipeline.runtime.schema import optional, setting
from pipeline.sources.settings import DataSettings
from trainer.config.networks import Network, Stage, Stem, halving_stages

Family = Literal["convolutional", "dense"]
DENSE_WIDTH = 64


@dataclass(frozen=True, kw_only=True)
class StudySettings(DataSettings):
    """The data, which is cut and shrunk so that any costs the same, and the runs."""

    output: str = optional("", "The folder for the runs, the plots and the table.")
    depths: tuple[int, ...] = setting(
        (8, 20, 56), "Layers of the networks, each 6n + 2.", at_least=8, at_most=1202
    )
    seeds: int = setting(3, "Runs of each kind and depth.", at_least=1, at_most=100)
    epochs: int = setting(3, "Length of each run.", at_least=1, at_most=1000)
    examples: int = setting(
        8000,
        "The most training images to use. A quarter as many are scored.",
        at_least=16,
        at_most=200_000,
    )
    image_size: int = setting(16, "Side that the images are shrunk to.", at_least=4, at_most=32)
    width: int = setting(8, "Channels of the first stage.", at_least=1, at_most=256)
    batch_size: int = setting(64, "Images in a step.", at_least=2, at_most=4096)
    learning_rate: float = setting(
        0.05, "SGD's peak rate. Runs without batch norm, and deepened runs, get a fifth.", above=0
    )


@dataclass(frozen=True)
class Trial:
    """One run. With a `base`, it is that run's network, deepened and trained on."""

    residual: bool
    depth: int
    seed: int = 0
    normalize: bool = True
    family: Family = "convolutional"
    base: Trial | None = None

    @property
    def kind(self) -> str:
        return "residual" if self.residual else "plain"

    @property
    def name(self) -> str:
        marks = {
            "dense-": self.family == "dense",
            "deepened-": self.base,
            "nobn-": not self.normalize,
        }
        prefix = "".join(mark for mark, applies in marks.items() if applies)
        return f"{prefix}{self.kind}{self.depth}-seed{self.seed}"

    def network(self, settings: StudySettings) -> Network:
        blocks, width = (self.depth - 2) // 6, settings.width
        if self.family == "dense":
            # A stem as large as the image leaves a 1x1 map, where a convolution is a dense layer.
            stem = Stem(settings.image_size, DENSE_WIDTH, 1, padded=False, max_pool=False)
            network = Network(stem, (Stage(3 * blocks, DENSE_WIDTH, 1),), kernel=1)
        else:
            stages = halving_stages((blocks,) * 3, width)
            network = Network(Stem(3, width, 1, max_pool=False), stages)
        return replace(
            network, shortcut="pad" if self.residual else "none", normalize=self.normalize
        )


def trials(settings: StudySettings) -> list[Trial]:
    """In an order in which every base comes before what is built on it."""
    depths, kinds = sorted(set(settings.depths)), (False, True)
    if len(depths) < 2 or any(depth % 6 != 2 for depth in depths):
        raise InputError("depths needs two or more values of the form 6n + 2, such as 8,20,56.")
    by_depth = [Trial(k, d, seed) for seed in range(settings.seeds) for d in depths for k in kinds]
    unnormalized = [Trial(kind, depths[-1], normalize=False) for kind in kinds]
    dense = [Trial(kind, depths[0], family="dense") for kind in kinds]
    deepened = [replace(base, depth=depths[-1], base=base) for base in by_depth[:2] + dense]
    return by_depth + unnormalized + dense + deepened
