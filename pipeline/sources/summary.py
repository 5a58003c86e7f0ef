"""The reading of a data set, as every command prints it before it starts to work."""

import collections
from collections.abc import Iterator

from pipeline.index.dataset import Dataset
from pipeline.runtime.text import counted, printable, some

_CLASSES = 12


def lines(dataset: Dataset) -> list[str]:
    return list(map(printable, _lines(dataset)))


def _lines(dataset: Dataset) -> Iterator[str]:
    yield f"Data: {dataset.reading.layout}"
    if dataset.classes:
        kind = (
            "labels, any number an image"
            if dataset.task == "multilabel"
            else "class" + "es" * (len(dataset.classes) > 1)
        )
        counts = dataset.counts(dataset.train).tolist()
        named = [f"{name} ({n:,})" for name, n in zip(dataset.classes, counts, strict=True)]
        extremes = f", with {min(counts):,} to {max(counts):,} images each" * (
            len(named) > _CLASSES + 1
        )
        yield f"  {len(named):,} {kind}: {some(named, _CLASSES)}{extremes}."
    else:
        yield f"  {counted(dataset.outputs, 'value')} to regress."
    held = (
        f"{len(dataset.validation):,} for validation"
        if len(dataset.validation)
        else "no validation split"
    )
    yield f"  {counted(len(dataset.train), 'image')} for training, and {held}."
    by_reason = collections.defaultdict(list)
    for unused in dataset.reading.unused:
        by_reason[unused.reason].append(unused)
    for reason, parts in by_reason.items():
        images = sum(part.images for part in parts)
        amount = f" ({counted(images, 'image')})" * bool(images)
        yield f"  Left out: {some([part.path for part in parts])}{amount}, because {reason}."
