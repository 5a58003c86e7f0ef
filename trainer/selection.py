"""Which images `trainer.evaluate` scores, and which of the model's outputs their labels mean."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from pipeline import datasets, holdout, index, survey
from pipeline.errors import InputError
from pipeline.holdout import History
from pipeline.index import ArraySplit, Dataset, Split
from pipeline.listing import refuse_if_many
from pipeline.schema import setting
from pipeline.settings import DataSettings
from pipeline.sources.folders import OneClass
from trainer import classes, splitting
from trainer.weights import Trained

log = logging.getLogger(__name__)

NAMING = "--class_names=FILE, which lists the numbered classes' names in order, one a line"


@dataclass(frozen=True, kw_only=True)
class SelectionSettings(DataSettings):
    """What is scored."""

    split: Literal["train", "validation", "test", "all"] | None = setting(
        None,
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
    class_names: str | None = setting(
        None,
        "Where the model's classes or the data's are only numbers, their names in order: a text "
        "file with one a line, or NAME,NAME,...",
    )


@dataclass(frozen=True)
class Selection:
    """Images whose targets are the model's own indices, and the names of the unreadable ones.

    `by_number` says that the classes were matched by a convention, and not by their names.
    """

    split: Split
    skipped: list[str]
    trained: Trained
    by_number: bool


def select(settings: SelectionSettings, trained: Trained) -> Selection:
    settings = replace(settings, task=settings.task or (None if trained.classes else "regression"))
    dataset = _read(settings, wants_test=settings.split == "test")
    if settings.split != "test":
        trained = splitting.with_history(trained, dataset)
    parts = _parts(dataset, settings, trained.history or History())
    split = index.concatenate([split for split, _ in parts])
    skipped = [name for _, names in parts for name in names]
    refuse_if_many(skipped, len(split) + len(skipped))
    if skipped:
        log.warning("Skipping %d unreadable images, such as %s.", len(skipped), skipped[0])
    if not len(split):
        raise InputError(f"{settings.data} has no {settings.split} split with labelled images.")
    split = _without_training_images(split, trained, settings.split)
    channels = split.images.shape[3] if isinstance(split, ArraySplit) else 3
    survey.check_channels(trained.view.channels, channels)
    if dataset.classes and trained.classes:
        return _with_model_indices(split, skipped, dataset.classes, trained, settings.class_names)
    theirs, ours = (
        f"{x.outputs} {'classes' if x.classes else 'values'}" for x in (dataset, trained)
    )
    if theirs != ours:
        raise InputError(f"The model predicts {ours}, but the data has {theirs}.")
    return Selection(split, skipped, trained, by_number=False)


def _read(settings: SelectionSettings, wants_test: bool) -> Dataset:
    try:
        return datasets.read(settings, wants_test)
    except OneClass as only:
        return only.dataset


def _parts(
    dataset: Dataset, settings: SelectionSettings, history: History
) -> list[tuple[Split, list[str]]]:
    """The splits that `--split` asks for, each with its unreadable images."""
    if settings.split in ("train", "validation") or (settings.holdout and not settings.split):
        share = settings.holdout or DataSettings.holdout
        dataset = holdout.divide(dataset, datasets.held_out(dataset, share, history))
    train, validation = ((split, dataset.skipped[name]) for name, split in dataset.splits.items())
    if settings.split == "all":
        other = _read(settings, wants_test=True)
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


def _without_training_images(split: Split, trained: Trained, asked: str | None) -> Split:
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


def _with_model_indices(
    split: Split, skipped: list[str], theirs: tuple[str, ...], trained: Trained, names: str | None
) -> Selection:
    if names and classes.numbered(trained.classes):
        trained = replace(trained, classes=_named(trained.classes, names, is_model=True))
    if names and classes.numbered(theirs):
        theirs = _named(theirs, names, is_model=False)
    ours, used = trained.classes, np.unique(split.targets).tolist()
    indices = classes.match(theirs, ours)
    by_number = classes.numbered(theirs) != classes.numbered(ours) and any(
        indices[number] is None for number in used
    )
    if by_number:
        indices = classes.match_by_number(theirs, ours)
    if unknown := [theirs[number] for number in used if indices[number] is None]:
        fix = f"Pass {NAMING}" if by_number else "Rename or remove it"
        raise InputError(
            f"The data has the class {unknown[0]!r}, which is not among the model's {len(ours):,} "
            f"({', '.join(classes.readable(ours[:3]))}, ...). {fix}, or fine-tune with "
            "trainer.main --weights."
        )
    if by_number:
        log.warning(
            "Only the %s classes have names, so they are matched by number: the data's %r is taken "
            "for the model's %r. If that is wrong, pass %s.",
            "model's" if classes.numbered(theirs) else "data's",
            theirs[used[-1]],
            classes.readable(ours)[indices[used[-1]] or 0],
            NAMING,
        )
    targets = np.array([index or 0 for index in indices], np.int32)[split.targets]
    return Selection(replace(split, targets=targets), skipped, trained, by_number)


def _named(numbers: tuple[str, ...], given: str, is_model: bool) -> tuple[str, ...]:
    """The names of numbered classes. The data may have only some of those that are listed."""
    try:
        is_list = "," in given and not Path(given[:255]).is_file()
        lines = given.split(",") if is_list else Path(given).read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {given}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{given} is not UTF-8 text. Save it as UTF-8.") from None
    names = tuple(filter(None, map(str.strip, lines)))
    if len(names) == len(numbers):
        return names
    places = classes.positions(numbers, len(names))
    if is_model or None in places:
        raise InputError(
            f"--class_names has {len(names):,} names, but the {'model' if is_model else 'data'} "
            f"has the classes {numbers[0]} to {numbers[-1]}."
        )
    return tuple(names[place or 0] for place in places)
