"""Joins the splits of a data set by the names of their labels, never by position."""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.sources.listing import Listing


def join(root: str, listings: Mapping[str, Listing], classes: Sequence[str] = ()) -> Dataset:
    """Numbers the classes: as declared, or else the training split's, sorted.

    Numbers sort as numbers, so labels from 1 to N become the indices 0 to N - 1.
    """
    if not classes:
        classes = sorted({canonical(label) for label in listings["train"].spellings()})
        if all(name.isdecimal() for name in classes):
            classes.sort(key=int)
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    targets = {}
    for split, listing in listings.items():
        if unknown := [label for label in listing.labels if canonical(label) not in numbers]:
            raise InputError(
                f"The {split} split of {root} has the class {unknown[0]!r}, which is not among "
                f"the {len(classes)} training classes ({', '.join(classes[:3])}, ...). "
                "Rename or remove it."
            )
        targets[split] = np.array([numbers[canonical(x)] for x in listing.labels], np.int32)
    return _dataset(root, listings, tuple(classes), targets)


def join_numbered(
    root: str, listings: Mapping[str, Listing], classes: Sequence[str] = ()
) -> Dataset:
    """For labels that are whole numbers: indices into `classes`, if the data declares any."""
    targets = {}
    for split, listing in listings.items():
        for label in listing.labels:
            if not label.isdecimal() or int(label) >= (len(classes) or 2**31):
                allowed = f"0 to {len(classes) - 1}" if classes else "whole numbers from 0"
                raise InputError(
                    f"The {split} split of {root} has the label {label!r}, which is out of range: "
                    f"its classes are {allowed}."
                )
        targets[split] = np.array(list(map(int, listing.labels)), np.int32)
    return _dataset(root, listings, tuple(classes), targets) if classes else join(root, listings)


def spell_values(values: Sequence[object]) -> str:
    """Regression targets as a label for a `Listing`."""
    return " ".join(map(str, values))


def several_labels(where: str) -> InputError:
    return InputError(
        f"{where} has several labels for one image, but an image may have only one class. Keep one "
        "label for each image. If they are amounts to predict, set --task=regression."
    )


def join_values(root: str, listings: Mapping[str, Listing], task: str) -> Dataset:
    """For labels from `spell_values`."""
    width = len(next(iter(listings["train"].labels), "0").split())
    targets = {}
    for split, listing in listings.items():
        rows = [label.split() for label in listing.labels]
        if any(len(row) != width for row in rows):
            raise InputError(f"Not every image of {root} has the same number of targets.")
        targets[split] = np.array(rows, np.float32).reshape(-1, width)
        if not np.isfinite(targets[split]).all():
            raise InputError(f"The {split} split of {root} has a target that is NaN or infinite.")
    if task != "regression" and width > 1 and np.isin(targets["train"], (0, 1)).all():
        raise InputError(
            f"The targets of {root} are rows of 0 and 1, which look like several labels an image, "
            "but an image may have only one class. Give each image one label, or set "
            "--task=regression to fit the rows as they are."
        )
    return _dataset(root, listings, (), targets)


def _dataset(
    root: str,
    listings: Mapping[str, Listing],
    classes: tuple[str, ...],
    targets: Mapping[str, np.ndarray],
) -> Dataset:
    train, validation = (listings[s].split(root, targets[s]) for s in ("train", "validation"))
    return Dataset(classes, train, validation, {s: list(x.skipped) for s, x in listings.items()})


def canonical(name: str) -> str:
    """macOS spells accented names with combining marks, and other systems without."""
    return unicodedata.normalize("NFC", name)
