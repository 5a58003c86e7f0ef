"""What flags add to any layout: a validation split from another place, and groups by path."""

import re
from dataclasses import replace

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import ArraySplit, Dataset, Unused, group_hash, renumber
from pipeline.sources import labels


def with_validation_of(dataset: Dataset, other: Dataset, where: str) -> Dataset:
    """The validation split of `other`, or else all of it, in place of the data's own."""
    name = "validation" if len(other.validation) else "train"
    split = other.splits[name]
    if other.task != dataset.task or (not dataset.classes and other.outputs != dataset.outputs):
        raise InputError(f"{where} has other targets than the training data.")
    kinds = {
        x.images.dtype if isinstance(x, ArraySplit) else np.dtype(np.uint8)
        for x in (split, dataset.train)
    }
    if len(kinds) > 1:
        raise InputError(
            f"The pixels of {where} are of another type than those of the training data."
        )
    if dataset.classes:
        used = np.flatnonzero(other.counts(split))
        numbers = np.zeros(len(other.classes), int)
        numbers[used] = labels.numbers_among(
            dataset.classes, [other.classes[n] for n in used], where
        )
        split = replace(split, targets=renumber(split.targets, numbers.tolist()))
    own = [Unused("validation", len(dataset.validation), "--validation_data takes its place")]
    unused = (
        *dataset.reading.unused,
        *own * bool(len(dataset.validation)),
        *(x._replace(path=f"{where}/{x.path}") for x in other.reading.unused),
    )
    dataset = replace(
        dataset, validation=split, skipped=dataset.skipped | {"validation": other.skipped[name]}
    )
    return dataset.described(
        layout=f"{dataset.reading.layout} The validation split is {where}.", unused=unused
    )


def with_groups(dataset: Dataset, group_by: str) -> Dataset:
    """Where no column has the name `group_by`, it is a pattern for the images' paths."""
    if group_by.lower() == "none":
        return replace(dataset, groups=None).described(grouped_by="")
    if not group_by or dataset.reading.grouped_by:
        return dataset
    try:
        search = re.compile(group_by).search
    except re.error as error:
        raise InputError(
            f"--group_by names no column, and is not a regular expression: {error}."
        ) from None
    matches = (search(dataset.train.name(example)) for example in range(len(dataset.train)))
    groups = np.array([group_hash(x[min(x.re.groups, 1)] if x else "") for x in matches], np.uint64)
    if len(np.unique(groups)) < 2:
        raise InputError(
            f"--group_by={group_by} names no column of the data. As a regular expression, it finds "
            f"no different groups in the images' paths, such as {dataset.train.name(0)}."
        )
    lacking = f" ({np.sum(groups == 0):,} images have none)" * bool((groups == 0).any())
    return replace(dataset, groups=groups).described(
        grouped_by=f"--group_by in their paths{lacking}"
    )
