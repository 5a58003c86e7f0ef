"""Tar files, read in place: ImageNet's own, WebDataset shards, and tars of class folders."""

import itertools
import json
import os
import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.index.dataset import Dataset
from pipeline.sources import archives, cells, fields, imagenet, loose
from pipeline.sources.evidence.inventory import TABLE_SUFFIXES, Inventory
from pipeline.sources.fields import Field
from pipeline.sources.listing import Listing, gather
from pipeline.sources.settings import DataSettings
from pipeline.sources.spreadsheet import as_text
from pipeline.sources.tar_format import MAX_TEXT, Member, visible
from pipeline.sources.tree import Tree
from pipeline.sources.words import split_word
from pipeline.storage.windows import Window

_SHARD_NAME = re.compile(r"(^|[-_.])\d+$")


def read(tree: Tree, settings: DataSettings) -> Dataset | Path | None:
    files = [file for file in tree.find(r"\.tar$") if "bbox" not in file]
    if not files:
        return None

    def scan(part: tuple[str, Member]) -> Listing:
        file, tar = part
        with tree.volume.scan(tree.path(file), tar.offset, tar.length) as window:
            return _scan(window, file, tar, settings)

    def listing_of(found: list[str]) -> Listing:
        parts = tree.volume.map(lambda file: _parts(tree, file), found)
        return gather(tree, scan, itertools.chain.from_iterable(parts))

    splits = tree.by_split(files)
    listings = {split: listing_of(found) for split, found in splits.items()}
    seen = listings["validation"].notes | listings["train"].notes
    if "label" in seen and not (settings.labels or settings.label_pattern):
        return _join_samples(tree, listings, settings, seen)
    if "table" in seen:
        return archives.unpack(tree, settings, files)
    dataset = _join_folders(tree, listings, settings, splits)
    return dataset and dataset.described(
        layout=dataset.reading.layout.replace("Image files", "Tar files", 1)
    )


def _join_samples(
    tree: Tree, listings: dict[str, Listing], settings: DataSettings, seen: dict[str, str]
) -> Dataset:
    for split, listing in listings.items():
        if bare := [x for x in listing.spellings() if isinstance(x, str)]:
            if split == "train" or len(bare) < len(listing.spellings()):
                raise InputError(
                    f"Some samples in the {split} shards of {tree.root} have no label."
                )
            listings[split] = Listing()
    group = seen.get("group") and f"the field {seen['group']}"
    return fields.join(tree.root, listings, settings.task).described(
        layout=f"WebDataset shards, with labels from {seen['label']}.", grouped_by=group or ""
    )


class _Members(Inventory):
    """The images in tars, under the paths that they would have if the tars were unpacked."""

    def __init__(self, tree: Tree, whole: Listing) -> None:
        super().__init__(
            tree, tables=tree.find(rf"({'|'.join(map(re.escape, TABLE_SUFFIXES))})$", depth=1)
        )
        split = whole.split(tree.root, np.zeros(len(whole.labels)))
        self.split = replace(split, ranges=tree.volume.ranges)
        folders = list(whole.labels)
        members = zip(self.split.rows["member"].tolist(), whole.label_ids, strict=True)
        self.images = [
            folders[label] + self.split.names[n].rpartition("/")[2] for n, label in members
        ]
        self.images += [folder + name.rpartition("/")[2] for name, folder in whole.skipped.items()]

    def read(self, image: int) -> bytes:
        return self.split.read(image) if image < len(self.split) else b""

    def size(self, image: int) -> int:
        return int(self.split.rows["length"][image]) if image < len(self.split) else -1


def _join_folders(
    tree: Tree, listings: dict[str, Listing], settings: DataSettings, files: dict[str, list[str]]
) -> Dataset | None:
    whole, has_splits = Listing(), bool(listings["validation"].spellings())
    for split, listing in listings.items():
        top = split_word("".join(files[split][:1])) if split == "validation" else split
        whole.extend(listing.rename({x: f"{top}/" * has_splits + x for x in listing.spellings()}))
    if not (found := loose.decide(_Members(tree, whole), settings)):
        return None
    listings = {}
    for split, rows in (("train", found.train), ("validation", found.validation)):
        own = rows.take(rows.images >= 0)
        listings[split] = whole.select(own.images.tolist(), own.labels, found.groups[own.images])
        loose.skip_missing(listings[split], rows, tree)
    # The official pair has ImageNet's classes, also where a shortened copy lacks images of some.
    is_official = any(file.endswith("ILSVRC2012_img_train.tar") for file in files["train"])
    if is_official and listings["validation"].labels.keys() - listings["train"].labels.keys():
        found.classes = tuple(sorted(set(imagenet.synsets())))
    return loose.finish(tree, found, listings)


def _parts(tree: Tree, file: str) -> list[tuple[str, Member]]:
    """The tars inside a tar, which can be scanned side by side; or else the tar itself."""
    with tree.volume.window(tree.watch(file)) as window:
        whole = Member("", 0, window.size)
        if any(m.name.endswith(".tar") for m in itertools.islice(visible(window, whole), 8)):
            return [(file, m) for m in visible(window, whole) if m.name.endswith(".tar")]
    return [(file, whole)]


def _scan(window: Window, file: str, tar: Member, settings: DataSettings) -> Listing:
    """Labels are a `Field` for WebDataset, and otherwise `folders/of/the/image/`.

    It notes where it found a label, a group or a table.
    """
    listing, prefix = Listing(), tar.name and tar.name + "/"
    stem = os.path.splitext(os.path.basename(tar.name or file))[0]
    names_class = not (split_word(stem) or _SHARD_NAME.search(stem))  # As `n01440764.tar` does.
    wants_paths = bool(settings.labels or settings.label_pattern)
    for _, group in itertools.groupby(visible(window, tar), _sample_key):
        images, found, name = _sample(window, group, settings, listing.notes)
        for image in images if len(found) != 1 else images[:1]:
            folder = image.name.rpartition("/")[0].removeprefix(".").strip("/")
            label: Hashable = f"{stem}/" * names_class + f"{folder}/" * bool(folder)
            if found and not wants_paths:
                label = found.get(image.name.rpartition(".")[0]) or next(iter(found.values()))
            span = image.offset, image.length
            listing.add(window, file, label, prefix + image.name, span, name)
    return listing


def _sample(
    window: Window, group: Iterator[Member], settings: DataSettings, seen: dict[str, str]
) -> tuple[list[Member], dict[str, Field], str]:
    """The images among some members, the labels that the others hold by base name, and a group."""
    images: list[Member] = []
    found: dict[str, Field] = {}
    name, may_be_table = "", False
    for member in group:
        base, _, suffix = member.name.rpartition(".")
        if decode.has_image_name(member.name):
            images.append(member)
        elif suffix == "cls":
            text = window.read(member.offset, min(member.length, MAX_TEXT)).decode(errors="replace")
            is_numbers = re.fullmatch(r"[\s\d,;|-]*", text)
            found[base] = (
                tuple(map(int, re.findall(r"-?\d+", text))) if is_numbers else (text.strip(),)
            )
            seen["label"] = "the .cls files"
        elif suffix == "json":
            label, name = _from_json(
                window.read(member.offset, min(member.length, MAX_TEXT)), settings, seen
            )
            if label is not None and (base not in found or settings.target_columns):
                found[base] = label
            may_be_table = label is None
        elif f".{suffix}" in TABLE_SUFFIXES:
            may_be_table = suffix != "txt" or bool(split_word(base) or "label" in base.lower())
        elif decode.is_image(window.read(member.offset, min(member.length, 16))):
            images.append(member)
    if may_be_table and not images:
        seen["table"] = member.name
    return images, found, name


def _from_json(
    content: bytes, settings: DataSettings, seen: dict[str, str]
) -> tuple[Field | None, str]:
    """A sample's label, if it has one, and its group."""
    try:
        record = dict(json.loads(content))
    except ValueError, TypeError:
        return None, ""
    usual = [name for name in (*cells.LABEL_NAMES, *cells.OTHER_LABEL_NAMES) if name in record]
    targets = [x for x in settings.target_columns or usual[:1] if record.get(x) is not None]
    if group := fields.group_field(record, settings.group_by):
        seen["group"] = group
    if targets:
        seen.setdefault("label", f"the field {', '.join(targets)} of the .json files")
    values = [
        x
        for name in targets
        for x in (record[name] if isinstance(record[name], list) else [record[name]])
    ]
    label = tuple(x if isinstance(x, int | float) else as_text(x) for x in values)
    return label if targets else None, as_text(record.get(group))


def _sample_key(member: Member) -> str:
    """WebDataset's rule: the files of a sample are neighbours, named alike up to the first dot."""
    dot = member.name.find(".", member.name.rfind("/") + 1)
    return member.name[:dot] if dot > 0 else member.name
