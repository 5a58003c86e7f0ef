"""Opens `--data`: reads it, makes sure that it can be trained on, and holds some of it out."""

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.errors import InputError
from pipeline.index import holdout
from pipeline.index.dataset import Dataset, refuse_if_many
from pipeline.index.holdout import History
from pipeline.runtime.text import printable
from pipeline.sources import additions, arrays, detection, summary, tfds
from pipeline.sources.crew import ALONE, Crew
from pipeline.sources.given import Given
from pipeline.sources.given import read as read_given
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Unlabelled
from pipeline.storage import bucket, staging, store
from pipeline.storage.retry import Retry
from pipeline.storage.volume import Disk, NeedsCopy

log = logging.getLogger(__name__)

SAMPLE = "sample"


def locate(data: str) -> str:
    """`--data` in a form that means the same from any working folder."""
    return data if data == SAMPLE or data.startswith(tfds.SCHEME) else store.locate(data)


def locate_labels(labels: str, data: str) -> str:
    """The same for `--labels`, which may also start from the located `data`."""
    is_here = (
        store.is_remote(labels) or os.path.isabs(labels) or os.path.exists(store.locate(labels))
    )
    return store.locate(labels if is_here else f"{data}/{labels}")


def require(settings: DataSettings) -> str:
    """`locate`, with the checks that cost nothing."""
    if not settings.data:
        raise InputError("No data was given. Pass --data=PATH.")
    if os.path.isabs(path := locate(settings.data)) and not os.path.exists(path):
        raise InputError(f"The data {path} does not exist.")
    return path


def read(
    settings: DataSettings, wants_test: bool = False, given: Given | None = None, crew: Crew = ALONE
) -> Dataset:
    """The data as it lies, without a hold-out and without judging it. See `Tree` for the flag."""
    if given is None:
        return _with_additions(_read_data(settings, wants_test, crew), settings, wants_test, crew)
    return _with_additions(read_given(given, settings, wants_test), settings, wants_test, crew)


def announce(dataset: Dataset) -> None:
    log.info("%s", "\n".join(summary.lines(dataset)))


def open_dataset(settings: DataSettings, given: Given | None = None) -> Dataset:
    """The data of `settings`, or else what is `given`, ready to train a new model on."""
    return with_validation(open_whole(settings, given), settings.holdout)


def open_whole(settings: DataSettings, given: Given | None = None, crew: Crew = ALONE) -> Dataset:
    """The same, checked, but before any hold-out."""
    announce(dataset := read(settings, False, given, crew))
    check(dataset, settings)
    if skipped := dataset.skipped["train"] + dataset.skipped["validation"]:
        log.warning("Skipping %d unreadable images, such as %s.", len(skipped), skipped[0])
    train, validation = map(dataset.counts, dataset.splits.values())
    if len(unseen := np.flatnonzero((validation > 0) & (train == 0))):
        first = dataset.classes[unseen[0]]
        log.warning(
            "%d validation classes have no training images, such as %s.", len(unseen), first
        )
    _warn_of_copies(dataset)
    return dataset


def _warn_of_copies(dataset: Dataset) -> None:
    train, validation = dataset.train, dataset.validation
    if len(leaked := np.flatnonzero(np.isin(validation.hashes(), train.hashes()))):
        log.warning(
            "%s of the %s validation images have a copy in training, such as %s, so the scores "
            "will be too high. python -m pipeline.inspect lists them.",
            f"{len(leaked):,}",
            f"{len(validation):,}",
            printable(validation.name(leaked[0])),
        )


def check(dataset: Dataset, settings: DataSettings) -> None:
    """Refuses data that no model could learn from."""
    for name, split in dataset.splits.items():
        refuse_if_many(
            dataset.skipped[name], len(split) + len(dataset.skipped[name]), dataset.reading.fault
        )
    if settings.task not in ("", dataset.task):
        raise InputError(f"The task is {settings.task}, but {settings.data} is for {dataset.task}.")
    if dataset.task == "multilabel" and not dataset.classes:
        raise InputError(f"No training image of {settings.data} has a label.")
    if len(dataset.classes) == 1 and dataset.task == "classification":
        raise InputError(
            f"The data has only the class {dataset.classes[0]!r}, but needs two or more. Give each "
            "class a folder, name a table of labels with --labels, or pass --label_pattern."
        )


def with_validation(whole: Dataset, share: float, by_name: bool = False) -> Dataset:
    """The data with a new model's hold-out, or with the one that work of format 1 began with."""
    held = holdout.by_name(whole, share) if by_name else held_out(whole, share, History())
    return holdout.divide(whole, held)


def held_out(dataset: Dataset, share: float, history: History) -> np.ndarray:
    """A mask of the training examples to hold out: none if there is a validation split."""
    hashes = dataset.train.hashes()
    if len(dataset.validation) or not share or not len(hashes):
        return np.zeros(len(hashes), bool)
    if dataset.groups is None:
        held = holdout.choose(hashes, dataset.strata, share, history)
    else:
        held = holdout.choose_groups(hashes, dataset.strata, dataset.groups, share, history)
        log.info(
            "Images are grouped by %s, and the hold-out parts no group.",
            printable(dataset.reading.grouped_by),
        )
    known = np.isin(hashes, history.trained).any()
    if held.any():
        log.info(
            "The data has no validation split, so %s of its images are held out%s.",
            f"{held.sum():,}",
            ": those that the weights held out, and none that they were trained on" * bool(known),
        )
    elif known:
        log.warning("The data has no validation split, and the weights were trained on its images.")
    else:
        log.warning(
            "The data has no validation split, and too few %s a class to hold any out.",
            "images" if dataset.groups is None else "groups",
        )
    return held


def _read_data(settings: DataSettings, wants_test: bool, crew: Crew) -> Dataset:
    path = require(settings)
    if path == SAMPLE:
        log.info(
            "This is the built-in sample: 6,000 images of Fashion-MNIST (Zalando Research). "
            "For your own images, pass --data=PATH, with a folder for each class."
        )
        with np.load(Path(__file__).parents[1] / "sample" / "fashion_mnist.npz") as file:
            return arrays.from_arrays(file, settings.task, wants_test)
    if path.startswith(tfds.SCHEME):
        path = tfds.fetch(path)
    if store.is_remote(path) and (volume := bucket.Bucket(*bucket.find(path), settings)).has_ranges:
        with contextlib.suppress(NeedsCopy):
            own = _as_seen_from(path, settings, volume)
            return detection.read_bucket(path, volume, own, wants_test, crew)
    local = str(staging.on_disk(path, settings))
    return Retry()(detection.read_path, local, _as_seen_from(local, settings, Disk()), wants_test)


def _as_seen_from(place: str, settings: DataSettings, volume: Disk) -> DataSettings:
    """With paths that the volume takes. `place` is where the data lies, or else its copy."""
    data = locate(settings.data)

    def moved(path: str) -> str:
        return place + path[len(data) :] if path.startswith(f"{data}/") else path

    labels = settings.labels and moved(locate_labels(settings.labels, data))
    if labels and not labels.startswith(f"{place}/"):
        labels = str(staging.on_disk(labels, settings, with_folder=False))
    if labels and not volume.is_file(labels):
        raise InputError(f"The labels {labels} do not exist, or are not a file.")
    validation = settings.validation_data and moved(locate(settings.validation_data))
    return replace(settings, labels=labels, validation_data=validation)


def _with_additions(
    dataset: Dataset, settings: DataSettings, wants_test: bool, crew: Crew
) -> Dataset:
    if settings.validation_data and not wants_test:
        own = replace(
            settings, data=settings.validation_data, validation_data="", task=dataset.task
        )
        try:
            other = _read_data(replace(own, labels=""), False, crew)
        except Unlabelled:
            if not settings.labels:
                raise
            other = _read_data(
                replace(own, labels=locate_labels(settings.labels, locate(settings.data))),
                False,
                crew,
            )
        dataset = additions.with_validation_of(dataset, other, locate(settings.validation_data))
    return additions.with_groups(dataset, settings.group_by)
