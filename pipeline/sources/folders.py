"""A folder for each class, with or without `train` and `val` folders above them."""

import os

from pipeline import decode
from pipeline.errors import InputError
from pipeline.index import Dataset
from pipeline.listing import Listing, join, list_files
from pipeline.settings import DataSettings
from pipeline.sources.tree import SPLIT_WORDS, Tree


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    top = ""
    # An unpacked archive often adds a folder around the data.
    while len(inner := tree.entries(top).folders) == 1 and not _split_folders(tree, top):
        if not tree.entries(os.path.join(top, inner[0])).folders:
            break
        top = os.path.join(top, inner[0])
    if not tree.entries(top).folders:
        return None
    splits = _split_folders(tree, top) or {"train": top}
    train = _by_class(tree, splits["train"])
    validation = _by_class(tree, splits["validation"]) if "validation" in splits else Listing()
    return join(tree.root, train, validation)


def _split_folders(tree: Tree, top: str) -> dict[str, str]:
    """The folders of the splits. A `train` without folders in it is a class, beside `truck`."""
    folders = {name.lower(): os.path.join(top, name) for name in tree.entries(top).folders}
    found = {
        split: [folders[word] for word in words if word in folders]
        for split, words in SPLIT_WORDS.items()
    }
    if not found["train"] or not (found["validation"] or tree.entries(found["train"][0]).folders):
        return {}
    # A flat `test` folder is a competition's, without labels.
    found["validation"] = [
        folder
        for folder in found["validation"]
        if tree.entries(folder).folders or not os.path.basename(folder).lower().startswith("test")
    ]
    return {split: paths[0] for split, paths in found.items() if paths}


def _by_class(tree: Tree, folder: str) -> Listing:
    entries = tree.entries(folder)
    loose = [name for name in entries.files if os.path.splitext(name)[1].lower() in decode.SUFFIXES]
    if loose and not entries.folders:
        raise InputError(
            f"The images in {tree.path(folder)} have no labels. Give each class a folder."
        )
    labelled = (
        (file, name) for name in entries.folders for file in tree.walk(os.path.join(folder, name))
    )
    return list_files(tree.root, labelled)
