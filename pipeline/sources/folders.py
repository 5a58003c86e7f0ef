"""A folder for each class, with or without `train` and `val` folders above them."""

import os

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.index.dataset import Dataset
from pipeline.sources import imagenet, labels, spreadsheet
from pipeline.sources.listing import Listing, list_files
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import SPLIT_WORDS, Tree, Unlabelled, split_word

_KAGGLE = ("ILSVRC", "Data", "CLS-LOC")
_SOLUTION = "LOC_val_solution.csv"


class OneClass(Unlabelled):
    """Nothing could be learned from this `dataset`, but a trained model can be scored on it."""

    def __init__(self, message: str, dataset: Dataset) -> None:
        super().__init__(message)
        self.dataset = dataset


def read_splits(tree: Tree, settings: DataSettings) -> Dataset | None:
    splits = _split_folders(tree, _top(tree))
    return _read(tree, splits) if splits["train"] else None


def read_classes(tree: Tree, settings: DataSettings) -> Dataset | None:
    top = _top(tree)
    if _split_folders(tree, top)["train"]:
        return None
    dataset = _read(tree, {"train": [top], "validation": []})
    # One folder of pictures beside shards or a table is not the data.
    if len(dataset.classes) == 1:
        raise OneClass(
            f"{tree.path(top)} has images only in {dataset.classes[0]!r}, so they have no labels. "
            "Give each class a folder, or list them in a CSV file.",
            dataset,
        )
    return dataset


def _top(tree: Tree) -> str:
    """The folder above the splits or classes: Kaggle and unpacked archives put others around it."""
    top = ""
    for name in _KAGGLE:
        if name in tree.entries(top).folders and (
            name != "Data" or top or "ImageSets" in tree.entries().folders
        ):
            top = os.path.join(top, name)
    for _ in range(8):
        inner = [os.path.join(top, name) for name in tree.entries(top).folders]
        if len(inner) == 1 and tree.entries(inner[0]).folders:
            top = inner[0]
    return top


def _split_folders(tree: Tree, top: str) -> dict[str, list[str]]:
    """The folders of each split. A `train` that holds only images is a class, beside `truck`."""
    names = tree.entries(top).folders
    named = [name for name in names if split_word(name)]
    nested = [name for name in named if tree.entries(os.path.join(top, name)).folders]
    only_splits = len(names) > 1 and all(name.lower() == split_word(name) for name in names)
    if not nested and not only_splits:
        return {"train": [], "validation": []}
    if len(names) > 2 * len(named) + 4:  # Among many classes, `freight train` has subfolders too.
        return {"train": [], "validation": []}
    # A flat `test` is a competition's, without labels. A flat `val` may be ImageNet's.
    flat = [name for name in named if name.lower() in SPLIT_WORDS["validation"][:3]]
    splits = tree.by_split(sorted({*nested, *flat}) if nested else named)
    return {split: [os.path.join(top, name) for name in found] for split, found in splits.items()}


def _read(tree: Tree, splits: dict[str, list[str]]) -> Dataset:
    for found in splits.values():
        if len(found) > 1:
            raise InputError(f"{tree.root} has both {found[0]} and {found[1]}. Keep one of them.")
    listings = {
        split: _list(tree, found[0]) if found else Listing() for split, found in splits.items()
    }
    if splits["validation"] and not listings["train"].spellings():
        listings["validation"] = Listing()  # The training split is in another layout.
    return labels.join(tree.root, listings)


def _list(tree: Tree, folder: str) -> Listing:
    entries = tree.entries(folder)
    if len(entries.folders) == 1 and split_word(entries.folders[0]) == (split_word(folder) or ""):
        inner = os.path.join(folder, entries.folders[0])
        if tree.entries(inner).folders:  # As in `seg_train/seg_train/`.
            return _list(tree, inner)
    loose = [os.path.join(folder, name) for name in entries.files if decode.has_image_name(name)]
    if loose and not entries.folders:
        return list_files(tree, zip(loose, _flat_labels(tree, loose), strict=True))
    labelled = (
        (file, name) for name in entries.folders for file in tree.walk(os.path.join(folder, name))
    )
    return list_files(tree, labelled)


def _flat_labels(tree: Tree, files: list[str]) -> list[str]:
    """ImageNet's validation labels: from Kaggle's table if it is there, else by their numbers."""
    table = {}
    if _SOLUTION in tree.entries().files:
        rows = (row for _, row in spreadsheet.read_rows(tree.watch(_SOLUTION)) if len(row) > 1)
        table = {row[0]: row[1].partition(" ")[0] for row in rows}
    found = []
    for file in files:
        stem = os.path.splitext(os.path.basename(file))[0]
        if not (label := table.get(stem) or imagenet.validation_synset(file)):
            raise Unlabelled(
                f"{tree.path(file)} has no label. Give each class a folder, or list the images in "
                "a CSV file."
            )
        found.append(label)
    return found
