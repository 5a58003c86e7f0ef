"""Describes and checks a data set: its counts, its image sizes, its faults and its copies."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from pipeline.images import decode, likeness
from pipeline.images.sheet import as_bytes
from pipeline.index.dataset import NO_LABEL, ArraySplit, Dataset, Split
from pipeline.runtime import machine
from pipeline.runtime.threads import in_threads


class Seen(NamedTuple):
    """An image that was decoded."""

    split: str
    example: int
    size: tuple[int, int]  # width, height
    thumbnail: np.ndarray


def describe(dataset: Dataset, most: int, pixel_range: tuple[float, ...]) -> dict[str, Any]:
    """Decodes up to `most` images of each split, or all for 0."""
    splits: dict[str, dict[str, Any]] = {}
    skipped, seen = [], []
    for name, split in dataset.splits.items():
        count = min(most or len(split), len(split))
        examples = (np.arange(count) * len(split) // max(count, 1)).tolist()
        seen += (own := _look(split, examples, name, pixel_range))
        failed = sorted(set(examples) - {image.example for image in own})
        skipped += dataset.skipped[name] + list(map(split.name, failed))
        splits[name] = {
            "examples": len(split) - len(failed),
            "decoded": count,
            "unreadable": len(dataset.skipped[name]) + len(failed),
        }
        if dataset.classes:
            readable = split.take(np.delete(np.arange(len(split)), failed))
            splits[name]["by_class"] = dataset.counts(readable).tolist()
        if own:
            width, height = (
                np.quantile([x.size for x in own], [0, 0.5, 1], axis=0).astype(int).T.tolist()
            )
            splits[name] |= {"width": width, "height": height}
    return {
        "layout": dataset.reading.layout,
        "task": dataset.task,
        "classes": list(dataset.classes),
        "splits": splits,
        "unused": [unused._asdict() for unused in dataset.reading.unused],
        "skipped": sorted(skipped),
        "pixel_range": list(pixel_range) or None,
        **_copies(dataset, seen),
    }


def _look(
    split: Split, examples: list[int], name: str, pixel_range: tuple[float, ...]
) -> list[Seen]:
    def look(example: int) -> Seen | None:
        try:
            if isinstance(split, ArraySplit):
                pixels = as_bytes(split.images[split.rows[example]])
            else:
                pixels = decode.decode(split.read(example), pixel_range=pixel_range)
        except decode.Unreadable:
            return None
        return Seen(name, example, (pixels.shape[1], pixels.shape[0]), likeness.thumbnail(pixels))

    found = (
        map(look, examples)
        if isinstance(split, ArraySplit)
        else in_threads(look, examples, 2 * machine.cores())
    )
    return list(
        filter(None, tqdm(found, f"Decoding {name}", len(examples), leave=False, disable=None))
    )


Place = tuple[str, int]  # A split, and an example in it.


def _copies(dataset: Dataset, seen: list[Seen]) -> dict[str, list[list[str]]]:
    """Pairs of names. It seeks exact copies among all images, and near ones in `seen`."""
    splits = dataset.splits
    exact = _exact_copies(dataset)
    pairs = likeness.near_copies(np.stack([image.thumbnail for image in seen])) if seen else []
    near = [
        (a, b)
        for a, b in ((seen[first][:2], seen[second][:2]) for first, second in pairs)
        if splits[a[0]].hashes()[a[1]] != splits[b[0]].hashes()[b[1]]
    ]

    def names(found: list[tuple[Place, Place]]) -> list[list[str]]:
        return [[splits[split].name(example) for split, example in pair] for pair in found]

    def label(place: Place) -> set[float] | list[float]:
        targets = np.atleast_1d(splits[place[0]].targets[place[1]]).tolist()
        return set(targets) - {NO_LABEL} if dataset.classes else targets

    return {
        "in_both_splits": names([(a, b) for a, b in exact if a[0] != b[0]]),
        "near_copies": names(near),
        "near_copies_in_both_splits": names([(a, b) for a, b in near if a[0] != b[0]]),
        "copies_with_other_labels": names(
            [(a, b) for a, b in exact + near if label(a) != label(b)]
        ),
    }


def _exact_copies(dataset: Dataset) -> list[tuple[Place, Place]]:
    """Each image that repeats an earlier one, after that one."""
    hashes = {name: split.hashes() for name, split in dataset.splits.items()}
    unique, counts = np.unique(np.concatenate(list(hashes.values())), return_counts=True)
    first: dict[bytes, Place] = {}
    found = []
    for name, split in dataset.splits.items():  # The hashes leave only a few files to read.
        for example in np.flatnonzero(np.isin(hashes[name], unique[counts > 1])).tolist():
            if (twin := first.setdefault(_digest(split, example), (name, example))) != (
                name,
                example,
            ):
                found.append((twin, (name, example)))
    return found


def _digest(split: Split, example: int) -> bytes:
    return hashlib.sha256(
        split.images[split.rows[example]].tobytes()
        if isinstance(split, ArraySplit)
        else split.read(example)
    ).digest()
