"""Which images `trainer.evaluate` scores."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipeline.errors import InputError
from pipeline.images import crops
from pipeline.index import holdout
from pipeline.index.dataset import ArraySplit, Dataset, Split, concatenate, refuse_if_many
from pipeline.index.holdout import History
from pipeline.runtime.schema import optional, setting
from pipeline.sources import datasets
from pipeline.sources.given import Given
from pipeline.sources.settings import DataSettings
from trainer.tasks.known import TASKS
from trainer.tasks.task import Aligned
from trainer.weights.trained import TrainedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SelectionSettings(DataSettings):
    """The data, and which of it is scored."""

    split: Literal["train", "validation", "test", "all", ""] = optional(
        "",
        "Score this split as it is. By default the validation split, or all where there are no "
        "splits, but never an image that the model was trained on.",
    )
    holdout: float = setting(
        0.0,
        "Where the data has no splits, score only this share of the images that are new to the "
        "model, and those that its run held out.",
        at_least=0,
        below=1,
    )
    class_names: str = optional(
        "",
        "Where the model's classes or the data's are only numbers, their names in order: a text "
        "file with one a line, or NAME,NAME,...",
    )


def select(
    settings: SelectionSettings, trained: TrainedModel, given: Given | None = None
) -> tuple[Aligned, list[str]]:
    """The images to score, and the names of the unreadable ones beside them."""
    # Numbers may be classes or amounts, and a cell one label or several. The model settles that.
    if not settings.task and trained.task.name != "classification":
        settings = replace(settings, task=trained.task.name)
    dataset = datasets.read(settings, settings.split == "test", given)
    datasets.announce(dataset)
    if settings.split != "test":
        trained = trained.with_history(dataset)
    parts = _parts(dataset, settings, trained.history, given)
    split = concatenate([split for split, _ in parts])
    skipped = [name for _, names in parts for name in names]
    refuse_if_many(skipped, len(split) + len(skipped), dataset.reading.fault)
    if skipped:
        log.warning("Skipping %d unreadable images, such as %s.", len(skipped), skipped[0])
    if not len(split):
        raise InputError(
            f"{settings.data or 'The data'} has no {settings.split} split with labelled images."
        )
    split = _without_training_images(split, trained, settings.split)
    if isinstance(split, ArraySplit):  # Files are checked as they are decoded.
        crops.check_channels(trained.preprocessing.channels, split.images.shape[3])
    if dataset.task != trained.task.name:
        theirs = TASKS[dataset.task].of(dataset)
        raise InputError(f"The model predicts {trained.task}, but the data has {theirs}.")
    return trained.task.align(dataset, split, settings.class_names), skipped


def _parts(
    dataset: Dataset, settings: SelectionSettings, history: History, given: Given | None
) -> list[tuple[Split, list[str]]]:
    """The splits that `--split` asks for, each with its unreadable images."""
    if settings.split in ("train", "validation") or (settings.holdout and not settings.split):
        share = settings.holdout or DataSettings.holdout
        dataset = holdout.divide(dataset, datasets.held_out(dataset, share, history))
    train, validation = ((split, dataset.skipped[name]) for name, split in dataset.splits.items())
    if settings.split == "all":
        other = datasets.read(settings, True, given)
        # Where there is no other, the test split has already stood in for one.
        is_new = len(other.validation) and not any(
            np.array_equal(other.validation.hashes(), split.hashes())
            for split in dataset.splits.values()
        )
        test = [(other.validation, other.skipped["validation"])] if is_new else []
        return [train, validation, *test]
    has_validation = len(dataset.validation) or dataset.skipped["validation"]
    wants_train = settings.split == "train" or not (settings.split or has_validation)
    return [train if wants_train else validation]


def _without_training_images(split: Split, trained: TrainedModel, asked: str) -> Split:
    """A split that is asked for by name stays whole."""
    seen, total = trained.trained_on(split), f"{len(split):,}"
    if not seen.any():
        return split
    if asked:
        log.warning("The model was trained on %s of these %s images.", f"{seen.sum():,}", total)
        return split
    if seen.all():
        raise InputError(
            f"The model was trained on all {total} of these images, so their score would be too "
            "high. Pass other data, or --split=all to score them all the same."
        )
    log.info(
        "Scoring only the %s of %s images that the model was not trained on. See --split.",
        f"{(~seen).sum():,}",
        total,
    )
    return split.take(~seen)
