"""Joins the splits of a data set by the names of their labels, never by position."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset, Reading, label_rows
from pipeline.sources.listing import Label, Listing


def join(root: str, listings: Mapping[str, Listing], classes: Sequence[str] = ()) -> Dataset:
    """Numbers the classes: as declared, or else the training split's, sorted."""
    spellings = listings["train"].spellings()
    if any(isinstance(x, tuple) and x and not isinstance(x[0], str) for x in spellings):
        return _join_values(root, listings)
    several = any(
        isinstance(x, tuple) for listing in listings.values() for x in listing.spellings()
    )
    classes = classes or in_order(name for label in spellings for name in names_in(label))
    targets = {}
    for split, listing in listings.items():
        names = list(dict.fromkeys(name for label in listing.labels for name in names_in(label)))
        numbers = dict(
            zip(names, numbers_among(classes, names, f"The {split} split of {root}"), strict=True)
        )
        lists = [[numbers[name] for name in names_in(label)] for label in listing.labels]
        targets[split] = label_rows(lists) if several else label_rows(lists)[:, 0]
    return _dataset(root, listings, tuple(classes), targets)


def join_numbered(
    root: str, listings: Mapping[str, Listing], classes: Sequence[str] = ()
) -> Dataset:
    """For labels that are whole numbers: indices into `classes`, if the data declares any."""
    for split, listing in listings.items():
        for name in (name for label in listing.labels for name in names_in(label)):
            if not name.isdecimal() or int(name) >= (len(classes) or 2**31):
                allowed = f"0 to {len(classes) - 1}" if classes else "whole numbers from 0"
                raise InputError(
                    f"The {split} split of {root} has the label {name!r}, which is out of range: "
                    f"its classes are {allowed}."
                )
    numbered = join(root, listings, list(map(str, range(len(classes)))))
    return replace(numbered, classes=tuple(classes) or numbered.classes)


def in_order(names: Iterable[str]) -> list[str]:
    """Each once, sorted. Numbers sort as numbers, so 1 to N become the indices 0 to N - 1."""
    classes = sorted(set(map(canonical, set(names))))
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes


def numbers_among(classes: Sequence[str], names: Sequence[str], where: str) -> list[int]:
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    if unknown := [name for name in names if canonical(name) not in numbers]:
        raise InputError(
            f"{where} has the class {unknown[0]!r}, which is not among the {len(classes)} "
            f"training classes ({', '.join(classes[:3])}, ...). Rename or remove it."
        )
    return [numbers[canonical(name)] for name in names]


def names_in(label: Label) -> Sequence[str]:
    return [label] if isinstance(label, str) else list(map(str, label))


def canonical(name: str) -> str:
    """macOS spells accented names with combining marks, and other systems without."""
    return unicodedata.normalize("NFC", name)


def _join_values(root: str, listings: Mapping[str, Listing]) -> Dataset:
    width, targets = len(listings["train"].spellings()[0]), {}
    for split, listing in listings.items():
        if any(len(row) != width for row in listing.labels):
            raise InputError(f"Not every image of {root} has the same number of targets.")
        targets[split] = np.array(list(listing.labels), np.float32).reshape(-1, width)
        if not np.isfinite(targets[split]).all():
            raise InputError(f"The {split} split of {root} has a target that is NaN or infinite.")
    return _dataset(root, listings, (), targets)


def _dataset(
    root: str,
    listings: Mapping[str, Listing],
    classes: tuple[str, ...],
    targets: Mapping[str, np.ndarray],
) -> Dataset:
    train, validation = (listings[s].split(root, targets[s]) for s in ("train", "validation"))
    skipped, groups = {s: list(x.skipped) for s, x in listings.items()}, listings["train"].groups
    reading = Reading(fault=listings["train"].fault or listings["validation"].fault)
    return Dataset(
        classes, train, validation, skipped, reading, np.asarray(groups) if any(groups) else None
    )
