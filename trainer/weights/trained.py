"""A trained model, and all that using it takes."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pipeline.errors import InputError
from pipeline.images.settings import Preprocessing
from pipeline.index.dataset import Dataset, Split, pixel_max
from pipeline.index.holdout import History
from pipeline.loading import survey
from pipeline.runtime import schema
from pipeline.runtime.schema import Values
from pipeline.sources import pixels
from trainer.config import networks
from trainer.config.defaults import StartingPoint
from trainer.config.networks import KerasNetwork, Network
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.division import recover_history
from trainer.runs.folder import Record
from trainer.tasks import known
from trainer.tasks.task import Task

log = logging.getLogger(__name__)

# The settings that a checkpoint keeps of how its run cropped and flipped.
CROPS = ("crop", "flip", "min_crop_area", "crop_padding", "image_size")


@dataclass(frozen=True)
class TrainedModel:
    """Published weights have no `crops`, and an empty `history`.

    A checkpoint of format 1 has no `history`, but its run's `record` may stand in for one.
    `recipe` is from `defaults.for_going_further`. `given` is a function of the user's own program
    that makes the model.
    """

    network: Network | KerasNetwork
    preprocessing: Preprocessing
    pixel_max: float | None  # See the function of that name.
    task: Task
    arrays: dict[str, np.ndarray]
    crops: Values = field(default_factory=dict)
    history: History = field(default_factory=History)
    record: Record | None = None
    recipe: Values = field(default_factory=dict)
    given: Any = None

    @classmethod
    def of(cls, saved: Checkpoint, record: Record) -> Self:
        metadata, is_old = saved.metadata, saved.metadata.get("format") == 1
        own = schema.parse(Preprocessing, {"interpolation": "bilinear"} | metadata["preprocessing"])
        crops = metadata.get("augmentation") or record.get("settings")
        if is_old and not crops:  # Only what cannot harm is assumed.
            safe = ("resized" if own.center_crop else "none", False, 0.0, 0, own.image_size)
            crops = dict(zip(CROPS, safe, strict=True))
        return cls(
            stored_network(metadata),
            own,
            metadata["white"] if "white" in metadata else _likely_pixel_max(own),
            known.stored(metadata),
            {name.removeprefix("model/"): array for name, array in saved.arrays.items()},
            {name: crops[name] for name in CROPS} if crops else {},
            saved.history or History(),
            record if is_old else None,
            metadata.get("recipe", {}),
        )

    def with_history(self, whole: Dataset) -> Self:
        """For format 1, with what can be worked out of which of these images it has seen."""
        if self.record is None:
            return self
        return replace(self, history=recover_history(whole, self.record), record=None)

    def trained_on(self, split: Split) -> np.ndarray:
        """A mask of the examples that the model is known to have been trained on."""
        return np.isin(split.hashes(), self.history.trained)

    def has_seen(self, split: Split) -> bool:
        return bool(self.trained_on(split).any())

    def for_pixels(self, wanted: float | None) -> Self:
        """The same model, for images in which a white pixel has the value `wanted`."""
        if wanted == self.pixel_max:
            return self
        if not (wanted and self.pixel_max):
            odd = "The images are" if self.pixel_max else "The weights were trained on"
            raise InputError(
                f"{odd} floats that run neither from 0 to 1 nor from 0 to 255, so the two scales "
                "cannot be matched. Use plain pixel values: the trainer normalises them itself."
            )
        own, factor = self.preprocessing, wanted / self.pixel_max
        mean, std = (tuple(factor * x for x in part) for part in (own.mean, own.std))
        return replace(self, pixel_max=wanted, preprocessing=replace(own, mean=mean, std=std))

    def for_files(self, files: Iterable[bytes]) -> Self:
        """A model without a `pixel_range` gets that of these files, if their type is no guide.

        One that was trained on nearly black images has seen such files as their type scales them.
        """
        own = self.preprocessing
        found = () if own.pixel_range or max(own.std) < 8 else pixels.measure(files)
        low, high = min(found, default=0), max(found, default=1)
        if low >= 0 and any(white / 8 < high <= white for white in (1, 65535)):
            return self
        log.info("The images are not of 8 bits. %s", pixels.describe(found))
        return replace(self, preprocessing=replace(own, pixel_range=found))

    def starting_point(self, dataset: Dataset) -> StartingPoint:
        """What a run on `dataset` takes over from this model."""
        wanted = pixel_max(dataset.train)
        # Pixels on a scale of their own are measured, like those of any other run.
        is_scalable = bool(wanted) == bool(self.pixel_max)
        # A run's crops and flips suit the same task, unless they would cut other, wider images.
        keeps_crops = (self.crops and self.task.name == dataset.task) and (
            self.crops["crop"] == "none"
            or self.has_seen(dataset.train)
            or not survey.is_wide(dataset.train)
        )
        own = (self.for_pixels(wanted) if is_scalable else self).preprocessing
        own = own if self.has_seen(dataset.train) else replace(own, pixel_range=())
        goes_on = self.has_seen(dataset.train) and self.task == known.TASKS[dataset.task].of(
            dataset
        )
        crops, recipe = self.crops if keeps_crops else {}, self.recipe if goes_on else {}
        return StartingPoint(self.network, own, is_scalable, crops, recipe)


def describe_network(network: Network | KerasNetwork, config: str) -> dict[str, Any]:
    """For a checkpoint's metadata. `config` is the built model's."""
    if isinstance(network, KerasNetwork):
        return {"keras": {"source": network.source, "config": config}}
    return {"network": schema.plain(network)}


def stored_network(metadata: dict[str, Any]) -> Network | KerasNetwork:
    """That of a checkpoint. Its files never get to name code that is then run."""
    if not (theirs := metadata.get("keras")):
        return schema.parse(Network, metadata["network"])
    is_known = theirs["source"] in (networks.APPLICATION + x for x in networks.applications())
    return KerasNetwork(theirs["source"] if is_known else networks.STORED, theirs["config"])


def _likely_pixel_max(own: Preprocessing) -> float | None:
    """For checkpoints that do not say. Values in [0, 1] have a variance of at most m(1 - m)."""
    if max(own.std) > 2:
        return 255.0
    fits = np.square(own.std) <= np.multiply(own.mean, np.subtract(1.01, own.mean))
    return 1.0 if fits.all() else None
