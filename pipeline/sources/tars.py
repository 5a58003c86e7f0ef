"""Tar files, read in place: ImageNet's own, WebDataset shards, and tars of class folders."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pipeline.images import decode
from pipeline.index.dataset import Dataset
from pipeline.sources import imagenet, labels
from pipeline.sources.listing import Listing, Window, gather
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree, Unlabelled, split_word
from pipeline.storage.files import is_clutter

BLOCK = 512
_MAX_TEXT = 2**20  # For long names and labels.
_PAX_FIELD = re.compile(rb"^\d+ (path|size)=(.*)$", re.MULTILINE)
_SHARD_NAME = re.compile(r"(^|[-_.])\d+$")


class Member(NamedTuple):
    name: str
    offset: int
    length: int


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    files = [file for file in tree.find(r"\.tar$") if "bbox" not in file]
    if not files:
        return None

    def scan(part: tuple[str, Member]) -> Listing:
        with Window(tree.path(part[0])) as window:
            return _scan(window, *part)

    listings = {
        split: gather(scan, (part for file in found for part in _parts(tree, file)))
        for split, found in tree.by_split(files).items()
    }
    if all(label.startswith("#") for label in listings["train"].spellings()):
        numbered = {s: x.relabel({k: k[1:] for k in x.spellings()}) for s, x in listings.items()}
        return labels.join_numbered(tree.root, numbered)
    train, validation = listings["train"], listings["validation"]
    own = _classes(tree, train.spellings())
    if validation.spellings():
        validation = validation.relabel(_classes(tree, validation.spellings())["train"])
    else:
        validation = train.relabel(own["validation"])
    train, classes = train.relabel(own["train"]), []
    # The official pair has ImageNet's classes, also where a shortened copy lacks images of some.
    is_official = any(file.endswith("ILSVRC2012_img_train.tar") for file in files)
    if is_official and validation.labels.keys() - train.labels.keys():
        classes = sorted(set(imagenet.synsets()))
    return labels.join(tree.root, {"train": train, "validation": validation}, classes)


def members(window: Window, start: int, end: int) -> Iterator[Member]:
    """The files of the tar in a byte range. `tarfile` takes minutes over a million of them."""
    extended: dict[bytes, bytes] = {}
    while True:
        header = window.read(start, BLOCK)
        if start + BLOCK > end:
            raise window.damaged(start)
        if not any(header):
            return
        try:
            size = header[124:136]
            # Sizes from 8 GiB on are in base 256.
            length = int.from_bytes(size[1:]) if size[0] == 0x80 else _octal(size)
            length = int(extended.get(b"size", length))
            whole = _octal(header[148:156]) == sum(header) - sum(header[148:156]) + 8 * ord(" ")
        except ValueError:
            whole = False
        if not whole or length < 0 or start + BLOCK + length > end:
            raise window.damaged(start)
        kind, start = header[156:157], start + BLOCK
        if kind == b"x":
            extended = dict(_PAX_FIELD.findall(window.read(start, min(length, _MAX_TEXT))))
        elif kind == b"L":
            extended = {b"path": window.read(start, min(length, _MAX_TEXT)).rstrip(b"\0")}
        elif kind != b"K":
            if kind in b"\x000127":  # A link has no bytes, and so is reported as unreadable.
                name = header[:100].partition(b"\0")[0]
                if header[345] and header[257:263] == b"ustar\0":
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                yield Member(os.fsdecode(extended.get(b"path", name)), start, length)
            extended = {}
        start += -(-length // BLOCK) * BLOCK


def _octal(field: bytes) -> int:
    return int(field.strip(b"\0 ") or b"0", 8)


def _visible(window: Window, tar: Member) -> Iterator[Member]:
    for member in members(window, tar.offset, tar.offset + tar.length):
        if not any(is_clutter(part) and part != "." for part in member.name.split("/")):
            yield member


def _parts(tree: Tree, file: str) -> list[tuple[str, Member]]:
    """The tars inside a tar, which can be scanned side by side; or else the tar itself."""
    with Window(tree.watch(file)) as window:
        whole = Member("", 0, window.size)
        if any(m.name.endswith(".tar") for m in itertools.islice(_visible(window, whole), 8)):
            return [(file, m) for m in _visible(window, whole) if m.name.endswith(".tar")]
    return [(file, whole)]


def _scan(window: Window, file: str, tar: Member) -> Listing:
    """Labels are `#number` for WebDataset, and otherwise `/folders/of/the/image`."""
    listing, prefix = Listing(), tar.name and tar.name + "/"
    stem = os.path.splitext(os.path.basename(tar.name or file))[0]
    names_class = not (split_word(stem) or _SHARD_NAME.search(stem))  # As `n01440764.tar` does.
    for _, group in itertools.groupby(_visible(window, tar), _sample_key):
        images, numbers = _sample(window, group)
        for image in images if len(numbers) != 1 else images[:1]:
            folder = image.name.rpartition("/")[0].removeprefix(".")
            if numbers:
                own = numbers.get(image.name.rpartition(".")[0])
                label = f"#{own or next(iter(numbers.values()))}"
                if re.search(r"\d[\s,;|]+\d|['\"],", label):
                    raise labels.several_labels(f"{image.name} in {window.path}")
            elif not re.search(r"n\d{8}$", folder) and (
                synset := imagenet.validation_synset(image.name)
            ):
                label = f"/{synset}"
            elif folder or names_class:
                label = f"/{stem if names_class else ''}/{folder}"
            else:
                raise Unlabelled(
                    f"{image.name} in {window.path} has no .cls file and no class folder."
                )
            listing.add(window, file, label, prefix + image.name, (image.offset, image.length))
    return listing


def _sample(window: Window, group: Iterator[Member]) -> tuple[list[Member], dict[str, str]]:
    """The images among some members, and the labels that the others hold, by their base names."""
    images: list[Member] = []
    numbers: dict[str, str] = {}
    for member in group:
        base, _, suffix = member.name.rpartition(".")
        if decode.has_image_name(member.name):
            images.append(member)
        elif suffix == "cls" or (suffix == "json" and base not in numbers):
            content = window.read(member.offset, min(member.length, _MAX_TEXT))
            numbers |= _number(content, base, suffix)
        elif decode.is_image(window.read(member.offset, min(member.length, 16))):
            images.append(member)
    return images, numbers


def _sample_key(member: Member) -> str:
    """WebDataset's rule: the files of a sample are neighbours, named alike up to the first dot."""
    dot = member.name.find(".", member.name.rfind("/") + 1)
    return member.name[:dot] if dot > 0 else member.name


def _number(content: bytes, base: str, suffix: str) -> dict[str, str]:
    if suffix == "cls":
        return {base: content.decode(errors="replace").strip()}
    with suppress(ValueError, LookupError, TypeError):
        return {base: str(json.loads(content)["label"])}
    return {}


def _classes(tree: Tree, folders: list[str]) -> dict[str, dict[str, str]]:
    """For each split, the class that each folder stands for, as if the tars were unpacked."""
    paths = {folder: [part for part in folder.split("/") if part] for folder in folders}
    levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    paths = {folder: parts[shared:] for folder, parts in paths.items() if parts[shared:]}
    nested = sorted({parts[0] for parts in paths.values() if len(parts) > 1})
    if not any(map(split_word, nested)):
        return {"train": {folder: parts[0] for folder, parts in paths.items()}, "validation": {}}
    return {
        split: {f: parts[1] for f, parts in paths.items() if len(parts) > 1 and parts[0] in tops}
        for split, tops in tree.by_split(nested).items()
    }
