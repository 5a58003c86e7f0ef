"""Accounts for what a reading leaves out, and says why there is none."""

import collections
import os
from collections.abc import Iterator

import numpy as np

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.index.dataset import Unused
from pipeline.runtime.text import counted, some
from pipeline.sources.evidence import columns
from pipeline.sources.evidence.inventory import OTHER_LABELS, OTHER_PICTURES, Folder, Inventory
from pipeline.sources.evidence.survey import Tables
from pipeline.sources.evidence.table import HEAD, Table
from pipeline.sources.tree import Unlabelled

_SHARDS = frozenset(".tfrec .tfrecord .tfrecords .tar .zip".split())


def unused(
    inventory: Inventory, reasons: np.ndarray, tables: Tables, has_votes: bool
) -> list[Unused]:
    """`reasons` says for each image why it is left out, or is ""."""
    found = list(_by_folder(Folder.holding(inventory.images), reasons)) if reasons.any() else []
    with_images = (
        {path.rpartition("/")[0] for path in inventory.images} if inventory.others else set()
    )
    beside_images = {os.path.dirname(path) for path in with_images}
    for folder, counts in inventory.others.items():
        for suffix in counts.keys() & OTHER_PICTURES:
            found.append(Unused(folder or ".", counts[suffix], f"{suffix} files cannot be read"))
        if shards := sorted(counts.keys() & _SHARDS):
            found.append(
                Unused(folder or ".", 0, f"the image files are read, and not the {shards[0]} files")
            )
        elif (
            folder
            and folder not in with_images | beside_images
            and os.path.dirname(folder) in beside_images
            and not counts.keys() & OTHER_PICTURES
        ):
            found.append(Unused(folder, 0, "it holds no images"))
    found += [Unused(file, 0, "it cannot be read as a table") for file in tables.faults]
    if not has_votes:
        found += [
            Unused(".", 0, f"labels in {x} files are not read") for x in unread_labels(inventory)
        ]
        described = [table for sheet in tables.sheets if sheet.cells for table in sheet.tables]
        found += [Unused(str(table), 0, "it was not taken for labels") for table in described[:20]]
        found += [
            Unused(str(x), 0, "it names none of these images")
            for x in tables.rest
            if _lists_images(x)
        ]
    return found


def _by_folder(folder: Folder, reasons: np.ndarray) -> Iterator[Unused]:
    """The highest folders in which all images share a reason, and then the stray ones."""
    own = set(reasons[below := folder.below()])
    if len(own) == 1:
        yield from [Unused(folder.path or ".", len(below), *own)] * (own != {""})
        return
    counts = collections.Counter(filter(None, reasons[folder.images]))
    yield from (Unused(folder.path or ".", count, reason) for reason, count in counts.items())
    for child in folder.children.values():
        yield from _by_folder(child, reasons)


def _lists_images(table: Table) -> bool:
    cells = (cell for _, row in table.head[:5] for cell in row)
    is_table = table.file.lower().endswith((".csv", ".tsv", ".xlsx", ".jsonl"))
    return any(map(decode.has_image_name, cells)) or (is_table and columns.claims_labels(table))


def unread_labels(inventory: Inventory) -> list[str]:
    """The endings of files that may hold the labels, in a form that is not read."""
    totals = sum(inventory.others.values(), collections.Counter[str]())
    return sorted(totals.keys() & OTHER_LABELS) + [".txt"] * (
        2 * len(inventory.texts) > len(inventory.images)
    )


def refuse_lost_classes(inventory: Inventory, classes: np.ndarray) -> None:
    """A folder beside the class folders must not vanish because its pictures cannot be read."""
    pictures = {k: own for k, x in inventory.others.items() if (own := x.keys() & OTHER_PICTURES)}
    if not pictures:
        return
    names = set(classes)
    parents = {
        path[: f"/{path}".find(f"/{name}/")]
        for path, name in zip(inventory.images, classes, strict=True)
        if name
    }
    for folder, suffixes in pictures.items():
        for parent in (parent for parent in parents if folder.startswith(parent)):
            if (name := folder[len(parent) :].partition("/")[0]) not in names:
                raise InputError(
                    f"{inventory.tree.path(parent + name)} lies beside the classes, but holds "
                    f"{some(sorted(suffixes))} files, which cannot be read. Convert them to PNG, "
                    "JPEG or TIFF, or move the folder away."
                )


def refuse_stray_labels(inventory: Inventory, tables: Tables, offer: str) -> None:
    """A table with a label for about every image is about them, even if its names do not match."""
    for table in tables.rest:
        has_labels = any(map(columns.is_label_name, table.header or table.head[0][1]))
        is_long = len(table.head) >= min(max(len(inventory.images) / 2, 10), HEAD)
        if has_labels and is_long and columns.claims_labels(table):
            raise InputError(f"{names_no_images(inventory, table.file)}{offer}")


def no_labels(inventory: Inventory, tables: Tables, problem: str) -> InputError:
    """`problem`, with the likeliest cause."""
    if lists := [x for x in tables.rest if _lists_images(x)]:
        return Unlabelled(str(names_no_images(inventory, lists[0].file)))
    kinds = unread_labels(inventory)
    cause = f" Labels in {some(kinds)} files like these are not read." if kinds else ""
    return Unlabelled(
        f"{problem}{cause} Give each class a folder, name a table of labels with --labels, or say "
        "with --label_pattern where the label stands in an image's path."
    )


def names_no_images(inventory: Inventory, file: str) -> InputError:
    seen = (
        f"The images are named like {inventory.images[0]}"
        if inventory.images
        else f"There are no readable images below {inventory.tree.root}"
    )
    return InputError(
        f"No column of {inventory.tree.path(file)} names image files that exist. {seen}."
    )


def refuse_without_images(inventory: Inventory, tables: Tables, named: str) -> None:
    """Says what is wrong, should no other source find anything."""
    totals = sum(inventory.others.values(), collections.Counter[str]())
    if pictures := sorted(totals.keys() & OTHER_PICTURES):
        raise Unlabelled(
            f"{inventory.tree.root} holds {counted(totals[pictures[0]], pictures[0] + ' file')}, a "
            "format that cannot be read. Convert them to PNG, JPEG or TIFF."
        )
    if fault := tables.fault(named):
        raise Unlabelled(str(fault))
    if file := named or next((x.file for x in tables.rest if _lists_images(x)), ""):
        raise Unlabelled(str(names_no_images(inventory, file)))
