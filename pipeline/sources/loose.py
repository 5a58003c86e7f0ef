"""Loose image files, with their labels in folders, tables, lists or names. See `evidence`."""

import contextlib
import os
from collections.abc import Iterator

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.sources import labels
from pipeline.sources.evidence import reading
from pipeline.sources.evidence.inventory import TABLE_SUFFIXES, Inventory, suffix_of
from pipeline.sources.evidence.reading import Result
from pipeline.sources.evidence.targets import Rows
from pipeline.sources.listing import Label, Listing, list_files
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree, Unlabelled
from pipeline.storage.bucket import is_url


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    if tree.only and suffix_of(tree.only) not in TABLE_SUFFIXES:
        return None
    inventory, found = Inventory(tree), None
    if tree.only and not settings.labels:  # If its paths exist, the folder need not be searched.
        inventory.tables = [tree.only]
        with contextlib.suppress(Unlabelled):
            found = reading.decide(inventory, settings, tree.only)
    if not found:
        inventory = Inventory.of(
            tree, os.path.relpath(settings.validation_data or tree.root, tree.root)
        )
        inventory.tables = [tree.only] if tree.only else inventory.tables
        try:
            found = decide(inventory, settings, tree.only)
        except Unlabelled:
            tree.unlabelled = len(inventory.images) * (not tree.only)
            raise
    if not found:
        return None
    listings = {
        "train": _list(inventory, found, found.train),
        "validation": _list(inventory, found, found.validation),
    }
    return finish(tree, found, listings)


def decide(inventory: Inventory, settings: DataSettings, only: str = "") -> Result | None:
    """With the table of `--labels`, wherever it lies."""
    named, root = settings.labels or only, inventory.tree.root
    if settings.labels and is_url(named) == is_url(root):
        named = os.path.relpath(named, root)
    if settings.labels and suffix_of(named) not in TABLE_SUFFIXES:
        raise InputError(
            f"--labels takes a file that ends in one of {', '.join(sorted(TABLE_SUFFIXES))}."
        )
    inventory.tables += [named] * bool(named and named not in inventory.tables)
    return reading.decide(inventory, settings, named)


def finish(tree: Tree, found: Result, listings: dict[str, Listing]) -> Dataset:
    tree.unused += found.unused
    dataset = labels.join(tree.root, listings, found.classes)
    return dataset.described(layout=found.layout, grouped_by=found.grouped_by)


def _list(inventory: Inventory, found: Result, rows: Rows) -> Listing:
    names = rows.names

    def present() -> Iterator[tuple[str, Label, str]]:
        for image, label, name in zip(rows.images.tolist(), rows.labels, names, strict=True):
            if image >= 0:
                path = inventory.images[image]
                is_as_written = name.startswith("/") and name == inventory.tree.path(path)
                yield name if is_as_written else path, label, found.groups[image]

    listing = list_files(inventory.tree, present())
    skip_missing(listing, rows, inventory.tree)
    return listing


def skip_missing(listing: Listing, rows: Rows, tree: Tree) -> None:
    missing = rows.take(rows.images < 0)
    for name, label in zip(missing.names, missing.labels, strict=True):
        listing.skip(name, label, "the table lists it, but it is not there")
        tree.unopened.append(name)
