"""Describes and checks a data set: its counts, its image sizes, and its faults."""

import hashlib
from typing import Any

import numpy as np
from tqdm import tqdm

from pipeline.images import decode
from pipeline.index.dataset import ArraySplit, Dataset, Split
from pipeline.runtime import machine
from pipeline.runtime.threads import in_threads


def describe(dataset: Dataset, most: int) -> dict[str, Any]:
    """Decodes up to `most` images of each split, or all for 0."""
    splits: dict[str, dict[str, Any]] = {}
    skipped = []
    for name, split in dataset.splits.items():
        count = min(most or len(split), len(split))
        examples = np.arange(count) * len(split) // max(count, 1)
        sizes, failed = _measure(split, examples, name)
        skipped += dataset.skipped[name] + [split.name(example) for example in failed]
        targets = np.delete(split.targets, failed, axis=0)
        splits[name] = {
            "examples": len(targets),
            "decoded": count,
            "unreadable": len(dataset.skipped[name]) + len(failed),
        }
        if dataset.task == "classification":
            splits[name]["by_class"] = np.bincount(targets, minlength=dataset.outputs).tolist()
        if sizes:
            width, height = np.quantile(sizes, [0, 0.5, 1], axis=0).astype(int).T.tolist()
            splits[name] |= {"width": width, "height": height}
    return {
        "classes": list(dataset.classes),
        "splits": splits,
        "skipped": sorted(skipped),
        "in_both_splits": in_both_splits(dataset),
    }


def _measure(
    split: Split, examples: np.ndarray, title: str
) -> tuple[list[tuple[int, int]], list[int]]:
    """The (width, height) of the images that decode, and the examples that do not."""
    if isinstance(split, ArraySplit):
        return [(split.images.shape[2], split.images.shape[1])] * min(len(split), 1), []

    def size(example: int) -> tuple[int, int] | None:
        try:
            return decode.decode(split.read(example)).size
        except decode.Unreadable:
            return None

    found = in_threads(size, examples.tolist(), 2 * machine.cores())
    sizes = list(tqdm(found, f"Decoding {title}", len(examples), leave=False, disable=None))
    return list(filter(None, sizes)), [
        e for e, s in zip(examples.tolist(), sizes, strict=True) if not s
    ]


def in_both_splits(dataset: Dataset) -> list[list[str]]:
    """[training name, validation name] for each validation image that has an exact copy."""
    train, validation = dataset.train, dataset.validation
    hashes = [train.hashes(), validation.hashes()]  # They leave only a few files to read.
    suspects = [np.flatnonzero(np.isin(own, other)) for own, other in (hashes, hashes[::-1])]
    seen = {_digest(train, example): example for example in suspects[0].tolist()}
    twins = ((seen.get(_digest(validation, example)), example) for example in suspects[1].tolist())
    return [
        [train.name(twin), validation.name(example)] for twin, example in twins if twin is not None
    ]


def _digest(split: Split, example: int) -> bytes:
    return hashlib.sha256(
        split.images[split.rows[example]].tobytes()
        if isinstance(split, ArraySplit)
        else split.read(example)
    ).digest()
