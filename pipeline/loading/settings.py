"""All that decides the training batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from pipeline.images.settings import Augmentation, Preprocessing
from pipeline.runtime import schema
from pipeline.runtime.schema import derived, optional, setting


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The order of the images."""

    seed: int = setting(
        0, "Seeds the order, the augmentation and the initial weights.", at_least=0, below=2**53
    )
    batch_size: int = derived(
        "Images in a step, over all replicas. By default 16 to 256, by the size of the data, or "
        "more for many replicas.",
        at_least=1,
        at_most=2**20,
    )
    shuffle: Literal["global", "blocks"] = derived(
        "With blocks, each worker reads only its share of the data, in long pieces. By default "
        "blocks for 1 GB or more in a bucket, else global."
    )
    balance: float = setting(
        0.0, "0 draws the classes as they come, and 1 equally often.", at_least=0, at_most=1
    )
    repeats: int = setting(
        1, "Differently augmented copies of each image in a batch.", at_least=1, at_most=64
    )


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """The loader."""

    loader_workers: int = optional(
        -1,
        "Processes that decode and augment; 0 for none. By default about one for each core, "
        "unless the run is very short. The batches do not depend on it.",
        at_least=0,
        at_most=1024,
        resumable=True,
    )


INPUT_GROUPS = (Sampling, Preprocessing, Augmentation)


@dataclass(frozen=True)
class InputSettings:
    """The groups that the loader needs."""

    sampling: Sampling
    preprocessing: Preprocessing
    augmentation: Augmentation

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """From values in which `survey.defaults_for` has left nothing open."""
        return cls(
            schema.build(Sampling, values),
            schema.build(Preprocessing, values),
            schema.build(Augmentation, values),
        )

    @classmethod
    def for_scoring(cls, preprocessing: Preprocessing) -> Self:
        untouched = Augmentation(crop="none", min_crop_area=1.0, crop_padding=0, flip=False)
        return cls(Sampling(batch_size=1, shuffle="global"), preprocessing, untouched)
